//! What each call does, with the server on threads of the test's process.

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::thread;
use std::time::Duration;

use intact::{ErrorKind, Job};

use super::{ANY_PORT, FAULTS, SHARED_MEMORY, TCP, assert_fails, builder};
use crate::harness::pattern;

/// More than a sync has in flight at once, and no whole number of its pieces.
const LARGE: usize = (20 << 20) + 12345;

#[test]
fn a_client_follows_every_kind_of_change() {
    for transport in [SHARED_MEMORY, TCP] {
        let mut server = builder(&[transport]).bind(ANY_PORT, b"").unwrap();
        let mut client = builder(&[transport]).connect(server.local_addr()).unwrap();
        assert_eq!((client.sync().unwrap(), client.size()), (1, 0));
        let mut expect = |version: intact::Result<u64>, bytes: &[u8]| {
            assert_eq!(client.sync().unwrap(), version.unwrap());
            assert!(client.memory() == bytes);
            assert!(client.ping().unwrap() > Duration::ZERO);
        };
        expect(server.publish(b"abcd"), b"abcd");
        expect(server.update(|bytes| bytes[1] = b'-'), b"a-cd");
        server.draft(4).unwrap().fill(b'?');
        expect(server.update(|bytes| bytes[3] = b'!'), b"a-c!");
        expect(server.resize(2), b"a-");
        expect(server.resize(4), b"a-\0\0");
        let large = pattern(1, LARGE);
        expect(server.publish(&large), &large);
        expect(server.resize(0), b"");
    }
}

#[test]
fn a_partial_sync_keeps_the_rest_and_checks_both_ranges() {
    let mut server = builder(&[]).bind(ANY_PORT, b"01234567").unwrap();
    let mut client = builder(&[]).connect(server.local_addr()).unwrap();
    client.sync_partial(2, 3, 1).unwrap();
    assert_eq!(client.memory(), b"\x00234\0\0\0\0");
    client.sync().unwrap();
    server.publish(b"abcdefghij").unwrap();
    assert_eq!(client.sync_partial(7, None, 0).unwrap(), 2);
    assert_eq!(client.memory(), b"hij34567\0\0");

    server.publish(b"ABCD").unwrap();
    for (from, size, to) in [
        (5, None, 0),
        (0, Some(5), 0),
        (3, Some(2), 0),
        (0, Some(2), 3),
        (0, None, 1),
        (usize::MAX, Some(2), 0),
        (0, Some(2), usize::MAX),
    ] {
        let refused = client.sync_partial(from, size, to);
        assert_fails(refused, ErrorKind::OutOfBounds, "the region has 4 bytes");
        assert_eq!(client.memory(), b"hij34567\0\0");
    }
    client.sync_partial(4, None, 4).unwrap();
    assert_eq!(client.memory(), b"hij3");
}

#[test]
fn a_slow_stream_keeps_its_version_and_holds_up_nobody() {
    for transport in [SHARED_MEMORY, TCP] {
        let builder = builder(&[transport, ("faults", FAULTS)]);
        let (first, mut streamed) = (pattern(1, LARGE), Vec::new());
        let mut server = builder.clone().bind(ANY_PORT, &first).unwrap();
        let [mut slow, mut quick] = [(); 2].map(|()| builder.clone().connect(server.local_addr()));
        let (slow, quick) = (slow.as_mut().unwrap(), quick.as_mut().unwrap());
        let version = slow.stream(7, None, |piece, len| {
            assert_eq!(len, LARGE - 7);
            // Enough versions of the same length to reuse every buffer that is free.
            for round in (0..6).filter(|_| streamed.is_empty()) {
                server.update(|bytes| bytes.fill(round))?;
                quick.sync_partial(0, 1, 0)?;
                assert_eq!(quick.memory()[0], round);
            }
            streamed.extend_from_slice(piece);
            Ok::<_, intact::Error>(())
        });
        assert_eq!(version.unwrap(), 1);
        assert!(streamed == first[7..]);
        assert!(slow.counters().verified_bytes >= LARGE as u64 - 7);
        assert!(slow.counters().repaired_fragments > 0 || transport == SHARED_MEMORY);
    }
}

