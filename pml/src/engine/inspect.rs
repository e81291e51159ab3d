//! An engine's state, for people and for tests.

use std::fmt::{self, Write};

use intact_bml::RailReport;
use intact_btl::{PeerId, Transport};

use super::Engine;
use crate::request::ReceiveStage;
use crate::{Counters, Datatype};

/// What an engine holds. All is zero once every message is received and acknowledged.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// Sends in progress.
    pub sends: usize,
    /// Receives in progress.
    pub receives: usize,
    /// Rendezvous being received.
    pub transfers: usize,
    /// Puts and gets in progress.
    pub rdma_fragments: usize,
    /// Messages that wait for a receive.
    pub unexpected_messages: usize,
    /// The buffers that those take.
    pub unexpected_bytes: usize,
    /// The credit that they take.
    pub unexpected_credit: u64,
    /// Frames sent or queued, and not acknowledged.
    pub unacknowledged_frames: usize,
    /// Bytes kept for resending.
    pub copied_bytes: usize,
    /// Bytes of frames that wait for their turn.
    pub held_bytes: usize,
}

impl<T: Transport, D: Datatype> Engine<T, D> {
    /// What it has done so far.
    pub fn counters(&self) -> &Counters {
        &self.core.counters
    }

    /// Its transports.
    pub fn transports(&self) -> &[T] {
        self.bml.transports()
    }

    /// The state of each rail to `peer`.
    pub fn rails(&self, peer: PeerId) -> Vec<RailReport> {
        let channel = self.peers.channels().find(|channel| channel.peer == peer);
        channel.map_or(Vec::new(), |channel| channel.endpoint.report().collect())
    }

    /// Whether no timer runs and nothing waits to be sent.
    pub fn is_settled(&self) -> bool {
        self.core.to_tick.is_empty() && self.core.to_flush.is_empty()
    }

    /// What it holds now.
    pub fn usage(&self) -> Usage {
        let core = &self.core;
        let channels = || self.peers.channels();
        Usage {
            sends: core.sends.len(),
            receives: core.receives.len(),
            transfers: core.transfers.len(),
            rdma_fragments: core.rdma.len(),
            unexpected_messages: core.unexpected.len(),
            unexpected_bytes: core.unexpected_pool.lent(),
            unexpected_credit: channels().map(|channel| channel.grant.held()).sum(),
            unacknowledged_frames: channels()
                .map(|channel| channel.messages_out.len() + channel.bulk_out.len())
                .sum(),
            copied_bytes: core.copy_pool.lent(),
            held_bytes: core.hold_pool.lent(),
        }
    }

    /// Describes its peers, and the first of its pending operations, a line each.
    pub fn dump(&self, out: &mut impl Write) -> fmt::Result {
        const MOST: usize = 100;
        let core = &self.core;
        let name = |peer| {
            let channel = self.peers.channels().find(|channel| channel.peer == peer);
            channel.map_or(String::new(), |channel| channel.identity.to_string())
        };
        writeln!(out, "{}: {:?}", core.card.identity, self.usage())?;
        for channel in self.peers.channels() {
            let (messages, bulk) = (channel.messages_out.len(), channel.bulk_out.len());
            let peer = &channel.identity;
            write!(
                out,
                "  {peer}: {messages} messages and {bulk} fragments unacknowledged"
            )?;
            for rail in channel.endpoint.report() {
                write!(out, "; {rail}")?;
            }
            match &channel.ended {
                Some(error) => writeln!(out, "; ended: {}", error.cause)?,
                None => writeln!(out)?,
            }
        }
        for (_, send) in core.sends.iter().take(MOST) {
            let (to, len) = (send.envelope, send.buffer.len());
            writeln!(
                out,
                "  send to {}, context {}, tag {}: {:?}, {} of {len} bytes cut",
                name(to.peer),
                to.context,
                to.tag,
                send.stage,
                send.next
            )?;
        }
        for (_, receive) in core.receives.iter().take(MOST) {
            write!(out, "  receive of {} bytes ", receive.buffer.capacity())?;
            match receive.stage {
                ReceiveStage::Posted(from) => writeln!(
                    out,
                    "from {}, context {}, tag {}: not matched",
                    from.peer.map_or("any rank".to_owned(), name),
                    from.context,
                    from.tag.map_or("any".to_owned(), |tag| tag.to_string())
                )?,
                ReceiveStage::Matched(peer) => writeln!(out, "from {}: matched", name(peer))?,
                ReceiveStage::Deferred => writeln!(out, "has arrived")?,
            }
        }
        for (_, message) in core.unexpected.iter().take(MOST) {
            let from = message.envelope;
            writeln!(
                out,
                "  unexpected message of {} bytes from {}, context {}, tag {}",
                message.status().length,
                name(from.peer),
                from.context,
                from.tag
            )?;
        }
        Ok(())
    }
}
