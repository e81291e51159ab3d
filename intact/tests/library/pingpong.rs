//! The `intact pingpong` command.

use std::io::Read;
use std::process::Child;

use serde_json::Value;

use crate::harness::{Outcome, command};

fn start(variables: &[(&str, &str)], options: &[&str]) -> Child {
    let mut intact = command(env!("CARGO_BIN_EXE_intact"), variables);
    intact.arg("pingpong").args(options).spawn().unwrap()
}

#[test]
fn json_has_every_size_and_counts_repairs() {
    let faults = [("INTACT_FAULTS", "corrupt=0.01,drop=0.01")];
    let outcome = Outcome::of(start(&faults, &["--json"])).passed();
    let report: Value = serde_json::from_str(&outcome.stdout).unwrap();
    assert_eq!(report["version"], 1);
    assert_eq!(report["checksum"], "crc32c");
    let rows = report["sizes"].as_array().unwrap();
    let skipped = report["skipped_bytes"].as_array().unwrap();
    let sizes: Vec<_> = rows
        .iter()
        .map(|row| &row["bytes"])
        .chain(skipped)
        .collect();
    assert_eq!((sizes[0], sizes[13]), (&0.into(), &(16 << 20).into()));
    assert!(
        rows.iter()
            .all(|row| row["latency_seconds"].as_f64().unwrap() > 0.0)
    );
    let repairs = rows
        .iter()
        .map(|row| row["repaired_fragments"].as_u64().unwrap());
    assert!((1..=outcome.totals().1).contains(&repairs.sum()));
}

#[test]
fn both_sides_of_a_connection_print_the_table() {
    let mut listener = start(&[], &["--listen", "127.0.0.1:0"]);
    let mut line = String::new();
    while !line.ends_with('\n') {
        let mut byte = [0];
        listener
            .stderr
            .as_mut()
            .unwrap()
            .read_exact(&mut byte)
            .unwrap();
        line.push(byte[0].into());
    }
    let address = line.trim().strip_prefix("intact: listening at ").unwrap();
    let connector = Outcome::of(start(&[], &["--connect", address])).passed();
    let listener = Outcome::of(listener).passed();
    assert!(listener.stdout.contains("16 MiB"));
    assert_eq!(connector.stdout, listener.stdout);
    assert!(listener.totals().0 > 0);
}

#[test]
fn failures_are_explained_and_print_no_results() {
    let unchecked = [
        ("INTACT_CHECKSUM", "off"),
        ("INTACT_FAULTS", "corrupt=0.05"),
    ];
    for (variables, text) in [
        (&[("INTACT_FAULTS", "corrupt=1")][..], "max_retries"),
        (&[("INTACT_EAGER_LIMIT", "lots")], "INTACT_EAGER_LIMIT"),
        (
            &[("INTACT_BTL", "self")],
            "failed to communicate with rank 1",
        ),
        (&unchecked, "wrong data"),
    ] {
        let outcome = Outcome::of(start(variables, &["--json"]));
        assert_eq!(
            (outcome.code, &*outcome.stdout),
            (Some(1), ""),
            "{outcome:?}"
        );
        assert!(outcome.stderr.contains(text), "{outcome:?}");
    }
}
