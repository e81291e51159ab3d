//! What a peer needs to reach a segment.

use std::fmt;

use crate::{Error, ErrorKind, Result};

/// What peers may do with a segment. Its owner may do anything.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Rights {
    /// Get from it.
    Read,
    /// Put into it.
    Write,
    /// Both.
    ReadWrite,
}

impl Rights {
    pub(crate) fn for_engine(self) -> intact_rma::Rights {
        intact_rma::Rights {
            read: self != Self::Write,
            write: self != Self::Read,
        }
    }
}

/// Opens one segment to the ranks of its job, until that is invalidated or dropped.
///
/// Its bytes have a version and a CRC, and can travel by any means: a message, a file, a database.
#[derive(Clone, PartialEq, Eq)]
pub struct Key(pub(crate) intact_rma::Key);

impl Key {
    /// No key is longer than this many bytes.
    pub const MAX_LEN: usize = intact_rma::Key::MAX_BYTES;

    /// The form that travels.
    pub fn to_bytes(&self) -> Vec<u8> {
        self.0.encode()
    }

    /// Reads exactly what [`to_bytes`](Self::to_bytes) gave, or fails with [`ErrorKind::BadKey`].
    pub fn from_bytes(bytes: &[u8]) -> Result<Self> {
        (intact_rma::Key::decode(bytes).map(Self))
            .map_err(|error| Error::new(ErrorKind::BadKey, error))
    }
}

impl fmt::Debug for Key {
    /// Leaves out the secret.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (f.debug_struct("Key").field("owner", &self.0.owner))
            .field("len", &self.0.len)
            .field("rights", &self.0.rights)
            .finish_non_exhaustive()
    }
}
