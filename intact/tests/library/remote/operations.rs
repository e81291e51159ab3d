//! Each operation on each kind of segment, their order, and the queue of notifications.

use intact::{Job, Memory, RemoteSegment, Rights, Segment};

use super::{BY_GET, BY_PUT, LARGE, PATHS, Rdma, SM, clean_and_faulty, meet, other, swap};
use crate::harness::{FAULTS, as_job, as_program, pattern};

const OFFSET: usize = 13;
const SIZE: usize = 2 * (OFFSET + LARGE);

/// `own` gets from rank `source` what this rank does to `remote`.
fn exercise(job: &Job, own: &Segment<'_>, remote: &RemoteSegment<'_>, source: usize) {
    assert_eq!((remote.owner(), remote.len()), (source, SIZE));
    let rank = job.rank();
    let expect = |value, seed, len| {
        let put = own.wait_notification().unwrap();
        let range = OFFSET..OFFSET + len;
        assert_eq!((put.source, put.value, &put.range), (source, value, &range));
        assert!(*own.read(range).unwrap() == pattern(source + seed, len));
        meet(job);
    };
    for len in [0, 1, 3000, LARGE] {
        let mut back = vec![0; len];
        remote.put(OFFSET, &pattern(rank, len)).unwrap();
        remote.get(OFFSET, &mut back).unwrap();
        assert!(back == pattern(rank, len));

        let (result, lent) = remote.start_put(OFFSET, pattern(rank + 2, len)).wait();
        result.unwrap();
        let mut get = remote.start_get(OFFSET, back);
        while !get.test() {}
        let (result, back) = get.wait();
        result.unwrap();
        assert!(back == lent && back == pattern(rank + 2, len));

        (remote.put_notify(OFFSET, &pattern(rank + 4, len), u64::MAX)).unwrap();
        expect(u64::MAX, 4, len);
        remote.start_put_notify(OFFSET, pattern(rank + 6, len), 0);
        job.flush(source).unwrap();
        expect(0, 6, len);
    }

    // Both ends of these lie in segments, and the last byte is the segment's.
    let mut second_half = own.write(SIZE - LARGE..).unwrap();
    remote.get(OFFSET, &mut second_half).unwrap();
    assert!(*second_half == pattern(rank + 6, LARGE));
    second_half.copy_from_slice(&pattern(rank + 8, LARGE));
    remote.put_notify(OFFSET, &second_half, 1).unwrap();
    drop(second_half);
    expect(1, 8, LARGE);

    assert_eq!(own.try_notification().unwrap(), None);
    for beside in [0..OFFSET, OFFSET + LARGE..SIZE - LARGE] {
        assert_eq!(*own.read(beside).unwrap(), [0; OFFSET]);
    }
    meet(job);
}

pub fn every_operation_on_every_kind(job: &Job) {
    for memory in [
        vec![0; SIZE].into(),
        Memory::anonymous(SIZE),
        Memory::shared(SIZE),
        Memory::registered(SIZE),
    ] {
        let (own, remote) = swap(job, memory);
        exercise(job, &own, &remote, other(job));
    }
}

#[test]
fn every_operation_works_on_every_kind_and_path() {
    for path in PATHS {
        let [clean, faulty] = clean_and_faulty(path, every_operation_on_every_kind);
        assert!(clean.totals().0 > 64 * LARGE as u64 && clean.totals().1 == 0);
        if path.contains(&BY_PUT) || path.contains(&BY_GET) {
            assert_eq!(Rdma::of(&clean).bytes, 64 * LARGE, "{clean:?}");
            assert!(Rdma::of(&faulty).damaged > 0, "{faulty:?}");
        }
    }
}

#[test]
fn every_operation_works_when_even_requests_go_by_rdma() {
    for direction in [BY_PUT, BY_GET] {
        let path = [SM, direction, ("INTACT_EAGER_LIMIT", "0")];
        clean_and_faulty(&path, every_operation_on_every_kind);
    }
}

#[test]
fn every_operation_works_on_a_ranks_own_segments_and_with_hints() {
    clean_and_faulty(&[SM], |job| {
        for memory in [
            vec![0; SIZE].into(),
            Memory::anonymous(SIZE),
            Memory::shared(SIZE),
            Memory::registered(SIZE),
        ] {
            let memory = memory.huge_pages().prefault();
            let own = job.expose(memory, Rights::ReadWrite).unwrap();
            exercise(job, &own, &job.attach(own.key()).unwrap(), job.rank());
        }
    });
}

