//! A segment's memory: hints, giving it back, and the allocator.

use std::fs;

use intact::{ErrorKind, Memory, Rights};

use super::{LARGE, PATHS, assert_fails, meet, swap};
use crate::harness::{as_job, pattern};

#[test]
fn into_vec_waits_for_a_put_and_gives_the_same_vector() {
    for path in PATHS {
        as_job(2, path, |job| {
            const LEN: usize = 20 * LARGE;
            let vector = vec![0; LEN];
            let address = vector.as_ptr();
            let (own, remote) = swap(job, vector);
            let put = remote.start_put(0, pattern(1, LEN));
            meet(job);
            let (verified, vector) = own.into_vec();
            verified.unwrap();
            assert!(vector.as_ptr() == address && vector == pattern(1, LEN));
            put.wait().0.unwrap();
            meet(job);
        });
    }
}

#[test]
fn invalidating_keeps_notifications_and_refuses_what_waits() {
    as_job(2, &[], |job| {
        let (own, remote) = swap(job, Memory::anonymous(2));
        let guard = own.read(1..).unwrap();
        meet(job);
        remote.put_notify(0, &[1], 5).unwrap();
        let waiting = remote.start_put_notify(1, vec![1], 6);
        meet(job);
        own.invalidate();
        assert_fails(waiting.wait().0, ErrorKind::BadKey);
        drop(guard);
        assert_eq!(own.wait_notification().unwrap().value, 5);
        assert_fails(own.wait_notification(), ErrorKind::InvalidInput);
        assert_eq!(own.into_vec().1, [1, 0]);
        meet(job);
    });
}

#[test]
fn segments_may_be_empty_and_not_enormous() {
    as_job(2, &[], |job| {
        for kind in [Memory::anonymous, Memory::shared, Memory::registered] {
            let (own, remote) = swap(job, kind(0));
            assert!(own.is_empty() && remote.is_empty() && own.read(..).unwrap().is_empty());
            remote.put_notify(0, &[], 3).unwrap();
            assert_eq!(own.wait_notification().unwrap().range, 0..0);
            for len in [1 << 60, usize::MAX] {
                assert_fails(job.expose(kind(len), Rights::Read), ErrorKind::System);
            }
        }
    });
}

/// A field of the mapping that holds `address`.
fn of_mapping(address: usize, field: &str) -> String {
    let smaps = fs::read_to_string("/proc/self/smaps").unwrap();
    let ends_after = |line: &str| {
        let end = line.split(['-', ' ']).nth(1)?;
        Some(
            line.split(' ').next()?.contains('-') && usize::from_str_radix(end, 16).ok()? > address,
        )
    };
    let mut lines = (smaps.lines()).skip_while(|line| ends_after(line) != Some(true));
    let value = lines.find_map(|line| line.strip_prefix(field));
    value.unwrap().trim().to_owned()
}

#[test]
fn hints_reach_the_kernel() {
    const LEN: usize = 4 << 20;
    as_job(1, &[], |job| {
        let look = |memory, field| {
            let segment = job.expose(memory, Rights::Read).unwrap();
            let start = segment.read(..).unwrap().as_ptr().addr();
            (start, of_mapping(start, field))
        };
        assert_eq!(look(Memory::shared(LEN), "Rss:").1, "0 kB");
        assert_eq!(look(Memory::shared(LEN).prefault(), "Rss:").1, "4096 kB");
        let (start, flags) = look(Memory::anonymous(LEN).huge_pages(), "VmFlags:");
        assert_eq!(start % (2 << 20), 0);
        let supported = fs::exists("/sys/kernel/mm/transparent_hugepage").unwrap();
        assert_eq!(flags.contains("hg"), supported, "{flags}");
    });
}

#[test]
fn blocks_keep_their_bytes_and_are_symmetric() {
    as_job(2, &[], |job| {
        let (own, remote) = swap(job, Memory::shared(1024));
        let mut first = own.allocate(100).unwrap();
        let second = own.allocate(100).unwrap();
        remote.put(first.range().start, &pattern(1, 100)).unwrap();
        remote.put(second.range().start, &pattern(2, 100)).unwrap();
        meet(job);
        let start_of = |block: &intact::Block| own.read(block.range()).unwrap()[..100].to_vec();

        let guard = own.read(first.range()).unwrap();
        assert_fails(own.reallocate(&mut first, 300), ErrorKind::Busy);
        drop(guard);
        assert_fails(own.reallocate(&mut first, 1000), ErrorKind::Limit);
        assert_eq!(first.range(), 0..100);
        own.reallocate(&mut first, 300).unwrap();
        assert_eq!(
            (first.range(), start_of(&first)),
            (256..556, pattern(1, 100))
        );
        assert_eq!(start_of(&second), pattern(2, 100));

        // The only room now overlaps the block itself.
        own.free(second).unwrap();
        own.reallocate(&mut first, 1024).unwrap();
        assert_eq!(
            (first.range(), start_of(&first)),
            (0..1024, pattern(1, 100))
        );
        assert_fails(own.allocate(1), ErrorKind::Limit);
        own.reallocate(&mut first, 100).unwrap();
        assert_eq!(start_of(&first), pattern(1, 100));
        assert_eq!(own.allocate(896).unwrap().range(), 128..1024);
        assert_fails(own.allocate(usize::MAX), ErrorKind::Limit);

        let another = job.expose(vec![0; 1024], Rights::Read).unwrap();
        assert_fails(another.free(first), ErrorKind::InvalidInput);
    });
}
