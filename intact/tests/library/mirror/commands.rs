//! `intact mirror serve`, `sync` and `ping`.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, symlink};

use super::served::{Served, assert_explains, eventually};
use super::{FAULTS, builder};
use crate::harness::{Outcome, pattern};

#[test]
fn sync_writes_just_the_bytes_asked_for() {
    let bytes = pattern(1, 18 << 20);
    let variables = [("INTACT_BTL", "self,tcp"), ("INTACT_FAULTS", FAULTS)];
    let served = Served::start(&bytes, &variables, &[]);
    let whole = served.run("sync @ out").passed();
    assert!(served.read("out") == bytes);
    let (verified, repaired) = whole.totals();
    assert!(verified >= bytes.len() as u64 && repaired > 0);
    assert!(whole.stderr.ends_with(" fragments\n"), "{whole:?}");

    for (options, range) in [
        ("--offset 5 --size 3", 5..8),
        ("--size 2k", 0..2048),
        ("--offset 17MiB", 17 << 20..18 << 20),
        ("--offset 18m", 0..0),
        ("--size 0", 0..0),
    ] {
        served.run(&format!("sync @ out {options}")).passed();
        assert!(served.read("out") == bytes[range], "{options}");
    }
    assert_eq!(served.names(), ["in", "out", "token"]);
    assert!(served.run("ping @").passed().stdout.contains("round trip"));
}

#[test]
fn out_keeps_its_mode_and_its_links() {
    let served = Served::start(b"new", &[], &["--listen", "0"]);
    let mode = |name| fs::metadata(served.path(name)).unwrap().mode();
    symlink("real", served.path("link")).unwrap();
    served.run("sync @ link --size 1").passed();
    assert_eq!(mode("real"), mode("in"));
    fs::set_permissions(served.path("real"), Permissions::from_mode(0o710)).unwrap();
    served.run("sync @ link").passed();
    assert_eq!(served.read("real"), b"new");
    assert_eq!(mode("real") & 0o777, 0o710);
    assert!(served.path("link").is_symlink());
    assert_eq!(served.run("sync @ /dev/stdout").passed().stdout, "new");
    assert_eq!(served.run("sync @ -").passed().stdout, "new");
}

#[test]
fn a_failure_is_explained_and_leaves_out_alone() {
    let served = Served::start(b"0123", &[], &["--token-file", "token"]);
    fs::write(served.path("out"), "precious").unwrap();
    for (line, text) in [
        ("sync @ out", "requires a token"),
        ("ping @ --token-file in", "the token is wrong"),
        ("ping @ --token-file nothing", "cannot read nothing"),
        ("sync @ out --token-file token --offset 5", "out of bounds"),
        ("sync @ out --token-file token --size 5", "has 4 bytes"),
        ("sync @ /dev/full --token-file token", "No space left"),
        ("sync @ no/out --token-file token", "cannot write no/out"),
        ("sync @ . --token-file token", "Is a directory"),
        ("sync nonsense out", "HOST:PORT"),
        ("serve nothing", "cannot read nothing"),
        ("serve .", "not a regular file"),
        ("serve in --listen @", "in use"),
    ] {
        assert_explains(&served.run(line), text);
    }
    let damaged = [("INTACT_FAULTS", "corrupt=1"), ("INTACT_MAX_RETRIES", "2")];
    let damaged = Outcome::of(served.spawn(&damaged, "sync @ out --token-file token"));
    assert_explains(&damaged, "max_retries");
    let unchecked = served.spawn(
        &[("INTACT_CHECKSUM", "off")],
        "sync @ out --token-file token",
    );
    assert_explains(&Outcome::of(unchecked), "cannot be off");
    assert_eq!(served.read("out"), b"precious");
    assert_eq!(served.names(), ["in", "out", "token"]);

    fs::write(served.path("bare"), "rosebud").unwrap();
    served.run("sync @ out --token-file bare").passed();
    assert_eq!(served.read("out"), b"0123");
}

#[test]
fn serve_follows_every_kind_of_change() {
    let served = Served::start(b"", &[], &[]);
    served.run("sync @ out").passed();
    assert_eq!(served.read("out"), b"");
    let mut client = builder(&[]).connect(&served.address).unwrap();
    let mut expect =
        |bytes: &[u8]| eventually(|| client.sync().is_ok() && client.memory() == bytes);
    let path = served.path("in");
    let file = File::options().write(true).open(&path).unwrap();
    file.write_all_at(b"grown", 0).unwrap();
    expect(b"grown");
    let modified = file.metadata().unwrap().modified().unwrap();
    file.write_all_at(b"GROWN", 0).unwrap();
    file.set_modified(modified).unwrap();
    expect(b"GROWN");
    file.set_len(2).unwrap();
    expect(b"GR");
    fs::write(served.path("next"), "renamed").unwrap();
    fs::rename(served.path("next"), &path).unwrap();
    expect(b"renamed");
    fs::remove_file(&path).unwrap();
    served.run("sync @ out").passed();
    assert_eq!(served.read("out"), b"renamed");
    fs::write(&path, "back").unwrap();
    expect(b"back");
}

/// After the first, stores through a mapping change no timestamp.
#[test]
#[allow(unsafe_code)]
fn serve_notices_a_change_that_leaves_no_timestamp() {
    use rustix::mm::{MapFlags, ProtFlags, mmap};

    let served = Served::start(b"0", &[], &[]);
    let mut client = builder(&[]).connect(&served.address).unwrap();
    let file = File::options()
        .read(true)
        .write(true)
        .open(served.path("in"));
    let (anywhere, shared) = (std::ptr::null_mut(), MapFlags::SHARED);
    // SAFETY: the kernel picks an unused address.
    let byte = unsafe { mmap(anywhere, 1, ProtFlags::WRITE, shared, file.unwrap(), 0) }.unwrap();
    for value in *b"12" {
        // SAFETY: it is mapped, and the file keeps its length.
        unsafe { byte.cast::<u8>().write_volatile(value) };
        eventually(|| client.sync().is_ok() && client.memory() == [value]);
    }
}

#[test]
fn by_default_every_listener_is_on_loopback() {
    let served = Served::start(b"x", &[], &[]);
    let _client = builder(&[]).connect(&served.address).unwrap();
    let process = format!("/proc/{}", served.process.id());
    let sockets: Vec<_> = (fs::read_dir(format!("{process}/fd")).unwrap())
        .filter_map(|entry| fs::read_link(entry.unwrap().path()).ok())
        .collect();
    let table = |name| fs::read_to_string(format!("{process}/net/{name}")).unwrap_or_default();
    let tables = table("tcp") + &table("tcp6");
    let listeners: Vec<_> = (tables.lines())
        .map(|line| Vec::from_iter(line.split_whitespace()))
        .filter(|row| row[3] == "0A" && sockets.contains(&format!("socket:[{}]", row[9]).into()))
        .map(|row| row[1].split_once(':').unwrap().0)
        .collect();
    assert!(listeners.len() >= 2, "the server and an engine listen");
    let loopback = ["0100007F", "00000000000000000000000001000000"];
    assert!(
        listeners.iter().all(|ip| loopback.contains(ip)),
        "{listeners:?}"
    );
}
