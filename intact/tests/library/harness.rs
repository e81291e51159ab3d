//! Runs a test's body as a job. `Job::launch` starts the whole program again, so the test first
//! starts a process that runs only itself.

use std::io::Read;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc;
use std::time::Duration;
use std::{env, thread};

use intact::{Job, Settings};

const INSIDE: &str = "TEST_INTACT_INSIDE";
const TIME_LIMIT: Duration = Duration::from_secs(120);
pub const FAULTS: &str = "corrupt=0.03,drop=0.01,duplicate=0.01,reorder=0.01,seed=7";

#[derive(Debug)]
pub struct Outcome {
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Outcome {
    /// Waits until the process and all that share its pipes have ended.
    pub fn of(mut child: Child) -> Self {
        fn read(pipe: Option<impl Read + Send + 'static>) -> mpsc::Receiver<String> {
            let (sender, receiver) = mpsc::channel();
            thread::spawn(move || {
                let mut text = String::new();
                pipe.unwrap().read_to_string(&mut text).unwrap();
                sender.send(text)
            });
            receiver
        }
        let pipes = [read(child.stdout.take()), read(child.stderr.take())];
        let [stdout, stderr] = pipes.map(|pipe| {
            pipe.recv_timeout(TIME_LIMIT).unwrap_or_else(|error| {
                child.kill().unwrap();
                panic!("the job did not end: {error}")
            })
        });
        let code = child.wait().unwrap().code();
        Self {
            code,
            stdout,
            stderr,
        }
    }

    #[track_caller]
    pub fn passed(self) -> Self {
        assert_eq!(self.code, Some(0), "{}\n{}", self.stdout, self.stderr);
        self
    }

    /// The verified bytes and repaired fragments on the one totals line.
    #[track_caller]
    pub fn totals(&self) -> (u64, u64) {
        let lines: Vec<_> = (self.stderr.lines())
            .filter_map(|line| line.strip_prefix("intact: crc32c verified "))
            .collect();
        assert_eq!(lines.len(), 1, "{}", self.stderr);
        let (bytes, rest) = lines[0].split_once(" bytes, repaired ").unwrap();
        let (fragments, _) = rest.split_once(" fragments").unwrap();
        (bytes.parse().unwrap(), fragments.parse().unwrap())
    }
}

/// A command with piped output, and only the given `INTACT_` variables.
pub fn command(program: impl AsRef<std::ffi::OsStr>, variables: &[(&str, &str)]) -> Command {
    let mut command = Command::new(program);
    for (name, _) in env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"INTACT_") {
            command.env_remove(name);
        }
    }
    command.envs(variables.iter().copied());
    command.stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// Runs `program` as if it were `main`. In those processes, this does not return.
pub fn as_program(variables: &[(&str, &str)], program: impl FnOnce()) -> Outcome {
    if env::var_os(INSIDE).is_some() {
        program();
        std::process::exit(0);
    }
    let test = thread::current().name().unwrap().to_owned();
    let mut command = command(env::current_exe().unwrap(), variables);
    command
        .args(["--exact", "--include-ignored", "--nocapture", &test])
        .env(INSIDE, "1");
    Outcome::of(command.spawn().unwrap())
}

pub fn as_job(size: usize, variables: &[(&str, &str)], body: impl FnOnce(&Job)) -> Outcome {
    let program = || {
        let job = Job::launch(size).unwrap();
        body(&job);
        job.finish().unwrap();
    };
    as_program(variables, program).passed()
}

pub fn clean_and_with_faults(size: usize, body: impl Fn(&Job)) {
    let (verified, _) = as_job(size, &[], &body).totals();
    assert!(verified > 0);
    let (verified_again, repaired) = as_job(size, &[("INTACT_FAULTS", FAULTS)], &body).totals();
    assert_eq!(verified_again, verified);
    assert!(repaired > 0);
}

pub fn settings(values: &[(&str, &str)]) -> Settings {
    let mut settings = Settings::default();
    for (name, value) in values {
        settings.set(name, value).unwrap();
    }
    settings
}

/// Bytes that differ by seed and by position.
pub fn pattern(seed: usize, len: usize) -> Vec<u8> {
    let byte = |at: usize| ((at + seed * 7919).wrapping_mul(0x9e37_79b1) >> 15) as u8;
    (0..len).map(byte).collect()
}
