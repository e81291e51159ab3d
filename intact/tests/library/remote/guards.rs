//! What the owner can see while peers write, and after one dies in mid-put.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::{mem, thread};

use intact::{ErrorKind, Job, Memory, Rights};
use rustix::process::{Signal, WaitId, WaitIdOptions, getpid, kill_process, waitid};

use super::{LARGE, PATHS, Variables, assert_fails, clean_and_faulty, meet, swap};
use crate::harness::{as_job, as_program};

fn is_uniform(bytes: &[u8]) -> bool {
    bytes.iter().all(|&byte| byte == bytes[0])
}

#[test]
fn a_guard_holds_off_only_what_conflicts_with_it() {
    for path in PATHS {
        as_job(2, path, |job| {
            let (own, remote) = swap(job, Memory::shared(2 * LARGE));
            let reading = own.read(LARGE - 1..LARGE).unwrap();
            assert_fails(own.write(..), ErrorKind::Busy);
            assert_fails(own.clear(..), ErrorKind::Busy);
            meet(job);
            remote.get(0, &mut vec![0; 2 * LARGE]).unwrap();
            remote.put(LARGE, &vec![1; LARGE]).unwrap();
            let mut put = remote.start_put(0, vec![2; LARGE]);
            (0..20).for_each(|_| meet(job));
            assert!(!put.test() && *reading == [0]);
            assert!(*own.read(..LARGE).unwrap() == [0; LARGE]);
            meet(job);
            drop(reading);
            put.wait().0.unwrap();
            meet(job);

            let mut writing = own.write(..1).unwrap();
            assert_fails(own.read(..), ErrorKind::Busy);
            meet(job);
            let mut get = remote.start_get(0, vec![0; 2]);
            (0..20).for_each(|_| meet(job));
            assert!(!get.test());
            meet(job);
            writing[0] = 3;
            drop(writing);
            assert_eq!(get.wait().1, [3, 2]);
            meet(job);
        });
    }
}

/// On each rank, threads write and read both ranks' segments at once.
pub fn threads_contend(job: &Job, rounds: u8) {
    let (own, remote) = swap(job, Memory::shared(LARGE));
    let (own, remote, working) = (&own, &remote, &AtomicUsize::new(2));
    thread::scope(|scope| {
        scope.spawn(move || {
            (1..=rounds).for_each(|round| remote.put(0, &vec![round; LARGE]).unwrap());
            working.fetch_sub(1, Relaxed);
        });
        scope.spawn(move || {
            let mut bytes = vec![0; LARGE];
            let torn =
                (0..rounds).any(|_| remote.get(0, &mut bytes).is_err() || !is_uniform(&bytes));
            working.fetch_sub(1, Relaxed);
            assert!(!torn, "a get failed or was torn");
        });
        while working.load(Relaxed) > 0 {
            let mut bytes = own.write(..).unwrap();
            assert!(is_uniform(&bytes), "a guard saw a torn put");
            let next = bytes[0].wrapping_add(100);
            bytes.fill(next);
            drop(bytes);
            assert!(is_uniform(&own.read(..).unwrap()));
        }
    });
    meet(job);
}

#[test]
fn neither_guards_nor_gets_see_a_torn_write() {
    for path in PATHS {
        clean_and_faulty(path, |job| threads_contend(job, 20));
    }
}

pub fn origin_dies_in_mid_put(path: &Variables) {
    const LEN: usize = 32 << 20;
    let program = || {
        let job = Job::launch(2).unwrap();
        let (own, remote) = swap(&job, Memory::anonymous(LEN + 10));
        if job.rank() == 1 {
            remote.put_notify(0, &[7; 10], 1).unwrap();
            let _put = remote.start_put_notify(10, vec![8; LEN], 2);
            job.send(0, 0, &[]).unwrap();
            job.receive(0, 0, &mut []).unwrap();
            kill_process(getpid(), Signal::KILL).unwrap();
        }
        // The put has started by now. It cannot end while this rank stays out of the library.
        job.receive(1, 0, &mut []).unwrap();
        job.progress();
        job.send(1, 0, &[]).unwrap();
        let flags = WaitIdOptions::EXITED | WaitIdOptions::NOWAIT;
        waitid(WaitId::All, flags).unwrap();

        let error = assert_fails(own.read(..), ErrorKind::Damaged);
        assert!(error.to_string().contains("10..33554442"), "{error}");
        assert_fails(own.write(LEN..), ErrorKind::Damaged);
        assert_eq!(*own.read(..10).unwrap(), [7; 10]);
        assert_eq!(own.wait_notification().unwrap().value, 1);
        assert_eq!(own.wait_notification().unwrap_err().peer(), Some(1));
        assert_eq!(remote.put(0, &[1]).unwrap_err().peer(), Some(1));

        let itself = job.attach(own.key()).unwrap();
        let mut byte = [9];
        assert_fails(itself.get(10, &mut byte), ErrorKind::Damaged);
        assert_eq!(byte, [9]);
        itself.put(10, &[5; 10]).unwrap();
        own.clear(20..30).unwrap();
        assert_eq!(*own.read(10..30).unwrap(), [[5; 10], [0; 10]].concat());
        assert_fails(own.read(10..31), ErrorKind::Damaged);
        assert_fails(own.into_vec().0, ErrorKind::Damaged);
        assert_eq!(job.finish().unwrap_err().peer(), Some(1));
    };
    as_program(&[path, &[("INTACT_PEER_TIMEOUT", "2s")]].concat(), program).passed();
}

#[test]
fn a_put_that_breaks_off_leaves_its_range_unverified() {
    PATHS.into_iter().for_each(origin_dies_in_mid_put);
}

#[test]
fn a_segment_that_is_dropped_in_mid_put_outlasts_the_put() {
    for path in PATHS {
        as_job(2, path, |job| {
            const LEN: usize = 16 << 20;
            let (own, remote) = swap(job, Memory::anonymous(LEN));
            let put = remote.start_put(0, vec![1; LEN]);
            meet(job);
            // Unmapping it now would crash.
            drop(own);
            put.wait().0.unwrap();
            meet(job);
            assert_fails(remote.put(0, &[1]), ErrorKind::BadKey);
            meet(job);
        });
    }
}

#[test]
fn leaks_keep_nobody_from_finishing() {
    let program = || {
        let job = Job::launch(2).unwrap();
        let (own, remote) = swap(&job, Memory::shared(LARGE));
        mem::forget(own.write(..).unwrap());
        meet(&job);
        mem::forget(remote.start_get(0, vec![0; LARGE]));
        remote.start_put(0, vec![1; LARGE]);
        meet(&job);
        mem::forget(own);
        let kind = job.finish().unwrap_err().kind();
        assert!(matches!(kind, ErrorKind::BadKey | ErrorKind::PeerLeft));
    };
    for path in PATHS {
        as_program(path, program).passed();
    }
}

#[test]
fn a_panic_under_a_guard_lets_peers_in_again() {
    as_job(1, &[], |job| {
        let own = job.expose(vec![0; 4], Rights::ReadWrite).unwrap();
        let holder = || panic!("on purpose, under {:?}", own.write(..).unwrap());
        assert!(thread::scope(|scope| scope.spawn(holder).join()).is_err());
        job.attach(own.key()).unwrap().put(0, &[1; 4]).unwrap();
        assert_eq!(*own.read(..).unwrap(), [1; 4]);
    });
}