/// A short operation would overtake a long one if nothing held it back.
pub fn overlapping_operations(job: &Job) {
    let (own, remote) = swap(job, Memory::shared(LARGE));
    let mut model = vec![0; LARGE];
    let mut gets = Vec::new();
    for round in 0..8 {
        for (offset, len) in [(0, LARGE), (LARGE - 10 - round, 10)] {
            let bytes = pattern(round + offset, len);
            model[offset..][..len].copy_from_slice(&bytes);
            remote.start_put_notify(offset, bytes, gets.len() as u64);
            gets.push((remote.start_get(0, vec![0; LARGE]), model.clone()));
        }
    }
    job.flush(None).unwrap();
    for (value, (get, then)) in (0..).zip(gets) {
        let (result, bytes) = get.wait();
        assert!(result.is_ok() && bytes == then, "get {value}");
        assert_eq!(own.wait_notification().unwrap().value, value);
    }
    meet(job);
    assert!(*own.read(..).unwrap() == model);
}

#[test]
fn overlapping_operations_take_effect_in_order() {
    for path in PATHS {
        clean_and_faulty(path, overlapping_operations);
    }
}

#[test]
fn a_full_queue_of_notifications_pushes_back_and_loses_nothing() {
    const QUEUE: usize = 1024;
    const PUTS: usize = QUEUE + 100;
    let body = |job: &Job| {
        let (own, remote) = swap(job, Memory::anonymous(PUTS));
        let mut puts: Vec<_> = (0..PUTS)
            .map(|index| remote.start_put_notify(index, vec![1], index as u64))
            .collect();
        while !puts[QUEUE - 1].test() {}
        // This comes behind all the requests, and so shows that they have arrived.
        meet(job);
        assert!(own.read(QUEUE..).unwrap().iter().all(|&byte| byte == 0));
        meet(job);
        assert!(puts[QUEUE..].iter_mut().all(|put| !put.test()));
        meet(job);
        for index in 0..PUTS {
            let put = own.wait_notification().unwrap();
            assert_eq!((put.value, put.range), (index as u64, index..index + 1));
        }
        puts.into_iter().for_each(|put| put.wait().0.unwrap());
        assert_eq!(*own.read(..).unwrap(), [1; PUTS]);
        meet(job);
    };
    for path in [PATHS[0], PATHS[3]] {
        // So small that the requests which wait run out of credit.
        clean_and_faulty(&[path, &[("INTACT_MEMORY_BUDGET", "64k")]].concat(), body);
    }
}

#[test]
fn many_origins_share_one_queue() {
    const PUTS: u64 = 700;
    as_job(4, &[], |job| {
        if job.rank() > 0 {
            let mut key = vec![0; job.probe(0, 0).unwrap().len];
            job.receive(0, 0, &mut key).unwrap();
            let remote = job.attach(&intact::Key::from_bytes(&key).unwrap()).unwrap();
            // Finishing flushes them.
            return (0..PUTS).for_each(|value| _ = remote.start_put_notify(0, vec![1; 8], value));
        }
        let own = job.expose(Memory::anonymous(8), Rights::Write).unwrap();
        (1..4).for_each(|rank| job.send(rank, 0, &own.key().to_bytes()).unwrap());
        let mut next = [0; 4];
        let end = loop {
            match own.wait_notification() {
                Ok(put) => {
                    assert_eq!(put.value, next[put.source]);
                    next[put.source] += 1;
                }
                Err(error) => break error,
            }
        };
        assert_eq!(end.kind(), intact::ErrorKind::PeerLeft, "{end}");
        assert_eq!(next, [0, PUTS, PUTS, PUTS]);
    });
}

#[path = "../../../examples/halo.rs"]
mod halo;

#[test]
fn the_halo_example_gets_the_result_of_one_process() {
    let outcome = as_program(&[("INTACT_FAULTS", FAULTS)], || halo::main().unwrap()).passed();
    assert_eq!(outcome.stdout.matches("cells are right").count(), 4);
    assert!(outcome.totals().1 > 0);
}
