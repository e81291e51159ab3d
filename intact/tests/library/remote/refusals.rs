//! Keys, ranges and rights that must touch nothing.

use intact::ErrorKind::{BadKey, Forbidden, OutOfBounds};
use intact::{ErrorKind, Job, Key, Memory, RemoteSegment, Rights, Segment};
use intact_crc::crc32c;

use super::{LARGE, PATHS, assert_fails, clean_and_faulty, meet, other, receive_key, send_key};
use crate::harness::as_job;

const OWNERS: u8 = 0x11;
const ORIGINS: u8 = 0x22;

fn fields(key: &Key) -> intact_rma::Key {
    intact_rma::Key::decode(&key.to_bytes()).unwrap()
}

/// With a CRC that is right for its new fields.
fn altered(key: &Key, change: impl FnOnce(&mut intact_rma::Key)) -> Key {
    let mut fields = fields(key);
    change(&mut fields);
    Key::from_bytes(&fields.encode()).unwrap()
}

/// With the very CRC that it had, so that only the owner's own checks can stop it.
fn forged(key: &Key, change: impl FnOnce(&mut intact_rma::Key)) -> Key {
    let wanted = fields(key).crc();
    let forged = altered(key, |fields| {
        change(fields);
        fields.parts = vec![("padding".into(), vec![0; 4])];
        let bytes = fields.encode();
        let before = !crc32c(0, &bytes[..bytes.len() - 8]);
        let unshift = |crc: u32, _| crc << 1 ^ ((crc >> 31) * (0x82f6_3b78 << 1 | 1));
        fields.parts[0].1 = ((0..32).fold(!wanted, unshift) ^ before)
            .to_le_bytes()
            .into();
    });
    assert_eq!(fields(&forged).crc(), wanted);
    forged
}

#[track_caller]
fn assert_puts_fail(remote: &RemoteSegment<'_>, offset: usize, kind: ErrorKind) {
    for len in [LARGE, 1] {
        let error = assert_fails(remote.put_notify(offset, &vec![ORIGINS; len], 1), kind);
        assert_eq!(error.peer(), Some(remote.owner()));
    }
}

#[track_caller]
fn assert_gets_fail(remote: &RemoteSegment<'_>, offset: usize, kind: ErrorKind) {
    for len in [LARGE, 1] {
        let (result, buffer) = remote.start_get(offset, vec![ORIGINS; len]).wait();
        assert_fails(result, kind);
        assert!(buffer == vec![ORIGINS; len]);
    }
}

#[track_caller]
fn assert_opens_nothing(job: &Job, key: &Key) {
    let remote = job.attach(key).unwrap();
    assert_puts_fail(&remote, 0, BadKey);
    assert_gets_fail(&remote, 0, BadKey);
    // The refusal is remembered.
    assert_fails(job.attach(key), BadKey);
}

fn swap_keys(job: &Job, rights: Rights) -> (Segment<'_>, Key) {
    let own = job.expose(Memory::shared(LARGE), rights).unwrap();
    own.write(..).unwrap().fill(OWNERS);
    send_key(job, &own);
    (own, receive_key(job))
}

#[track_caller]
fn assert_untouched(job: &Job, own: &Segment<'_>) {
    meet(job);
    assert!(*own.read(..).unwrap() == [OWNERS; LARGE]);
    assert!(!matches!(own.try_notification(), Ok(Some(_))));
    meet(job);
}

pub fn bad_keys(job: &Job) {
    let (own, key) = swap_keys(job, Rights::ReadWrite);
    let changes: [fn(&mut intact_rma::Key); 6] = [
        |key| key.secret ^= 1,
        |key| key.segment += 1,
        |key| key.segment |= 1 << 63,
        |key| key.len += 1,
        |key| key.owner = 1 - key.owner,
        |key| key.parts = vec![("sm".into(), vec![0, 0])],
    ];
    for change in changes {
        assert_opens_nothing(job, &altered(&key, change));
    }
    assert_opens_nothing(job, &forged(&key, |key| key.secret ^= 1));
    assert_fails(job.attach(&altered(&key, |key| key.owner = 2)), BadKey);
    // None of that is held against the true key.
    let remote = job.attach(&key).unwrap();
    remote.put(0, &[OWNERS]).unwrap();
    assert_untouched(job, &own);

    own.invalidate();
    meet(job);
    assert_gets_fail(&remote, 0, BadKey);
    assert_puts_fail(&remote, 0, BadKey);
    assert_untouched(job, &own);

    // A new segment takes the place of one that is dropped.
    drop(own);
    let (dropped, stale) = swap_keys(job, Rights::ReadWrite);
    drop(dropped);
    let (own, _) = swap_keys(job, Rights::ReadWrite);
    assert_opens_nothing(job, &stale);
    assert_untouched(job, &own);
}

