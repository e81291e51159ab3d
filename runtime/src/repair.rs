//! The repair thread.
//!
//! A rank may send, and then block outside the library. If that frame is damaged and nobody sends
//! it again, the job hangs. So this thread takes the engine whenever the program has let its timers
//! lie for a while.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use intact_pml::Datatype;

use crate::lock::Lock;
use crate::{Driver, background};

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
        let thread = Some(background::spawn("intact-repair", body)?);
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
