//! The versions of a server's region.

use std::mem;
use std::sync::{Arc, Mutex, PoisonError};

use intact_runtime::settings::TransportKind;

use super::buffer::Buffer;
use crate::{Result, Settings};

/// How many old buffers are kept for reuse. Others last only while a sync is reading them.
const SPARES: usize = 3;

#[derive(Clone)]
pub struct Version {
    pub number: u64,
    pub buffer: Buffer,
}

/// The sessions' view.
#[derive(Clone)]
pub struct Latest(Arc<Mutex<Version>>);

impl Latest {
    pub fn get(&self) -> Version {
        (self.0.lock().unwrap_or_else(PoisonError::into_inner)).clone()
    }

    fn set(&self, version: Version) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = version;
    }
}

/// The writer's view.
pub struct Region {
    current: Version,
    latest: Latest,
    /// The oldest first. All have the current length.
    spares: Vec<Buffer>,
    allocate: fn(usize) -> Result<Buffer>,
}

impl Region {
    pub fn new(settings: &Settings, bytes: &[u8]) -> Result<Self> {
        let allocate = match settings.0.btl.contains(TransportKind::SharedMemory) {
            true => Buffer::shared,
            false => Buffer::private,
        };
        let mut buffer = allocate(bytes.len())?;
        buffer.bytes_mut().copy_from_slice(bytes);
        let current = Version { number: 1, buffer };
        Ok(Self {
            latest: Latest(Arc::new(Mutex::new(current.clone()))),
            current,
            spares: Vec::new(),
            allocate,
        })
    }

    pub fn current(&self) -> &Version {
        &self.current
    }

    pub fn latest(&self) -> Latest {
        self.latest.clone()
    }

    /// A buffer that no sync is reading, with zeros or an old version in it.
    pub fn take_buffer(&mut self, len: usize) -> Result<Buffer> {
        let fits = |spare: &mut Buffer| spare.len() == len && spare.is_unique();
        match self.spares.iter_mut().position(fits) {
            Some(index) => Ok(self.spares.remove(index)),
            None => (self.allocate)(len),
        }
    }

    pub fn publish(&mut self, buffer: Buffer) -> u64 {
        let (number, len) = (self.current.number + 1, buffer.len());
        let old = mem::replace(&mut self.current, Version { number, buffer });
        self.latest.set(self.current.clone());
        self.spares.push(old.buffer);
        self.spares.retain(|spare| spare.len() == len);
        if self.spares.len() > SPARES {
            self.spares.remove(0);
        }
        number
    }
}
