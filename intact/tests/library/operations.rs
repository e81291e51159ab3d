//! Each operation, clean and with faults.

use std::{mem, thread};

use intact::{ErrorKind, Job, MAX_TAG};

use crate::harness::{as_job, clean_and_with_faults, pattern};

const SIZES: [usize; 9] = [0, 1, 17, 4095, 4096, 4097, 70_000, 1 << 20, 9 << 20];
const LARGE: usize = 4 << 20;

#[test]
fn blocking_sends_of_both_modes_arrive() {
    clean_and_with_faults(2, |job| {
        for send in [Job::send, Job::send_synchronous] {
            for len in SIZES {
                if job.rank() == 0 {
                    send(job, 1, MAX_TAG, &pattern(len, len)).unwrap();
                    continue;
                }
                let mut buffer = vec![0xee; len + 1];
                let status = job.receive(0, MAX_TAG, &mut buffer).unwrap();
                assert_eq!((status.source, status.tag, status.len), (0, MAX_TAG, len));
                assert_eq!(buffer.pop(), Some(0xee));
                assert!(buffer == pattern(len, len));
            }
        }
    });
}

#[test]
fn nonblocking_operations_go_from_all_to_all() {
    clean_and_with_faults(4, |job| {
        let (mut sends, mut receives) = (Vec::new(), Vec::new());
        for peer in 0..job.size() {
            for len in SIZES.into_iter().filter(|&len| len < LARGE) {
                sends.push((len, job.start_send(peer, 0, pattern(job.rank(), len))));
                receives.push((peer, len, job.start_receive(peer, 0, vec![0; len])));
            }
        }
        for (peer, len, mut receive) in receives.into_iter().rev() {
            while !receive.test() {}
            let (status, buffer) = receive.wait();
            assert_eq!(status.unwrap().len, len);
            assert!(buffer == pattern(peer, len));
        }
        for (len, send) in sends {
            let (result, buffer) = send.wait();
            result.unwrap();
            assert!(buffer == pattern(job.rank(), len));
        }
    });
}

#[test]
fn probes_and_wildcards_keep_each_senders_order() {
    const MESSAGES: usize = 300;
    clean_and_with_faults(3, |job| {
        if job.rank() > 0 {
            for index in 0..MESSAGES {
                job.send(0, index as u32, &pattern(job.rank(), index * 50))
                    .unwrap();
            }
            return;
        }
        assert_eq!(job.try_probe(1, MAX_TAG - 1).ok().flatten(), None);
        let mut next = [0; 3];
        for _ in 0..2 * MESSAGES {
            let status = job.probe(None, None).unwrap();
            assert_eq!(job.try_probe(status.source, None).unwrap(), Some(status));
            assert_eq!(status.tag as usize, next[status.source]);
            let mut buffer = vec![0; status.len];
            assert_eq!(job.receive(None, None, &mut buffer).unwrap(), status);
            assert!(buffer == pattern(status.source, next[status.source] * 50));
            next[status.source] += 1;
        }
    });
}

#[test]
fn a_synchronous_send_waits_for_its_receive() {
    as_job(2, &[], |job| {
        if job.rank() == 1 {
            job.probe(0, 0).unwrap();
            job.send(0, 1, &[]).unwrap();
            job.receive(0, 1, &mut []).unwrap();
            job.receive(0, 0, &mut [0]).unwrap();
            return;
        }
        let mut send = job.start_send_synchronous(1, 0, vec![1]);
        job.receive(1, 1, &mut []).unwrap();
        assert!(!send.test());
        job.send(1, 1, &[]).unwrap();
        send.wait().0.unwrap();
    });
}

#[test]
fn truncation_writes_nothing_past_the_buffer_and_the_job_goes_on() {
    clean_and_with_faults(2, |job| {
        for len in SIZES.into_iter().skip(1) {
            if job.rank() == 0 {
                job.send(1, 3, &pattern(1, len)).unwrap();
                continue;
            }
            let mut buffer = vec![0xee; len];
            let (room, beyond) = buffer.split_at_mut(len / 2);
            let error = job.receive(None, None, room).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Truncated);
            let message = error.truncated().unwrap();
            assert_eq!((message.source, message.tag, message.len), (0, 3, len));
            assert!(*room == pattern(1, len / 2));
            assert!(beyond.iter().all(|&byte| byte == 0xee));
        }
    });
}

