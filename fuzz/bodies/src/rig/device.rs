//! The scripted transport's put and get. They end when the test says so.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use intact_btl::{Access, Fence, NotStarted, RdmaDone, Registration};

/// A put or get under way.
#[derive(Clone, Debug)]
pub struct Transfer {
    /// The addresses that it reads or writes here.
    pub local: Range<usize>,
    pub access: Access,
    key: u64,
    token: u64,
}

/// A device that checks how it is used.
#[derive(Debug, Default)]
pub struct Device {
    /// What puts and gets are answered with.
    pub refusal: Option<NotStarted>,
    /// Whether registering fails.
    pub exhausted: bool,
    /// Whether fences have yet to hold.
    pub slow_fences: bool,
    pub(super) transfers: Vec<Transfer>,
    pub(super) ended: VecDeque<RdmaDone>,
    regions: BTreeMap<u64, (Range<usize>, Access)>,
    last_key: u64,
}

impl Device {
    /// How many puts and gets are under way.
    pub fn under_way(&self) -> usize {
        self.transfers.len()
    }

    /// How many registrations are held.
    pub fn registrations(&self) -> usize {
        self.regions.len()
    }

    pub(super) fn allows(&self, key: u64, range: &Range<usize>, access: Access) -> bool {
        self.regions.get(&key).is_some_and(|(region, granted)| {
            *granted == access && region.start <= range.start && range.end <= region.end
        })
    }

    pub(super) fn register(&mut self, range: Range<usize>, access: Access) -> Option<Registration> {
        if self.exhausted {
            return None;
        }
        self.last_key += 1;
        let key = self.last_key;
        self.regions.insert(key, (range, access));
        Some(Registration::new(key, key))
    }

    pub(super) fn release(&mut self, Registration { key, .. }: Registration) {
        let in_use = self.transfers.iter().any(|transfer| transfer.key == key);
        assert!(!in_use, "a registration was released in mid-transfer");
        self.regions.remove(&key).expect("it is released once");
    }

    pub(super) fn start(
        &mut self,
        local: Range<usize>,
        access: Access,
        &Registration { key, .. }: &Registration,
        token: u64,
    ) -> Result<(), NotStarted> {
        assert!(self.allows(key, &local, access), "not registered");
        self.refusal.map_or(Ok(()), Err)?;
        self.transfers.push(Transfer {
            local,
            access,
            key,
            token,
        });
        Ok(())
    }

    pub(super) fn end(&mut self, index: usize, whole: bool) -> Transfer {
        let transfer = self.transfers.remove(index);
        let token = transfer.token;
        self.ended.push_back(RdmaDone::new(token, whole));
        transfer
    }

    pub(super) fn fence(&mut self, fence: Fence) -> bool {
        while fence == Fence::Final && !self.slow_fences && !self.transfers.is_empty() {
            self.end(0, false);
        }
        !self.slow_fences
    }
}
