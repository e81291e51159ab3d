//! Memory that is written only while it has one holder.

use std::sync::Arc;

use crate::remote::Backing;
use crate::{Error, ErrorKind, Memory, Result};

/// A smaller buffer would waste most of a huge page.
const HUGE_PAGES_FROM: usize = 4 << 20;

/// A clone shares the bytes. They start as zeros.
#[derive(Clone)]
pub struct Buffer(Arc<Backing>);

impl Buffer {
    pub fn private(len: usize) -> Result<Self> {
        // Where memory is overcommitted, the mapping would succeed and its use kill the process.
        let system = rustix::system::sysinfo();
        let units = len as u64 / u64::from(system.mem_unit.max(1));
        if units > (system.totalram + system.totalswap) as _ {
            let text = format!("a region of {len} bytes does not fit in this host's memory");
            return Err(Error::new(ErrorKind::Limit, text));
        }
        Self::of(Memory::anonymous(len), len)
    }

    /// Clients on this host copy straight out of it.
    pub fn shared(len: usize) -> Result<Self> {
        Self::of(Memory::shared(len).prefault(), len)
    }

    fn of(mut memory: Memory, len: usize) -> Result<Self> {
        if len >= HUGE_PAGES_FROM {
            memory = memory.huge_pages();
        }
        Ok(Self(Arc::new(memory.allocate()?)))
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// Whoever writes through this must have no other use of the bytes in progress.
    pub fn backing(&self) -> &Arc<Backing> {
        &self.0
    }

    pub fn is_unique(&mut self) -> bool {
        Arc::get_mut(&mut self.0).is_some()
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the bytes are initialised, and a writer needs the only handle, exclusively.
        unsafe { &*self.0.part(&(0..self.len())) }
    }

    /// For a buffer that has no other holder.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        assert!(self.is_unique(), "a buffer in use must not change");
        // SAFETY: the bytes are initialised, and nothing else has a way to them.
        unsafe { &mut *self.0.part(&(0..self.len())) }
    }
}
