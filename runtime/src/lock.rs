//! The lock between the program's threads and the repair thread.
//!
//! An atomic read-modify-write waits for the store that has just gone to another core's ring,
//! which costs more than the rest of a small send. So a program that enters from one thread at a
//! time takes the lock with plain stores, and the repair thread pays for both with `membarrier`.

use std::ops::{Deref, DerefMut};
use std::sync::TryLockError;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use sync::{AtomicBool, AtomicUsize, Mutex, MutexGuard, UnsafeCell};

#[cfg(not(loom))]
mod sync {
    pub use std::cell::UnsafeCell;
    pub use std::sync::atomic::{AtomicBool, AtomicUsize};
    use std::sync::atomic::{Ordering, compiler_fence};
    pub use std::sync::{Mutex, MutexGuard};

    use rustix::thread::{MembarrierCommand, membarrier};

    pub fn register_barriers() -> bool {
        membarrier(MembarrierCommand::RegisterPrivateExpedited).is_ok()
    }

    #[inline(always)]
    pub fn light_barrier() {
        compiler_fence(Ordering::SeqCst);
    }

    /// Makes every light barrier in the process act as a full one.
    pub fn heavy_barrier() -> bool {
        membarrier(MembarrierCommand::PrivateExpedited).is_ok()
    }

    #[inline(always)]
    pub fn address<T>(cell: &UnsafeCell<T>) -> *mut T {
        cell.get()
    }
}

#[cfg(loom)]
mod sync {
    pub use loom::cell::UnsafeCell;
    pub use loom::sync::atomic::{AtomicBool, AtomicUsize};
    use loom::sync::atomic::{Ordering, fence};
    pub use loom::sync::{Mutex, MutexGuard};

    pub fn register_barriers() -> bool {
        true
    }

    pub fn light_barrier() {
        fence(Ordering::SeqCst);
    }

    pub fn heavy_barrier() -> bool {
        fence(Ordering::SeqCst);
        true
    }

    pub fn address<T>(cell: &UnsafeCell<T>) -> *mut T {
        cell.with_mut(|value| value)
    }
}

#[derive(Debug)]
pub(crate) struct Lock<T> {
    value: UnsafeCell<T>,
    /// Whether the program holds the lock by `inside`. Otherwise it holds `mutex`.
    biased: bool,
    inside: AtomicBool,
    /// Set, under `mutex`, while another thread has or wants a biased lock.
    wanted: AtomicBool,
    mutex: Mutex<()>,
    /// Threads blocked on `mutex`. Pollers make way for them, since they would never let go for long.
    blocked: AtomicUsize,
}

// SAFETY: guards give one thread at a time access to the value, as a mutex does.
unsafe impl<T: Send> Sync for Lock<T> {}

/// Access to a value under its lock.
#[derive(Debug)]
pub struct Guard<'a, T> {
    lock: &'a Lock<T>,
    /// `None` if the lock is held by its bias.
    mutex: Option<MutexGuard<'a, ()>>,
}

const POISONED: &str = "an earlier panic left Intact's engine unusable";

impl<T> Lock<T> {
    /// Without `membarrier` in the kernel, the lock is a plain mutex whatever `bias` says.
    pub fn new(value: T, bias: bool) -> Self {
        Self {
            value: UnsafeCell::new(value),
            biased: bias && sync::register_barriers(),
            inside: AtomicBool::new(false),
            wanted: AtomicBool::new(false),
            mutex: Mutex::new(()),
            blocked: AtomicUsize::new(0),
        }
    }

