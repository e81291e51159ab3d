//! Servers and clients that die or stop, in the middle of a sync too.

use std::fs;
use std::io::Read;
use std::process::Child;

use intact::ErrorKind;

use super::served::{Served, assert_explains, eventually};
use super::{SHARED_MEMORY, TCP, assert_fails, builder};
use crate::harness::{Outcome, pattern};

/// More than a sync has in flight at once.
const LARGE: usize = 24 << 20;

/// A sync into a pipe that is not read.
fn stuck_client(served: &Served, transport: &str) -> Child {
    let mut client = served.spawn(&[("INTACT_BTL", transport)], "sync @ /dev/stdout");
    (client.stdout.as_mut().unwrap().read_exact(&mut [0])).unwrap();
    client
}

#[test]
fn a_server_that_dies_gives_an_error_and_the_copy_stays() {
    let bytes = pattern(1, LARGE);
    for transport in [SHARED_MEMORY, TCP] {
        let mut served = Served::start(&bytes, &[], &[]);
        let connect = || builder(&[transport]).connect(&served.address).unwrap();
        let (mut idle, mut busy) = (connect(), connect());
        idle.sync().unwrap();
        let broken = busy.stream(0, None, |_, _| {
            served.process.kill().unwrap();
            served.process.wait().unwrap();
            Ok(())
        });
        assert_fails(broken, ErrorKind::PeerFailed, &served.address);
        assert_fails(idle.sync(), ErrorKind::PeerFailed, "the server died");
        assert!(idle.memory() == bytes);
        assert_explains(&served.run("sync @ out"), "refused");
        assert_eq!(served.names(), ["in", "token"]);
    }
}

#[test]
fn a_server_that_stops_gives_an_error() {
    for transport in [SHARED_MEMORY, TCP] {
        let served = Served::start(&vec![7; LARGE], &[], &[]);
        let impatient = builder(&[transport, ("peer_timeout", "1500ms")]);
        let mut client = impatient.connect(&served.address).unwrap();
        let mut running = true;
        let broken = client.stream(0, None, |_, _| {
            if std::mem::take(&mut running) {
                served.suspend();
            }
            Ok(())
        });
        assert_fails(broken, ErrorKind::TimedOut, "has not answered");
    }
}

#[test]
fn stuck_and_dead_clients_hold_up_nobody_and_leave_nothing() {
    let bytes = vec![b'a'; LARGE];
    for transport in [SHARED_MEMORY, TCP] {
        let served = Served::start(&bytes, &[("INTACT_PEER_TIMEOUT", "2s")], &[]);
        let descriptors = format!("/proc/{}/fd", served.process.id());
        let descriptors = || fs::read_dir(&descriptors).unwrap().count();
        let at_rest = descriptors();
        let stuck = stuck_client(&served, transport.1);
        let mut doomed = stuck_client(&served, transport.1);
        doomed.kill().unwrap();
        doomed.wait().unwrap();

        fs::write(served.path("in"), "short").unwrap();
        let mut client = builder(&[transport]).connect(&served.address).unwrap();
        eventually(|| client.sync().is_ok() && client.memory() == b"short");
        drop(client);
        // Each version has one, so the version that they held has gone with their sessions.
        eventually(|| descriptors() <= at_rest);
        let stuck = Outcome::of(stuck);
        assert_explains(&stuck, "dropped this client");
        assert!(stuck.stdout.bytes().all(|byte| byte == b'a'));
    }
}
