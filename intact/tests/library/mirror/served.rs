//! A running `intact mirror serve`, with a folder of its own.

use std::io::{BufRead, BufReader};
use std::path::PathBuf;
use std::process::{Child, Command};
use std::time::{Duration, Instant};
use std::{fs, thread};

use rustix::process::{Pid, Signal, kill_process};
use tempfile::TempDir;

use crate::harness::{Outcome, command};

pub struct Served {
    pub process: Child,
    pub address: String,
    folder: TempDir,
}

impl Served {
    /// Serves `bytes` as the file `in`. The file `token` is there too.
    pub fn start(bytes: &[u8], variables: &[(&str, &str)], options: &[&str]) -> Self {
        let folder = TempDir::new().unwrap();
        fs::write(folder.path().join("in"), bytes).unwrap();
        fs::write(folder.path().join("token"), "rosebud\n").unwrap();
        let mut serve = mirror(&folder, variables, &["serve", "in"]);
        let mut process = serve.args(options).spawn().unwrap();
        let lines = BufReader::new(process.stderr.as_mut().unwrap()).lines();
        let address = (lines.map(Result::unwrap))
            .find_map(|line| Some(line.strip_prefix("intact: listening at ")?.to_owned()));
        Self {
            process,
            address: address.expect("the server starts"),
            folder,
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path(name)).unwrap()
    }

    pub fn names(&self) -> Vec<String> {
        let entries = fs::read_dir(&self.folder).unwrap();
        let mut names = Vec::from_iter(entries.map(|entry| entry.unwrap().file_name()));
        names.sort();
        Vec::from_iter(names.iter().map(|name| name.display().to_string()))
    }

    /// Starts `intact mirror` in the folder. An `@` among the words is the server's address.
    pub fn spawn(&self, variables: &[(&str, &str)], line: &str) -> Child {
        let line = line.replace('@', &self.address);
        let words: Vec<_> = line.split(' ').collect();
        mirror(&self.folder, variables, &words).spawn().unwrap()
    }

    pub fn run(&self, line: &str) -> Outcome {
        Outcome::of(self.spawn(&[], line))
    }

    /// Returns once it has stopped.
    pub fn suspend(&self) {
        let pid = Pid::from_child(&self.process);
        kill_process(pid, Signal::STOP).unwrap();
        rustix::process::waitpid(Some(pid), rustix::process::WaitOptions::UNTRACED).unwrap();
    }
}

impl Drop for Served {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

fn mirror(folder: &TempDir, variables: &[(&str, &str)], words: &[&str]) -> Command {
    let mut intact = command(env!("CARGO_BIN_EXE_intact"), variables);
    intact.current_dir(folder).arg("mirror").args(words);
    intact
}

#[track_caller]
pub fn eventually(mut holds: impl FnMut() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !holds() {
        assert!(Instant::now() < deadline, "it never came true");
        thread::sleep(Duration::from_millis(10));
    }
}

#[track_caller]
pub fn assert_explains(outcome: &Outcome, text: &str) {
    assert_eq!(outcome.code, Some(1), "{outcome:?}");
    assert!(outcome.stderr.contains(text), "{outcome:?}");
}
