//! Stops a peer's writes, which the kernel cannot revoke, by getting the peer's word.
//!
//! Each key names an epoch. The memory's [`Owner`] starts a new one, and its fence holds once the
//! [`Visitor`] has promised to refuse older keys. The visitor's copies end before it can promise.
//! Both words lie in the ring that the visitor writes.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use intact_btl::{Access, Fence};

use crate::geometry::{EPOCH_AT, PROMISE_AT};
use crate::memory::Memory;
use crate::seal::Key;

// The contexts that seal the words.
const EPOCH: u32 = u32::from_le_bytes(*b"epoc");
const PROMISE: u32 = u32::from_le_bytes(*b"prom");
const READ_KEY: u32 = u32::from_le_bytes(*b"rkey");
const SHARED_KEY: u32 = u32::from_le_bytes(*b"skey");
const WRITE_KEY: u32 = u32::from_le_bytes(*b"wkey");

/// The epoch that has no keys.
const FINAL: u32 = u32::MAX;

/// The side that gives out keys.
#[derive(Debug)]
pub struct Owner {
    seal: Key,
    epoch: u32,
    /// Whether the visitor has yet to promise for `epoch`.
    waiting: bool,
    /// Whether a key that allows writing may still be honoured.
    writable: bool,
    readable: bool,
}

impl Owner {
    pub fn new(seal: Key) -> Self {
        Self {
            seal,
            epoch: 0,
            waiting: false,
            writable: false,
            readable: false,
        }
    }

    pub fn is_closed(&self) -> bool {
        self.epoch == FINAL
    }

    /// There is no key for writing while a fence is going up, so one that holds has ended them all.
    pub fn grant(&mut self, access: Access) -> Option<u64> {
        match access {
            _ if self.is_closed() => None,
            Access::LocalRead | Access::LocalWrite => Some(0),
            Access::RemoteRead => {
                self.readable = true;
                Some(self.seal.seal(READ_KEY, self.epoch))
            }
            Access::RemoteWrite if self.waiting => None,
            Access::RemoteWrite => {
                self.writable = true;
                Some(self.seal.seal(WRITE_KEY, self.epoch))
            }
        }
    }

    /// The key of a shared segment. The visitor's mapping of it is its own, and needs no fence.
    pub fn grant_shared(&self, descriptor: u32) -> Option<u64> {
        (!self.is_closed()).then(|| self.seal.seal(SHARED_KEY, descriptor))
    }

    /// Starts a fence or goes on with one, and returns whether it holds. If not, the visitor needs
    /// waking. `ring` is `None` until it is attached.
    pub fn fence(&mut self, ring: Option<&impl Memory>, fence: Fence) -> bool {
        if fence == Fence::Final && !self.is_closed() {
            self.epoch = FINAL;
            self.waiting = self.writable || self.readable;
        } else if self.writable && !self.waiting {
            self.epoch = self.epoch.saturating_add(1);
            self.waiting = true;
        }
        if let Some(ring) = ring.filter(|_| self.waiting) {
            ring.restore(EPOCH_AT, self.seal.seal(EPOCH, self.epoch), Relaxed);
            // Pairs with the store in `Visitor::answer`.
            let promise = self.seal.open(PROMISE, ring.load(PROMISE_AT, Acquire));
            if promise.is_some_and(|promise| promise >= self.epoch) {
                self.waiting = false;
                self.writable = false;
            }
        }
        !self.waiting
    }
}

/// The side that uses keys.
#[derive(Debug)]
pub struct Visitor {
    seal: Key,
    /// The oldest epoch whose keys may still write.
    promised: u32,
}

impl Visitor {
    pub fn new(seal: Key) -> Self {
        Self { seal, promised: 0 }
    }

    /// Takes up the owner's newest epoch, and mends the promise.
    pub fn answer(&mut self, ring: &impl Memory) {
        if let Some(epoch) = self.seal.open(EPOCH, ring.load(EPOCH_AT, Relaxed)) {
            self.promised = self.promised.max(epoch);
        }
        if self.promised != 0 {
            ring.restore(PROMISE_AT, self.seal.seal(PROMISE, self.promised), Release);
        }
    }

    /// A late read harms nobody, so only the final fence ends its key.
    pub fn may_read(&self, key: u64) -> bool {
        self.promised != FINAL && self.seal.open(READ_KEY, key).is_some()
    }

    /// The owner's descriptor of the shared segment that `key` is for, if it is for one.
    pub fn shared_descriptor(&self, key: u64) -> Option<u32> {
        self.seal.open(SHARED_KEY, key)
    }

    pub fn may_write(&self, key: u64) -> bool {
        let epoch = self.seal.open(WRITE_KEY, key);
        epoch.is_some_and(|epoch| (self.promised..FINAL).contains(&epoch))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::geometry::ring_offset;
    use crate::mapping::RingMapping;
    use crate::segment::Segment;

    #[test]
    fn damage_delays_a_fence_and_never_fakes_one() {
        let ring: RingMapping = Segment::new().unwrap().add(ring_offset(0)).unwrap();
        let seal = Key::new(1, 2);
        let (mut owner, mut visitor) = (Owner::new(seal), Visitor::new(seal));
        let mut random = fastrand::Rng::with_seed(1);
        let mut delays = 0;
        for _ in 0..1000 {
            let key = owner.grant(Access::RemoteWrite).unwrap();
            assert!(visitor.may_write(key));
            let mut damage = |at| {
                if random.bool() {
                    let flipped = ring.load(at, Relaxed) ^ 1 << random.u32(..64);
                    ring.store(at, random.choice([flipped, 0, !0]).unwrap(), Relaxed);
                }
            };
            let mut rounds = 0;
            while !owner.fence(Some(&ring), Fence::Once) {
                assert_eq!(owner.grant(Access::RemoteWrite), None);
                damage(EPOCH_AT);
                visitor.answer(&ring);
                damage(PROMISE_AT);
                rounds += 1;
                assert!(rounds < 200, "the fence stalled");
            }
            assert!(!visitor.may_write(key));
            delays += rounds - 1;
        }
        assert!(delays > 0);
    }
}