    /// Takes the lock for the program.
    ///
    /// # Safety
    /// If the lock was made with a bias, no other guard from this function or from
    /// [`Lock::enter_to_poll`] exists, and earlier ones were dropped before this call began.
    #[inline(always)]
    pub unsafe fn enter(&self) -> Guard<'_, T> {
        if self.biased {
            self.inside.store(true, Relaxed);
            sync::light_barrier();
            if !self.wanted.load(Acquire) {
                return self.guard(None);
            }
            self.inside.store(false, Release);
        }
        self.guard(Some(self.block()))
    }

    /// Like [`Lock::enter`], but gives way to the program's other threads.
    ///
    /// # Safety
    /// As for [`Lock::enter`].
    #[inline(always)]
    pub unsafe fn enter_to_poll(&self) -> Option<Guard<'_, T>> {
        if self.biased {
            // SAFETY: the caller's promise is the same.
            return Some(unsafe { self.enter() });
        }
        self.try_take()
    }

    /// Takes the lock from any thread, if it is free.
    #[inline(never)]
    pub fn try_take(&self) -> Option<Guard<'_, T>> {
        if self.blocked.load(Relaxed) > 0 {
            return None;
        }
        let guard = self.guard(Some(self.try_mutex()?));
        if self.biased {
            // Either the program sees this store, or the load below sees the program's.
            self.wanted.store(true, Relaxed);
            if !sync::heavy_barrier() || self.inside.load(Acquire) {
                return None;
            }
        }
        Some(guard)
    }

    #[inline(always)]
    fn guard<'a>(&'a self, mutex: Option<MutexGuard<'a, ()>>) -> Guard<'a, T> {
        Guard { lock: self, mutex }
    }

    fn try_mutex(&self) -> Option<MutexGuard<'_, ()>> {
        match self.mutex.try_lock() {
            Ok(guard) => Some(guard),
            Err(TryLockError::WouldBlock) => None,
            Err(TryLockError::Poisoned(_)) => panic!("{POISONED}"),
        }
    }

    #[inline(never)]
    fn block(&self) -> MutexGuard<'_, ()> {
        self.try_mutex().unwrap_or_else(|| {
            self.blocked.fetch_add(1, Relaxed);
            let guard = self.mutex.lock();
            self.blocked.fetch_sub(1, Relaxed);
            guard.expect(POISONED)
        })
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        // SAFETY: the guard holds the lock.
        unsafe { &*sync::address(&self.lock.value) }
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        // SAFETY: the guard holds the lock, and is borrowed exclusively.
        unsafe { &mut *sync::address(&self.lock.value) }
    }
}

impl<T> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        match self.mutex {
            None => self.lock.inside.store(false, Release),
            Some(_) => self.lock.wanted.store(false, Release),
        }
    }
}

#[cfg(all(test, not(loom)))]
mod tests {
    use std::hint::black_box;
    use std::thread;

    use super::*;

    /// A lost update, or a half-done one seen, shows that two threads were inside.
    fn bump(pair: &mut (u64, u64)) {
        assert_eq!(pair.0, pair.1);
        pair.0 = black_box(pair.0) + 1;
        black_box(&mut *pair).1 += 1;
    }

    #[test]
    fn the_program_and_another_thread_exclude_each_other() {
        for bias in [true, false] {
            let lock = Lock::new((0, 0), bias);
            let mut entries = 0;
            thread::scope(|scope| {
                let other = scope.spawn(|| {
                    for _ in 0..300 {
                        bump(
                            &mut std::iter::repeat_with(|| lock.try_take())
                                .flatten()
                                .next()
                                .unwrap(),
                        );
                    }
                });
                while !other.is_finished() {
                    // SAFETY: only this thread enters, and each guard ends with its statement.
                    bump(&mut *unsafe { lock.enter() });
                    entries += 1;
                    if entries % 64 == 0 {
                        thread::yield_now();
                    }
                }
            });
            assert_eq!(*lock.try_take().unwrap(), (entries + 300, entries + 300));
        }
    }
}

#[cfg(all(test, loom))]
mod loom_tests {
    use loom::sync::Arc;

    use super::*;

    #[test]
    fn loom_finds_no_race_between_the_program_and_the_repair_thread() {
        loom::model(|| {
            let lock = Arc::new(Lock::new(0, true));
            let shared = lock.clone();
            let repair = loom::thread::spawn(move || {
                (0..2)
                    .filter_map(|_| shared.try_take().map(|mut value| *value += 1))
                    .count()
            });
            for _ in 0..2 {
                // SAFETY: only this thread enters, and each guard ends with its statement.
                *unsafe { lock.enter() } += 1;
            }
            let repairs = repair.join().unwrap();
            assert_eq!(*lock.try_take().unwrap(), 2 + repairs);
        });
    }
}
