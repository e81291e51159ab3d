//! A server that rewrites and resizes without pause, and clients in processes of their own.

use std::{env, process, thread};

use intact::mirror::Client;

use super::{ANY_PORT, FAULTS, SHARED_MEMORY, TCP, builder};
use crate::harness::{Outcome, command};

const SERVER_ADDRESS: &str = "TEST_INTACT_MIRROR";

#[derive(Clone, Copy)]
struct Load {
    clients: usize,
    syncs: usize,
}

const FULL: Load = Load {
    clients: 8,
    syncs: 1000,
};
/// Each loss costs a timer, and with so few cores the timers are slow.
const LIGHT: Load = Load {
    clients: 8,
    syncs: 100,
};

/// A length lasts for a few versions, so that buffers are reused. Some take several gets.
fn len_of(version: u64) -> usize {
    match (version / 4).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 32 {
        hash if hash % 512 == 0 => (1 << 20) + hash as usize % (1 << 20),
        hash if hash % 16 == 1 => 0,
        hash => hash as usize % 150_000,
    }
}

/// Every word differs by version and by position.
fn write(version: u64, bytes: &mut [u8]) {
    let word = |at: usize| (version << 32 | at as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let (words, rest) = bytes.as_chunks_mut();
    for (at, room) in words.iter_mut().enumerate() {
        *room = word(at).to_le_bytes();
    }
    rest.fill(version as u8);
}

fn follow(address: &str, syncs: usize) {
    let mut client = Client::connect(address).unwrap();
    let (mut versions, mut expected) = (Vec::new(), Vec::new());
    for _ in 0..syncs {
        let version = client.sync().unwrap();
        expected.resize(len_of(version), 0);
        write(version, &mut expected);
        assert!(client.memory() == expected, "version {version} is torn");
        versions.push(version);
    }
    assert!(versions.is_sorted());
    assert!(len_of(versions[0]) != client.size() || versions[0] != versions[syncs - 1]);
}

/// Returns how each client ended.
fn run(values: &[(&str, &str)], load: Load) -> Vec<Outcome> {
    if let Ok(address) = env::var(SERVER_ADDRESS) {
        follow(&address, load.syncs);
        process::exit(0);
    }
    let mut first = vec![0; len_of(1)];
    write(1, &mut first);
    let mut server = builder(values).bind(ANY_PORT, &first).unwrap();
    let mut client = command(env::current_exe().unwrap(), &[]);
    let test = thread::current().name().unwrap().to_owned();
    client.args(["--exact", "--include-ignored", "--nocapture", &test]);
    client.env(SERVER_ADDRESS, server.local_addr().to_string());
    for (name, value) in values {
        client.env(format!("INTACT_{}", name.to_uppercase()), value);
    }
    let clients: Vec<_> = (0..load.clients).map(|_| client.spawn().unwrap()).collect();
    let outcomes = thread::spawn(|| Vec::from_iter(clients.into_iter().map(Outcome::of)));
    for version in (2..).take_while(|_| !outcomes.is_finished()) {
        let mut draft = server.draft(len_of(version)).unwrap();
        write(version, &mut draft);
        assert_eq!(draft.publish(), version);
    }
    (outcomes.join().unwrap().into_iter().map(Outcome::passed)).collect()
}

fn run_with_faults(values: &[(&str, &str)], load: Load) -> Vec<Outcome> {
    let outcomes = run(&[values, &[("faults", FAULTS)]].concat(), load);
    let repairs = outcomes.iter().map(|outcome| outcome.totals().1);
    assert!(repairs.sum::<u64>() > 0, "{outcomes:?}");
    outcomes
}

#[test]
fn every_copy_is_a_version_on_shared_memory() {
    run(&[SHARED_MEMORY], FULL);
}

#[test]
fn every_copy_is_a_version_on_tcp() {
    run(&[TCP], FULL);
}

#[test]
fn every_copy_is_a_version_on_shared_memory_under_faults() {
    run_with_faults(&[SHARED_MEMORY], LIGHT);
}

#[test]
fn every_copy_is_a_version_on_tcp_under_faults() {
    run_with_faults(&[TCP], LIGHT);
}

#[test]
#[ignore = "needs a verbs device; scripts/test runs it in scripts/rxe-vm"]
fn a_sync_reads_by_rdma_on_verbs() {
    let load = Load {
        clients: 1,
        syncs: 40,
    };
    let outcomes = run_with_faults(&[("btl", "self,verbs"), ("verbs_devices", "rxe0")], load);
    assert!(outcomes[0].stderr.contains("; by RDMA "), "{outcomes:?}");
}