#[test]
fn threads_share_a_job() {
    clean_and_with_faults(2, |job| {
        let exchange = |tag: u32| {
            let peer = 1 - job.rank();
            for round in 0..60 {
                let len = round * round * 10;
                let send = job.start_send(peer, tag, pattern(tag as usize, len));
                let mut buffer = vec![0; len];
                assert_eq!(job.receive(peer, tag, &mut buffer).unwrap().len, len);
                assert!(buffer == pattern(tag as usize, len));
                send.wait().0.unwrap();
            }
        };
        thread::scope(|scope| {
            for tag in 0..4 {
                scope.spawn(move || exchange(tag));
            }
        });
    });
}

#[test]
fn leaked_and_dropped_requests_keep_their_buffers() {
    clean_and_with_faults(2, |job| {
        if job.rank() == 0 {
            mem::forget(job.start_send(1, 0, pattern(0, LARGE)));
            drop(job.start_send(1, 1, pattern(1, LARGE)));
            // These would take the place of a buffer that had been freed.
            let decoys = [vec![0xee_u8; LARGE], vec![0xee; LARGE]];
            job.send(1, 2, &pattern(2, LARGE)).unwrap();
            job.receive(1, 3, &mut []).unwrap();
            std::hint::black_box(decoys);
            mem::forget(job.start_receive(1, 4, vec![0; LARGE]));
            return;
        }
        drop(job.start_receive(0, 9, vec![0; LARGE]));
        mem::forget(job.start_receive(0, 2, vec![0; LARGE]));
        let mut buffer = vec![0; LARGE];
        for tag in [1, 0] {
            job.receive(0, tag, &mut buffer).unwrap();
            assert!(buffer == pattern(tag as usize, LARGE));
        }
        job.send(0, 3, &[]).unwrap();
        assert_eq!(job.probe(0, None).unwrap_err().kind(), ErrorKind::PeerLeft);
    });
}

#[test]
fn cancelling_loses_no_message() {
    as_job(1, &[], |job| {
        drop(job.start_receive(0, 0, vec![0; 3]));
        let (status, buffer) = job.start_receive(None, None, vec![7; 3]).cancel();
        assert_eq!((status.unwrap(), buffer), (None, vec![7; 3]));

        let send = job.start_send(0, 0, pattern(0, LARGE));
        job.probe(0, 0).unwrap();
        let (status, buffer) = job.start_receive(0, 0, vec![0; LARGE]).cancel();
        assert_eq!(status.unwrap().unwrap().len, LARGE);
        assert!(buffer == send.wait().1);
    });
}

#[test]
fn bad_ranks_tags_and_sizes_are_errors() {
    as_job(2, &[], |job| {
        let (sent, send_buffer) = job.start_send(2, 0, vec![1]).wait();
        let (received, receive_buffer) = job.start_receive(0, u32::MAX, vec![2]).wait();
        assert_eq!((send_buffer, receive_buffer), (vec![1], vec![2]));
        for (error, text) in [
            (sent.unwrap_err(), "no rank 2 in a job of 2"),
            (received.unwrap_err(), "the tag 4294967295"),
            (job.send(0, MAX_TAG + 1, &[]).unwrap_err(), "the tag"),
            (job.probe(usize::MAX, 0).unwrap_err(), "no rank"),
            (Job::launch(0).unwrap_err(), "not 0"),
            (Job::launch(2).unwrap_err(), "only one job"),
        ] {
            assert_eq!(error.kind(), ErrorKind::InvalidInput);
            assert!(error.to_string().contains(text), "{error}");
        }
    });
}

#[test]
fn the_totals_line_sums_all_ranks_unless_it_is_silenced() {
    let ring = |job: &Job| {
        job.send((job.rank() + 1) % 3, 0, &[0; 100]).unwrap();
        job.receive(None, 0, &mut [0; 100]).unwrap();
        let counters = job.counters();
        assert_eq!((counters.sent_bytes, counters.verified_bytes), (100, 100));
    };
    let line = "intact: crc32c verified 300 bytes, repaired 0 fragments\n";
    assert_eq!(as_job(3, &[], ring).stderr, line);
    assert_eq!(as_job(3, &[("INTACT_SUMMARY", "off")], ring).stderr, "");
}
