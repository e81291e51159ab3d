//! The repair thread.
//!
//! A rank may send, and then block outside the library. If that frame is damaged and nobody sends
//! it again, the job hangs. So this thread takes the engine whenever the program has let its timers
//! lie for a while.

use std::io;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use intact_pml::Datatype;

use crate::Driver;
use crate::lock::Lock;

/// How long the program may stay away.
const GRACE: Duration = Duration::from_millis(10);
/// The sleep while frames are coming and going.
const BUSY_SLEEP: Duration = Duration::from_millis(1);
/// The sleep while nothing is outstanding. Each wake-up takes the core from the computation.
/// It must be shorter than the 50 ms between a peer's probes, which count only once they are taken.
const IDLE_SLEEP: Duration = Duration::from_millis(40);

/// Stops the thread when dropped.
#[derive(Debug)]
pub(crate) struct RepairThread {
    stop: Arc<AtomicBool>,
    thread: Option<JoinHandle<()>>,
}

impl RepairThread {
    pub fn spawn<D: Datatype + Send + 'static>(
        driver: Arc<Lock<Driver<D>>>,
        ticked: Arc<AtomicBool>,
    ) -> io::Result<Self> {
        let stop = Arc::new(AtomicBool::new(false));
        let stopped = stop.clone();
        let body = move || {
            // A job whose repairs have silently stopped would hang.
            if catch_unwind(AssertUnwindSafe(|| run(&driver, &ticked, &stopped))).is_err() {
                std::process::abort();
            }
        };
        let builder = thread::Builder::new().name("intact-repair".into());
        let thread = Some(with_signals_blocked(|| builder.spawn(body))?);
        Ok(Self { stop, thread })
    }
}

impl Drop for RepairThread {
    fn drop(&mut self) {
        self.stop.store(true, Relaxed);
        if let Some(thread) = self.thread.take() {
            thread.thread().unpark();
            _ = thread.join();
        }
    }
}

fn run<D: Datatype>(driver: &Lock<Driver<D>>, ticked: &AtomicBool, stop: &AtomicBool) {
    let mut sleep = GRACE;
    loop {
        thread::park_timeout(sleep);
        if stop.load(Relaxed) {
            return;
        }
        let away = !ticked.swap(false, Relaxed);
        let Some(mut driver) = away.then(|| driver.try_take()).flatten() else {
            sleep = GRACE;
            continue;
        };
        sleep = match (driver.repair(), driver.engine.is_settled()) {
            (true, false) => BUSY_SLEEP,
            (_, false) => (sleep * 2).min(GRACE),
            (_, true) => (sleep * 2).min(IDLE_SLEEP),
        };
    }
}

/// A thread inherits its creator's mask, so the program's signal handlers never run on ours.
#[allow(unsafe_code)]
pub(crate) fn with_signals_blocked<R>(spawn: impl FnOnce() -> R) -> R {
    let (mut all, mut before) = (MaybeUninit::uninit(), MaybeUninit::uninit());
    // SAFETY: `sigfillset` initialises `all`, and `pthread_sigmask` initialises `before`. Neither
    // can fail with these arguments.
    unsafe {
        libc::sigfillset(all.as_mut_ptr());
        libc::pthread_sigmask(libc::SIG_SETMASK, all.as_ptr(), before.as_mut_ptr());
    }
    let spawned = spawn();
    // SAFETY: `before` was initialised above.
    unsafe { libc::pthread_sigmask(libc::SIG_SETMASK, before.as_ptr(), std::ptr::null_mut()) };
    spawned
}