#[test]
fn a_client_can_leave_and_come_back() {
    let mut server = builder(&[TCP]).bind(ANY_PORT, &pattern(1, LARGE)).unwrap();
    let address = server.local_addr();
    let mut client = builder(&[TCP]).connect(address).unwrap();
    let given_up = client.stream(0, None, |_, _| {
        Err::<_, Box<dyn std::error::Error>>("full".into())
    });
    assert_eq!(given_up.unwrap_err().to_string(), "full");
    client.reconnect().unwrap();
    let panics = |_: &[u8], _| -> intact::Result<()> { panic!("as planned") };
    catch_unwind(AssertUnwindSafe(|| client.stream(0, None, panics))).unwrap_err();
    assert_fails(client.ping(), ErrorKind::InvalidInput, "not connected");

    server.publish(b"old").unwrap();
    client.reconnect().unwrap();
    client.sync().unwrap();
    client.disconnect();
    assert_fails(client.sync(), ErrorKind::InvalidInput, "not connected");
    client.reconnect().unwrap();
    drop(server);
    assert_fails(client.sync(), ErrorKind::PeerLeft, "shut down");
    assert_fails(client.reconnect(), ErrorKind::Unreachable, "refused");
    assert_eq!(client.memory(), b"old");

    let _server = builder(&[TCP]).bind(address, b"new").unwrap();
    client.reconnect().unwrap();
    client.sync().unwrap();
    assert_eq!(client.memory(), b"new");
}

#[test]
fn a_refusal_says_why() {
    let friends = builder(&[SHARED_MEMORY]).token("rosebud").max_clients(1);
    let server = friends.clone().bind(ANY_PORT, b"").unwrap();
    let address = server.local_addr();
    for (token, text) in [("", "requires a token"), ("rosebuD", "token is wrong")] {
        let client = builder(&[]).token(token).connect(address);
        assert_fails(client, ErrorKind::Forbidden, text);
    }
    let mut only = friends.clone().connect(address).unwrap();
    assert_fails(
        friends.clone().connect(address),
        ErrorKind::Limit,
        "limit of 1",
    );
    only.reconnect().unwrap();
    drop(only);
    let other = builder(&[("checksum", "crc32")]).token("rosebud");
    assert_fails(other.connect(address), ErrorKind::Setting, "crc32c");

    let rank = Job::builder(2).connect(address, 1);
    assert_fails(rank, ErrorKind::Start, "a mirror listens there");
    assert_fails(friends.bind(address, b""), ErrorKind::System, "in use");
    let server = builder(&[SHARED_MEMORY]).bind(ANY_PORT, b"").unwrap();
    let unrouted = builder(&[TCP]).connect(server.local_addr());
    assert_fails(
        unrouted,
        ErrorKind::Unreachable,
        "cannot connect to the mirror",
    );
}

#[test]
fn what_is_no_mirror_gives_an_error() {
    let socket = TcpListener::bind(ANY_PORT).unwrap();
    let address = socket.local_addr().unwrap();
    thread::scope(|scope| {
        scope.spawn(|| {
            let (mut stream, _) = socket.accept().unwrap();
            stream.write_all(b"SSH-2.0-something\r\n").unwrap();
            _ = stream.read_to_end(&mut Vec::new());
        });
        let foreign = builder(&[]).connect(address);
        assert_fails(foreign, ErrorKind::PeerFailed, "does not speak");
    });
    let silent = builder(&[("peer_timeout", "100ms")]).connect(address);
    assert_fails(silent, ErrorKind::TimedOut, "has not answered");
}

#[test]
fn silent_and_garbled_strangers_keep_nobody_out() {
    let server = builder(&[]).bind(ANY_PORT, b"steady").unwrap();
    let mut client = builder(&[]).connect(server.local_addr()).unwrap();
    let dial = || TcpStream::connect(server.local_addr()).unwrap();
    let silent: Vec<_> = (0..140).map(|_| dial()).collect();
    let noise = pattern(3, 5000);
    let framed = [b"INTACT\x01\0\x10\0", &noise[..]].concat();
    for garbage in [&noise[..], &framed, b"INTACT\x01\0\xff\xff"] {
        let mut stranger = dial();
        stranger.write_all(garbage).unwrap();
        assert!(matches!(stranger.read(&mut [0]), Ok(0) | Err(_)));
        client.sync().unwrap();
        client.reconnect().unwrap();
    }
    assert_eq!(client.memory(), b"steady");
    let mut told = Vec::new();
    (&silent[0]).read_to_end(&mut told).unwrap();
    assert!(String::from_utf8_lossy(&told).contains("too many connections"));
}
