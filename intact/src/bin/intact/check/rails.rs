//! Finds the rails that the check could not test. The report would take them for clean.

use std::borrow::Cow;
use std::collections::BTreeMap;

use intact_records::Record;

/// One turn sends more than this. Probes alone come nowhere near it.
const ONE_TURN: u64 = 1 << 20;
const MOST_SHOWN: usize = 20;

/// Describes each direction of a rail between two hosts on which no turn's traffic arrived.
pub fn untested(records: &[u8]) -> Vec<String> {
    let mut arrived = BTreeMap::<[Cow<str>; 5], u64>::new();
    let lines = records.split(|&byte| byte == b'\n');
    for record in lines.filter_map(|line| serde_json::from_slice::<Record>(line).ok()) {
        let Some(totals) = record.totals.filter(|_| record.host != record.peer_host) else {
            continue;
        };
        let path = [
            record.peer_host,
            record.peer_interface,
            record.host,
            record.interface,
            record.transport,
        ];
        *arrived.entry(path).or_default() += totals.bytes_in;
    }
    arrived.retain(|_, bytes| *bytes < ONE_TURN);
    let describe = |path: [Cow<str>; 5]| {
        let [from, out, to, into, transport] = path.each_ref().map(|name| name.escape_debug());
        format!("from {from} ({out}) to {to} ({into}) over {transport}")
    };
    arrived.into_keys().map(describe).collect()
}

pub fn complain(untested: &[String]) {
    for path in untested.iter().take(MOST_SHOWN) {
        eprintln!("intact: not tested: no traffic got through {path}");
    }
    if untested.len() > MOST_SHOWN {
        eprintln!("intact: not tested: {} more", untested.len() - MOST_SHOWN);
    }
    if !untested.is_empty() {
        eprintln!(
            "intact: mend those rails, or leave them out with tcp_if_exclude or verbs_devices"
        );
    }
}
