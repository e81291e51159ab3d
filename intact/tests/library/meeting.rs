//! Ranks that meet at an address, as threads on loopback.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use intact::{Builder, Error, ErrorKind, Job, Result};

use crate::harness::settings;

const ANY_PORT: &str = "127.0.0.1:0";
const BRIEFLY: Duration = Duration::from_millis(300);

fn builder(size: usize) -> Builder {
    Job::builder(size).settings(settings(&[("summary", "off")]))
}

/// Joins, sends its rank to rank 0, and finishes.
fn follow(builder: Builder, address: SocketAddr, rank: usize) -> JoinHandle<Result<()>> {
    thread::spawn(move || {
        let job = builder.connect(address, rank)?;
        job.send(0, 0, &[rank as u8])?;
        job.finish()
    })
}

fn lead(job: Job) {
    for rank in 1..job.size() {
        let mut buffer = [0];
        job.receive(rank, 0, &mut buffer).unwrap();
        assert_eq!(buffer, [rank as u8]);
    }
    job.finish().unwrap();
}

#[track_caller]
fn assert_error(error: Error, kind: ErrorKind, text: &str) {
    assert_eq!(error.kind(), kind, "{error}");
    assert!(error.to_string().contains(text), "{error}");
}

#[test]
fn strangers_and_wrong_ranks_do_not_disturb_the_listener() {
    let secret = |size| builder(size).secret("right");
    let listener = secret(3).listen(ANY_PORT).unwrap();
    let address = listener.local_addr();
    let leader = thread::spawn(move || lead(listener.accept().unwrap()));

    let mut strangers = Vec::from_iter((0..100).map(|_| TcpStream::connect(address).unwrap()));
    for bytes in [
        &b"GET / HTTP/1.0\r\n\r\n"[..],
        b"INTACT\x01\0\xff\xff",
        b"INTACT\x01\0\x10\0half",
    ] {
        strangers.push(TcpStream::connect(address).unwrap());
        strangers.last().unwrap().write_all(bytes).unwrap();
    }
    for (wrong, text) in [
        (builder(3), "secret is wrong"),
        (builder(3).secret("wrong"), "secret is wrong"),
        (secret(4), "has 3 ranks, not 4"),
    ] {
        assert_error(
            wrong.connect(address, 1).unwrap_err(),
            ErrorKind::Start,
            text,
        );
    }

    // One of the twins is refused, and the other waits for rank 2.
    let mut twins = vec![follow(secret(3), address, 1), follow(secret(3), address, 1)];
    let refused = loop {
        match twins.iter().position(JoinHandle::is_finished) {
            Some(index) => break twins.remove(index).join().unwrap(),
            None => thread::sleep(Duration::from_millis(5)),
        }
    };
    assert_error(refused.unwrap_err(), ErrorKind::Start, "rank 1 is not free");
    for follower in [twins.remove(0), follow(secret(3), address, 2)] {
        follower.join().unwrap().unwrap();
    }
    leader.join().unwrap();
}

#[test]
fn a_rank_that_gave_up_may_join_again() {
    let listener = builder(3).listen(ANY_PORT).unwrap();
    let address = listener.local_addr();
    let leader = thread::spawn(move || lead(listener.accept().unwrap()));
    let error = builder(3).timeout(BRIEFLY).connect(address, 1).unwrap_err();
    assert_error(error, ErrorKind::TimedOut, "other ranks are missing");
    for follower in [1, 2].map(|rank| follow(builder(3), address, rank)) {
        follower.join().unwrap().unwrap();
    }
    leader.join().unwrap();
}

#[test]
fn connect_keeps_trying_until_the_listener_is_up() {
    let placeholder = TcpListener::bind(ANY_PORT).unwrap();
    let address = placeholder.local_addr().unwrap();
    let follower = follow(builder(2), address, 1);
    drop(placeholder.accept().unwrap());
    drop(placeholder);
    thread::sleep(Duration::from_millis(50));
    lead(builder(2).listen(address).unwrap().accept().unwrap());
    follower.join().unwrap().unwrap();
}

#[test]
fn a_timeout_names_the_missing_ranks_to_all() {
    let listener = builder(4)
        .timeout(Duration::from_secs(2))
        .listen(ANY_PORT)
        .unwrap();
    let follower = follow(builder(4), listener.local_addr(), 2);
    for error in [
        listener.accept().unwrap_err(),
        follower.join().unwrap().unwrap_err(),
    ] {
        assert_error(error, ErrorKind::TimedOut, "missing: rank 1, 3");
    }
}

#[test]
fn ranks_that_disagree_on_the_checksum_all_hear_of_it() {
    let listener = builder(3).listen(ANY_PORT).unwrap();
    let other = builder(3).settings(settings(&[("checksum", "crc32")]));
    let address = listener.local_addr();
    let followers = [follow(builder(3), address, 1), follow(other, address, 2)];
    assert_error(
        listener.accept().unwrap_err(),
        ErrorKind::Setting,
        "INTACT_CHECKSUM",
    );
    for follower in followers {
        assert_error(
            follower.join().unwrap().unwrap_err(),
            ErrorKind::Setting,
            "INTACT_CHECKSUM",
        );
    }
}

#[test]
fn another_kind_of_server_is_an_error() {
    let server = TcpListener::bind(ANY_PORT).unwrap();
    let follower = follow(builder(2), server.local_addr().unwrap(), 1);
    let (mut stream, _) = server.accept().unwrap();
    stream.read_exact(&mut [0]).unwrap();
    stream.write_all(b"220 ready\r\n").unwrap();
    assert_error(
        follower.join().unwrap().unwrap_err(),
        ErrorKind::Start,
        "does not speak",
    );
}

#[test]
fn bad_addresses_and_ranks_are_errors() {
    let invalid = ErrorKind::InvalidInput;
    assert_error(
        builder(2).listen("127.0.0.1").unwrap_err(),
        invalid,
        "HOST:PORT",
    );
    let listener = builder(2).listen(ANY_PORT).unwrap();
    let address = listener.local_addr();
    assert_error(
        builder(2).connect(address, 0).unwrap_err(),
        invalid,
        "rank 0 listens",
    );
    assert_error(
        builder(2).connect(address, 2).unwrap_err(),
        invalid,
        "no rank 2",
    );
    assert_error(
        builder(2).listen(address).unwrap_err(),
        ErrorKind::System,
        "cannot listen at",
    );
}
