//! An engine's state, for people and for tests.

use intact_bml::{RailReport, Traffic};
use intact_btl::{Identity, PeerId, Transport};

use super::Engine;
use crate::{Counters, Datatype, Journal};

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

/// One rail to one peer, and what it has carried.
#[derive(Clone, Copy, Debug)]
pub struct RailTraffic<'a> {
    /// Who is at the other end.
    pub peer: PeerId,
    /// Likewise, for people.
    pub identity: &'a Identity,
    /// Which of the rails to that peer it is.
    pub rail: u8,
    /// The transport's name.
    pub transport: &'static str,
    /// Whether either end injects faults.
    pub injected: bool,
    /// Its link and its bytes.
    pub traffic: Traffic<'a>,
}

impl<T: Transport, D: Datatype> Engine<T, D> {
    /// The faults that have yet to be collected.
    #[inline]
    pub fn journal(&mut self) -> &mut Journal {
        &mut self.core.journal
    }

    /// Every rail that there has been. Their order stays, and new ones come last.
    pub fn traffic(&self) -> impl Iterator<Item = RailTraffic<'_>> {
        self.peers.channels().flat_map(move |channel| {
            (0..)
                .zip(channel.endpoint.traffic())
                .map(move |(rail, traffic)| RailTraffic {
                    peer: channel.peer,
                    identity: &channel.identity,
                    rail,
                    transport: self.transports()[traffic.transport].name(),
                    injected: self.core.card.injects_faults || channel.peer_injects_faults,
                    traffic,
                })
        })
    }

    /// How many peers have ended other than in good order.
    pub fn failed_peers(&self) -> usize {
        self.peers
            .channels()
            .filter(|channel| channel.has_failed())
            .count()
    }

    /// Sends to `peer` by one rail, to test it, or as usual again. Returns how many rails there are.
    pub fn pin_rail(&mut self, peer: PeerId, rail: Option<u8>) -> usize {
        let channel = self.peers.open(peer, &mut self.bml, &mut self.core);
        channel.map_or(0, |channel| {
            channel.endpoint.pin(rail);
            channel.endpoint.all().len()
        })
    }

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
}
