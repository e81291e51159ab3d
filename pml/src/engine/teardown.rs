//! How channels end: by failure, by the peer's leaving, or by ours.

use intact_btl::{PeerId, Transport};

use super::{Core, Engine};
use crate::channel::{Channel, Parked};
use crate::request::ReceiveStage;
use crate::{Cause, Completion, Datatype, Error, Recovery};

impl<T: Transport, D: Datatype> Engine<T, D> {
    /// Starts to leave the job. Operations in progress end with [`Error::Cancelled`], as soon as
    /// no put or get can reach their buffers. Messages whose sends have completed are still delivered: keep making
    /// progress until [`Engine::poll_closed`] has an answer.
    pub fn close(&mut self) {
        let Self { peers, core, .. } = self;
        core.closing = true;
        peers.for_each_channel(|channel| {
            core.abandon_requests(channel, &Error::Cancelled);
            core.schedule_flush(channel);
        });
        core.deferred.clear();
        for receive in core.receives.select(|_| true) {
            core.abort_receive(receive, Error::Cancelled);
        }
    }

    /// After [`Engine::close`], whether every peer has all that it was sent, or has ended. An error
    /// means that a message whose send had completed may be lost.
    pub fn poll_closed(&self) -> Option<Result<(), Error>> {
        let done = |channel: &Channel| {
            let parted =
                channel.ended.is_some() || channel.close_sent && channel.messages_out.is_empty();
            parted && channel.rdma.exposed == 0 && channel.rdma.withheld.is_empty()
        };
        (self.core.closing && self.peers.channels().all(done))
            .then(|| (self.core.undelivered.clone()).map_or(Ok(()), |lost| Err(Error::Peer(lost))))
    }

    /// Gives up on `peer`, for a cause that only the layer above can see.
    pub fn expel(&mut self, peer: PeerId, cause: Cause) {
        if let Some(channel) = self.peers.channel(peer) {
            self.core.end(channel, cause);
        }
    }

    /// The first failure of a peer that still concerns the program.
    pub fn first_failure(&self) -> Option<Error> {
        (self.core.failures.first()).map(|(_, failure)| Error::Peer(failure.clone()))
    }

    /// How many peers have left in good order.
    pub fn closed_peers(&self) -> usize {
        self.core.closed_peers
    }
}

impl<D: Datatype> Core<D> {
    pub(super) fn on_gone(&mut self, channel: &mut Channel) {
        if channel.ended.is_some() {
            return;
        }
        // Someone has to send the last acknowledgement, and cannot wait to hear that it arrived.
        if channel.close_sent {
            self.counters.mark(Recovery::LastAckLost);
            self.end(channel, Cause::Closed);
        } else {
            self.counters.mark(Recovery::PeerGone);
            self.end(channel, Cause::Gone);
        }
    }

    /// Ends the channel, and with it every operation that depends on it. Eager messages that have
    /// arrived can still be received.
    #[cold]
    pub(super) fn end(&mut self, channel: &mut Channel, cause: Cause) {
        if channel.ended.is_some() {
            return;
        }
        // The peer gets a FAIL, or the acknowledgement of its CLOSE.
        if !matches!(cause, Cause::Gone | Cause::GaveUp(_)) {
            self.schedule_status(channel);
        }
        (self.journal).on_end(channel.peer, channel.endpoint.quickest(), &cause);
        let failure = channel.blame(&self.card.identity, cause);
        channel.ended = Some(failure.clone());
        let error = Error::Peer(failure.clone());
        self.abandon_requests(channel, &error);

        let mut unacknowledged_messages = false;
        while let Some(frame) = channel.messages_out.pop() {
            unacknowledged_messages |= frame.body.is_match();
            self.release_content(channel, frame.content);
        }
        for held in channel.messages_in.drain().collect::<Vec<_>>() {
            self.release_held(channel, held);
        }
        channel.messages_out.shrink();
        channel.bulk_out.shrink();
        channel.grant.revoke(&mut self.budget);

        if !channel.has_failed() {
            self.closed_peers += 1;
            return;
        }
        if unacknowledged_messages {
            self.undelivered.get_or_insert(failure.clone());
        }
        if !channel.released {
            self.failures.push((channel.peer, failure));
            let wildcards = self.receives.select(
                |receive| matches!(receive.stage, ReceiveStage::Posted(from) if from.peer.is_none()),
            );
            for receive in wildcards {
                self.abort_receive(receive, error.clone());
            }
        }
    }

    /// Ends the sends to the peer and the receives from it, and drops all that points into their
    /// buffers.
    fn abandon_requests(&mut self, channel: &mut Channel, error: &Error) {
        let peer = channel.peer;
        let completed_before = self.completions.len();
        channel.eager_below = 0;
        channel.waiting.clear();
        channel.streaming.clear();
        while let Some(frame) = channel.bulk_out.pop() {
            self.release_fragment(channel, frame);
        }
        for handle in self.sends.select(|send| send.envelope.peer == peer) {
            if let Some(send) = self.sends.remove(handle) {
                self.complete(Completion::bare(send.cookie, Err(error.clone())));
            }
        }

        channel.bound = None;
        self.transfers.retain(|&(sender, _), _| sender != peer);
        for parked in channel.bulk_in.drain().collect::<Vec<_>>() {
            if let Parked::Held(held) = parked {
                self.release_held(channel, held);
            }
        }
        let receives = self.receives.select(|receive| match receive.stage {
            ReceiveStage::Posted(from) => from.peer == Some(peer),
            ReceiveStage::Matched(sender) => sender == peer,
            ReceiveStage::Deferred => false,
        });
        for receive in receives {
            self.abort_receive(receive, error.clone());
        }
        if channel.rdma.exposed > 0 {
            self.counters.mark(Recovery::RdmaWithheld);
            channel
                .rdma
                .withheld
                .extend(self.completions.drain(completed_before..));
        }
        self.schedule_flush(channel);
    }
}