#[test]
fn a_stale_or_altered_key_touches_nothing() {
    for path in PATHS {
        as_job(2, path, bad_keys);
    }
}

#[test]
fn another_jobs_key_touches_nothing() {
    as_job(2, &[], |job| {
        let (own, _) = swap_keys(job, Rights::ReadWrite);
        let listener = Job::builder(1).listen("127.0.0.1:0").unwrap();
        let other_job = listener.accept().unwrap();
        let twin = other_job.expose(Memory::shared(LARGE), Rights::ReadWrite);
        let twin = twin.unwrap();
        assert_eq!(fields(twin.key()).segment, fields(own.key()).segment);
        assert_opens_nothing(job, twin.key());
        assert_untouched(job, &own);
    });
}

pub fn bad_ranges_and_rights(job: &Job) {
    let (own, key) = swap_keys(job, Rights::ReadWrite);
    let remote = job.attach(&key).unwrap();
    let sent = job.counters().sent_bytes;
    for offset in [LARGE, usize::MAX] {
        assert_puts_fail(&remote, offset, OutOfBounds);
        assert_gets_fail(&remote, offset, OutOfBounds);
    }
    assert_fails(remote.put(LARGE + 1, &[]), OutOfBounds);
    assert_eq!(
        job.counters().sent_bytes,
        sent,
        "the origin let one through"
    );
    assert_fails(own.read(..=LARGE), OutOfBounds);
    assert_fails(own.write(..=usize::MAX), OutOfBounds);

    let longer = job.attach(&forged(&key, |key| key.len = u64::MAX)).unwrap();
    for offset in [LARGE, usize::MAX - LARGE] {
        assert_puts_fail(&longer, offset, OutOfBounds);
        assert_gets_fail(&longer, offset, OutOfBounds);
    }
    assert_fails(longer.put(1, &vec![ORIGINS; LARGE]), OutOfBounds);
    assert_untouched(job, &own);

    for rights in [Rights::Read, Rights::Write] {
        let (own, key) = swap_keys(job, rights);
        let all = forged(&key, |key| {
            (key.rights.read, key.rights.write) = (true, true)
        });
        for remote in [job.attach(&key).unwrap(), job.attach(&all).unwrap()] {
            if rights == Rights::Read {
                assert_puts_fail(&remote, 0, Forbidden);
                remote.get(0, &mut vec![0; LARGE]).unwrap();
            } else {
                assert_gets_fail(&remote, 0, Forbidden);
                remote.put(0, &vec![OWNERS; LARGE]).unwrap();
            }
        }
        assert_untouched(job, &own);
    }
}

#[test]
fn both_ends_check_bounds_and_rights() {
    for path in PATHS {
        clean_and_faulty(path, bad_ranges_and_rights);
    }
}

#[test]
fn flush_gives_the_error_of_a_dropped_transfer_once() {
    as_job(2, &[], |job| {
        let (own, key) = swap_keys(job, Rights::ReadWrite);
        let stale = altered(&key, |key| key.secret ^= 1);
        for (key, offset, kind) in [(key, 1, OutOfBounds), (stale, 0, BadKey)] {
            (job.attach(&key).unwrap()).start_put(offset, vec![ORIGINS; LARGE]);
            job.flush(job.rank()).unwrap();
            assert_fails(job.flush(other(job)), kind);
            job.flush(None).unwrap();
        }
        assert_fails(job.flush(2), ErrorKind::InvalidInput);
        assert_untouched(job, &own);
    });
}
