//! Sends and receives: how they start, their state, and how they end.

use intact_btl::PeerId;
use intact_mem::{Fragment, Handle};

use crate::engine::Direction;
use crate::wire::{Body, PackedBody};
use crate::{Cause, Error, Pattern, ReceiveBuffer, SendBuffer};

/// What matching goes by, and what the receiver learns of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Envelope {
    /// The other end.
    pub peer: PeerId,
    /// The communicator.
    pub context: u32,
    /// Negative tags are matched only by name.
    pub tag: i32,
    /// The sender's rank in the communicator, passed on to the receiver's [`Status`].
    pub source: i32,
}

/// When a send may complete.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// As soon as its buffer is free.
    Standard,
    /// Only after a receive has matched it.
    Synchronous,
}

/// A message, as its receiver sees it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Status {
    /// From the sender's [`Envelope`].
    pub source: i32,
    /// Likewise.
    pub tag: i32,
    /// The bytes delivered, or for a probe the message's length.
    pub length: u64,
}

/// The end of an operation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Completion {
    /// What the operation was started with.
    pub cookie: u64,
    /// Set for a receive that succeeded or was truncated.
    pub status: Status,
    /// How it went.
    pub result: Result<(), Error>,
}

impl Completion {
    #[inline]
    pub(crate) fn bare(cookie: u64, result: Result<(), Error>) -> Self {
        Self {
            cookie,
            status: Status::default(),
            result,
        }
    }

    /// Of a receive with room for `capacity` bytes.
    #[inline]
    pub(crate) fn received(cookie: u64, envelope: Envelope, length: u64, capacity: u64) -> Self {
        Self {
            cookie,
            status: Status {
                source: envelope.source,
                tag: envelope.tag,
                length: length.min(capacity),
            },
            result: if length <= capacity {
                Ok(())
            } else {
                Err(Error::Truncated { length, capacity })
            },
        }
    }
}

/// How a call that starts an operation ends.
#[derive(Debug)]
#[must_use]
pub enum Started {
    /// It is over already.
    Done(Completion),
    /// [`Engine::next_completion`](crate::Engine::next_completion) will give its end.
    Pending(Handle),
}

impl Started {
    #[cold]
    pub(crate) fn failed(cookie: u64, error: Error) -> Self {
        Self::Done(Completion::bare(cookie, Err(error)))
    }
}

#[derive(Debug)]
pub(crate) struct Send<D> {
    pub cookie: u64,
    pub envelope: Envelope,
    pub buffer: SendBuffer<D>,
    pub mode: Mode,
    pub stage: SendStage,
    /// The first byte that no fragment holds yet.
    pub next: u64,
    pub unacknowledged: u32,
    /// `None` if its fragments are copied.
    pub rdma: Option<Direction>,
    /// Whether it is in its channel's `streaming` queue.
    pub streaming: bool,
    /// Whether its buffer is likely to be in main memory.
    pub cold: bool,
    /// It runs to its end regardless, so that both sides learn of the fault and stay in step.
    pub fault: Option<Fault>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum SendStage {
    /// In line for credit or for room for its copy.
    Waiting,
    /// RNDV went out with this sequence number. Bytes below `head_start` may follow at once.
    Announced { sequence: u32, head_start: u64 },
    /// CTS came back.
    Cleared,
}

/// What fails one message and leaves its channel well.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    BufferChanged,
    Datatype,
    LocalMemory,
}

impl From<Fault> for Cause {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::BufferChanged => Self::BufferChanged,
            Fault::Datatype => Self::Datatype,
            Fault::LocalMemory => Self::LocalMemory,
        }
    }
}

impl<D> Send<D> {
    pub fn has_bytes_to_send(&self) -> bool {
        let allowed = match self.stage {
            SendStage::Waiting => 0,
            SendStage::Announced { head_start, .. } => head_start,
            SendStage::Cleared => u64::MAX,
        };
        self.next < allowed.min(self.buffer.len())
    }

    /// The DATA frame of its next fragment.
    #[inline(always)]
    pub fn next_body(&self, handle: Handle) -> PackedBody {
        let body = Body::Data {
            send: handle,
            offset: self.next,
            after: match self.stage {
                SendStage::Announced { sequence, .. } => Some(sequence),
                _ => None,
            },
            spoiled: self.fault.is_some(),
        };
        body.pack()
    }

    /// Counts a fragment of `len` bytes as cut, and returns whether it is still streaming.
    #[inline(always)]
    pub fn on_cut(&mut self, len: usize) -> bool {
        self.next += len as u64;
        self.unacknowledged += 1;
        self.streaming = self.has_bytes_to_send();
        self.streaming
    }

    /// The receiver has matched it, and verified and placed every byte.
    pub fn is_delivered(&self) -> bool {
        self.stage == SendStage::Cleared
            && self.next == self.buffer.len()
            && self.unacknowledged == 0
    }
}

#[derive(Debug)]
pub(crate) struct Receive<D> {
    pub cookie: u64,
    pub buffer: ReceiveBuffer<D>,
    pub stage: ReceiveStage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ReceiveStage {
    Posted(Pattern),
    /// It waits for bytes from this peer, and is past cancelling.
    Matched(PeerId),
    /// Its bytes are here, and wait for the program's thread.
    Deferred,
}

/// A rendezvous at its receiver.
#[derive(Debug)]
pub(crate) struct Transfer {
    pub receive: Handle,
    pub envelope: Envelope,
    pub length: u64,
    /// Every byte before this is in place.
    pub arrived: u64,
    /// No fragment that came ahead of its turn, or was offered, reaches beyond this.
    pub frontier: u64,
    pub takes_head_start: bool,
    pub copy_only: bool,
    /// As for a [`Send`].
    pub cold: bool,
    /// Offers taken and not yet concluded.
    pub fetching: usize,
    pub fault: Option<Fault>,
}

/// A message that came before its receive.
#[derive(Debug)]
pub(crate) struct Unexpected {
    pub envelope: Envelope,
    pub content: Early,
}

#[derive(Debug)]
pub(crate) enum Early {
    /// The CRC stays, to be checked again on the way out.
    Eager {
        bytes: Fragment,
        crc: u32,
    },
    Announced {
        send: Handle,
        length: u64,
    },
}

impl Unexpected {
    pub fn status(&self) -> Status {
        Status {
            source: self.envelope.source,
            tag: self.envelope.tag,
            length: match &self.content {
                Early::Eager { bytes, .. } => bytes.len() as u64,
                Early::Announced { length, .. } => *length,
            },
        }
    }
}
