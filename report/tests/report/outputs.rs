//! Each form keeps names as text, and stays of a sane size.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use intact_records::Kind;
use intact_report::{Source, Verdict};

use crate::site::{self, GB, Site, count, totals};

const ODD_NAME: &str = "<script>\"'&\\\n\x1b[2J\u{9b}\u{202e}";

fn site_with_odd_names() -> Site {
    let mut site = Site::default();
    let hosts = [ODD_NAME, "b", "c", "d"];
    for from in hosts {
        for to in hosts.into_iter().filter(|&to| to != from) {
            let faults = [count(
                Kind::DamagedPayload,
                if from == ODD_NAME { 99 } else { 0 },
            )];
            site.add(&totals(from, to, ODD_NAME, GB, &faults));
        }
    }
    site
}

/// With the name also in a note and in `--host`.
fn odd_report(format: &[&str]) -> String {
    let site = site_with_odd_names();
    let sources = [&site.0[..], b"stray"].map(|text| Source::Lines {
        name: ODD_NAME,
        text,
    });
    let (verdict, text) = site::run(&sources, &[format, &["--host", ODD_NAME]].concat());
    assert_eq!(verdict, Verdict::Suspect);
    text
}

#[test]
fn the_table_holds_nothing_that_a_terminal_obeys() {
    let table = odd_report(&[]);
    assert!(
        table.contains(r#"<script>"'&\\n\u{1b}[2J\u{9b}\u{202e}"#),
        "{table}"
    );
    assert!(
        table.chars().all(|c| c == '\n' || (' '..='~').contains(&c)),
        "{table:?}"
    );
}

#[test]
fn the_page_holds_no_markup_from_records_and_fetches_nothing() {
    let page = odd_report(&["--html"]);
    assert!(page.contains("&#60;script&#62;&#34;&#39;&#38;"));
    for forbidden in [
        "<script", "\"'", "\x1b", "\u{202e}", "src=", "href=", "url(",
    ] {
        assert!(!page.contains(forbidden), "{forbidden:?}");
    }
}

#[test]
fn json_gives_names_exactly() {
    assert_eq!(
        site_with_odd_names().json()["suspects"][0]["hosts"][0],
        ODD_NAME
    );
}

#[test]
fn prometheus_labels_are_escaped_and_of_the_host_asked_for() {
    let text = odd_report(&["--prometheus"]);
    let series = "intact_host_suspect{host=\"<script>\\\"'&\\\\\\n\x1b[2J\u{9b}\u{202e}\"} 1\n";
    assert!(text.contains(series), "{text}");
    assert!(text.contains("\nintact_report_status 3\n") && !text.contains("host=\"b\""));
    assert!(
        text.lines()
            .all(|line| line.starts_with("# ") || line.starts_with("intact_"))
    );
}

#[test]
fn the_timeline_counts_each_fault_once() {
    let mut site = Site::default();
    for (second, faults) in [(0, 5), (2, 12), (1, 5), (2, 12)] {
        let mut record = totals("a", "b", "eth0", GB, &[count(Kind::DamagedHeader, faults)]);
        record.time_ms += second * 1000;
        site.add(&record);
    }
    let page = site.run(&["--html"]).1;
    assert!(page.contains("06:13:20: 5 damaged") && page.contains("06:13:22: 7 damaged"));
    assert_eq!(page.matches(" damaged</title>").count(), 2);
}

#[test]
fn the_page_of_a_thousand_hosts_is_small_and_shows_the_bad_one() {
    let mut site = Site::default();
    for from in 0..1000 {
        for step in [1, 2, 500, 998, 999] {
            let faults = [count(
                Kind::DamagedPayload,
                if from == 137 { 99 } else { 0 },
            )];
            let [from, to] = [from, (from + step) % 1000].map(|host| format!("n{host}"));
            site.add(&totals(&from, &to, "ib0", GB, &faults));
        }
    }
    let page = site.run(&["--html"]).1;
    assert!(page.len() < 500_000, "{} bytes", page.len());
    assert!(
        page.contains("n120…n139 → n620…n639") && page.contains("n137 → n637: 1.0 GB, 99 damaged")
    );
}

#[test]
fn a_file_is_replaced_whole_and_keeps_its_mode() {
    let folder = tempfile::tempdir().unwrap();
    let file = folder.path().join("intact.prom");
    fs::write(&file, "old").unwrap();
    fs::set_permissions(&file, fs::Permissions::from_mode(0o640)).unwrap();
    let options = site::options(&["--prometheus", "-o", file.to_str().unwrap()]);
    intact_report::report(&[], &options).unwrap();
    assert!(
        fs::read_to_string(&file)
            .unwrap()
            .contains("intact_report_status 5")
    );
    assert_eq!(
        fs::metadata(&file).unwrap().permissions().mode() & 0o777,
        0o640
    );
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);

    drop(folder);
    let error = intact_report::report(&[], &options).unwrap_err();
    assert!(
        error.to_string().starts_with("cannot write the report to"),
        "{error}"
    );
}
