//! MPI's matching rules, in constant time.
//!
//! Both sides keep one queue for each key, and refer to their entries by the caller's small
//! indices.

mod posted;
mod queues;
mod unexpected;

pub use posted::PostedReceives;
pub use unexpected::UnexpectedMessages;

use intact_btl::PeerId;

use crate::Envelope;

/// Which messages a receive or a probe takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pattern {
    /// The communicator.
    pub context: u32,
    /// `None` takes any sender.
    pub peer: Option<PeerId>,
    /// `None` takes any tag from 0 up. Negative tags carry collectives.
    pub tag: Option<i32>,
}

/// Which of a pattern's fields are wild, as an index.
type Shape = usize;
const EXACT: Shape = 0;
const ANY_PEER: Shape = 1;
const ANY_TAG: Shape = 2;
const SHAPES: usize = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct Key(u64, u64);

impl Key {
    #[inline]
    fn new(shape: Shape, context: u32, peer: u32, tag: i32) -> Self {
        let peer = if shape & ANY_PEER == 0 { peer } else { 0 };
        let tag = if shape & ANY_TAG == 0 { tag as u32 } else { 0 };
        Self(
            u64::from(context) << 32 | u64::from(peer),
            (shape as u64) << 32 | u64::from(tag),
        )
    }

    /// The key of the patterns of this shape that take the message, if any do.
    #[inline]
    fn of_message(shape: Shape, message: &Envelope) -> Option<Self> {
        (shape & ANY_TAG == 0 || suits_any_tag(message))
            .then(|| Self::new(shape, message.context, message.peer.0, message.tag))
    }
}

#[inline(always)]
fn suits_any_tag(message: &Envelope) -> bool {
    message.tag >= 0
}

impl Pattern {
    /// Whether it takes `message`, which is from a peer that it takes.
    #[inline(always)]
    pub(crate) fn takes_from_peer(&self, message: &Envelope) -> bool {
        self.context == message.context
            && (self.tag).map_or(suits_any_tag(message), |tag| tag == message.tag)
    }

    #[inline]
    fn shape(&self) -> Shape {
        usize::from(self.peer.is_none()) * ANY_PEER + usize::from(self.tag.is_none()) * ANY_TAG
    }

    #[inline]
    fn key(&self) -> Key {
        let peer = self.peer.map_or(0, |peer| peer.0);
        Key::new(self.shape(), self.context, peer, self.tag.unwrap_or(0))
    }
}
