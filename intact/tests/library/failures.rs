//! Ranks that die, leave, block or cannot be repaired.

use std::time::Duration;
use std::{env, fs, process, thread};

use intact::{ErrorKind, Job};
use rustix::process::{Signal, getpid, kill_process};

use crate::harness::{as_job, as_program, settings};

fn die() {
    kill_process(getpid(), Signal::KILL).unwrap();
}

/// Whether `launch` will make this process a rank above 0.
fn is_copy() -> bool {
    env::var_os("_INTACT_LAUNCH").is_some()
}

#[test]
fn a_killed_peer_fails_every_operation_and_finish() {
    let outcome = as_program(&[], || {
        let job = Job::launch(2).unwrap();
        if job.rank() == 1 {
            job.receive(0, 0, &mut []).unwrap();
            die();
        }
        let send = job.start_send(1, 1, vec![5; 1 << 20]);
        job.send(1, 0, &[]).unwrap();
        let error = job.receive(None, None, &mut []).unwrap_err();
        assert_eq!(
            (error.kind(), error.peer()),
            (ErrorKind::PeerFailed, Some(1))
        );
        for part in ["rank 0 on ", "rank 1 on ", "over sm"] {
            assert!(error.to_string().contains(part), "{error}");
        }
        let (result, buffer) = send.wait();
        assert_eq!(result.unwrap_err().kind(), ErrorKind::PeerFailed);
        assert!(buffer == vec![5; 1 << 20]);
        assert_eq!(job.finish().unwrap_err().peer(), Some(1));
    });
    assert!(outcome.passed().stderr.contains("counted on 1 of 2 ranks"));
}

#[test]
fn copies_do_not_outlive_a_killed_parent() {
    let outcome = as_program(&[], || {
        let job = Job::launch(2).unwrap();
        if job.rank() == 0 {
            job.receive(1, 0, &mut []).unwrap();
            die();
        }
        job.send(0, 0, &[]).unwrap();
        thread::sleep(Duration::from_secs(20));
        println!("outlived");
    });
    assert_eq!(outcome.code, None);
    assert!(!outcome.stdout.contains("outlived"));
}

#[test]
fn copies_outlive_the_thread_that_launched_them() {
    let program = || {
        let job = thread::spawn(|| Job::launch(2)).join().unwrap().unwrap();
        thread::sleep(Duration::from_millis(50));
        job.finish().unwrap();
    };
    as_program(&[], program).passed();
}

#[test]
fn finish_reports_a_copys_exit_status() {
    let program = || {
        let job = Job::launch(2).unwrap();
        if job.rank() == 1 {
            drop(job);
            process::exit(3);
        }
        let error = job.finish().unwrap_err();
        assert!(error.to_string().contains("exit status: 3"), "{error}");
    };
    as_program(&[], program).passed();
}

#[test]
fn a_copy_that_exits_before_joining_fails_the_launch() {
    let program = || {
        if is_copy() {
            process::exit(4);
        }
        let error = Job::launch(3).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Start);
        assert!(error.to_string().contains("exit status: 4"), "{error}");
    };
    as_program(&[], program).passed();
}

#[test]
fn a_panic_on_rank_0_does_not_wait_for_the_others() {
    let outcome = as_program(&[], || {
        let job = Job::launch(2).unwrap();
        assert_eq!(job.rank(), 1, "on purpose");
        thread::sleep(Duration::from_secs(20));
        println!("waited");
    });
    assert!(outcome.stderr.contains("on purpose"));
    assert!(!outcome.stdout.contains("waited"));
}

#[test]
fn waiting_for_ranks_that_left_is_an_error() {
    for stays in ["0", "2"] {
        as_job(3, &[("STAYS", stays)], |job| {
            let stays: usize = env::var("STAYS").unwrap().parse().unwrap();
            if job.rank() != stays {
                return job.send(stays, 0, b"bye").unwrap();
            }
            let errors = [
                job.receive(1, 1, &mut []).unwrap_err(),
                job.send(1, 1, &[]).unwrap_err(),
                job.receive(None, 1, &mut []).unwrap_err(),
                job.probe(None, 1).unwrap_err(),
            ];
            for error in errors {
                assert_eq!(error.kind(), ErrorKind::PeerLeft, "{error}");
            }
            // What they sent before leaving still arrives, as does what this rank sends itself.
            for _ in 0..2 {
                assert_eq!(job.receive(None, 0, &mut [0; 3]).unwrap().len, 3);
            }
            let send = job.start_send(stays, 2, vec![1; 1 << 20]);
            job.receive(None, 2, &mut vec![0; 1 << 20]).unwrap();
            send.wait().0.unwrap();
        });
    }
}

#[test]
fn damage_past_the_retry_limit_is_an_error_on_both_sides() {
    let variables = [("INTACT_FAULTS", "corrupt=1"), ("INTACT_MAX_RETRIES", "3")];
    let outcome = as_program(&variables, || {
        let job = Job::launch(2).unwrap();
        let error = match job.rank() {
            0 => job.send_synchronous(1, 0, &[1; 100]).unwrap_err(),
            _ => job.receive(0, 0, &mut [0; 100]).unwrap_err(),
        };
        assert!(job.counters().damaged_frames > 0);
        assert_eq!(error.peer(), Some(1 - job.rank()));
        eprintln!("failed: {:?}: {error}", error.kind());
        _ = job.finish();
    });
    let stderr = outcome.passed().stderr;
    assert_eq!(stderr.matches("failed: ").count(), 2, "{stderr}");
    assert!(
        stderr.contains("Damaged: ") && stderr.contains("max_retries"),
        "{stderr}"
    );
}

#[test]
fn a_sender_that_blocks_elsewhere_still_repairs_its_frames() {
    const MESSAGES: u8 = 30;
    let signal = format!("{}/received-{}", env!("CARGO_TARGET_TMPDIR"), process::id());
    let outcome = as_program(&[("SIGNAL", &signal)], || {
        let signal = env::var("SIGNAL").unwrap();
        let faults = if is_copy() {
            "corrupt=0.4,seed=1"
        } else {
            "off"
        };
        let builder = Job::builder(2).settings(settings(&[("faults", faults)]));
        let job = builder.launch().unwrap();
        if job.rank() == 1 {
            for index in 0..MESSAGES {
                job.send(0, 0, &[index; 8]).unwrap();
            }
            while !fs::exists(&signal).unwrap() {
                thread::sleep(Duration::from_millis(5));
            }
            assert!(job.counters().resent_fragments > 0);
        } else {
            for index in 0..MESSAGES {
                let mut buffer = [0; 8];
                job.receive(1, 0, &mut buffer).unwrap();
                assert_eq!(buffer, [index; 8]);
            }
            fs::write(signal, "").unwrap();
        }
        job.finish().unwrap();
    });
    assert!(outcome.passed().totals().1 > 0);
    fs::remove_file(signal).unwrap();
}
