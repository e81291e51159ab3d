//! Receives and probes, as the program starts them.

use intact_btl::{Payload, PeerId, Transport};
use intact_crc::Checksum;
use intact_mem::{Handle, Sink, Source};

use super::{Core, Engine};
use crate::channel::Channel;
use crate::credit::cost;
use crate::request::{Early, Fault, Receive, ReceiveStage, Unexpected};
use crate::{Completion, Datatype, Error, Limit, Pattern, ReceiveBuffer, Started, Status};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Landing {
    Verified,
    Damaged,
    Unpackable,
}

/// Copies a payload to its place in a receive buffer and checks it, what does not fit included.
#[inline(always)]
pub(super) fn land<D: Datatype>(
    buffer: &mut ReceiveBuffer<D>,
    offset: u64,
    payload: Payload<'_>,
    crc: u32,
    checksum: &Checksum,
    scratch: &mut Vec<u8>,
) -> Landing {
    match buffer {
        ReceiveBuffer::Contiguous(bytes) => {
            let room = bytes.part(usize::try_from(offset).unwrap_or(usize::MAX), payload.len());
            if payload.land(checksum, room) == crc {
                Landing::Verified
            } else {
                Landing::Damaged
            }
        }
        ReceiveBuffer::Gapped(datatype, capacity) => {
            let fits = capacity.saturating_sub(offset).min(payload.len() as u64) as usize;
            unpack(datatype, offset, fits, payload, crc, checksum, scratch)
        }
    }
}

/// A datatype keeps state, so it sees only verified bytes. Plain blocks have none.
#[inline(never)]
fn unpack(
    datatype: &mut impl Datatype,
    offset: u64,
    fits: usize,
    payload: Payload<'_>,
    crc: u32,
    checksum: &Checksum,
    scratch: &mut Vec<u8>,
) -> Landing {
    let payload = match datatype.blocks().filter(|blocks| blocks.suit(checksum)) {
        Some(blocks) => match payload.scatter(checksum, blocks.part(offset as usize, fits)) {
            Ok(landed) if landed == crc => return Landing::Verified,
            Ok(_) => return Landing::Damaged,
            Err(payload) => payload,
        },
        None => payload,
    };
    if scratch.len() < fits {
        scratch.resize(fits, 0);
    }
    let bytes = &mut scratch[..fits];
    if payload.land(checksum, (&mut *bytes).into()) != crc {
        Landing::Damaged
    } else if fits == 0 || datatype.unpack(offset, bytes) {
        Landing::Verified
    } else {
        Landing::Unpackable
    }
}

impl<T: Transport, D: Datatype> Engine<T, D> {
    /// Starts a receive. `cookie` comes back in its completion.
    pub fn receive(&mut self, from: &Pattern, buffer: ReceiveBuffer<D>, cookie: u64) -> Started {
        if self.core.receives.is_full() || self.core.closing {
            return Started::failed(cookie, self.core.refusal());
        }
        if let Some(index) = self.core.unexpected_index.find(from) {
            self.core.unexpected_index.remove(index);
            return self.receive_matched(self.core.unexpected.handle_at(index), buffer, cookie);
        }
        if let Err(error) = self.could_still_come(from) {
            return Started::failed(cookie, error);
        }
        match self.core.post(from, buffer, cookie) {
            Some(handle) => Started::Pending(handle),
            None => Started::failed(cookie, self.core.refusal()),
        }
    }

    /// [`Engine::receive`] for the usual case: no wildcard, no gaps and no message waiting. `None`
    /// means that nothing was done.
    #[inline(always)]
    pub fn post_now(&mut self, from: &Pattern, room: Sink<'static>, cookie: u64) -> Option<Handle> {
        let channel = self.peers.channel(from.peer?)?;
        let core = &mut self.core;
        let can_wait = channel.ended.is_none() && !core.closing && core.unexpected.is_empty();
        if !can_wait || from.tag.is_none() {
            return None;
        }
        core.post(from, ReceiveBuffer::Contiguous(room), cookie)
    }

    /// A wildcard cannot tell whom it waits for, so any peer's failure ends it.
    #[inline(always)]
    fn could_still_come(&mut self, from: &Pattern) -> Result<(), Error> {
        match (from.peer, self.core.failures.first()) {
            (Some(peer), _) => self.connect(peer),
            (None, Some((_, failure))) => Err(Error::Peer(failure.clone())),
            (None, None) => Ok(()),
        }
    }

    /// Looks for a message that a receive would take now. It makes no progress.
    pub fn probe(&mut self, from: &Pattern) -> Result<Option<Status>, Error> {
        Ok(self.find(from)?.map(|(_, status)| status))
    }

    /// Like [`Engine::probe`], and takes the message out of matching for
    /// [`Engine::receive_matched`].
    pub fn probe_matched(&mut self, from: &Pattern) -> Result<Option<(Handle, Status)>, Error> {
        let found = self.find(from)?;
        if let Some((message, _)) = found {
            self.core.unexpected_index.remove(message.index());
        }
        Ok(found)
    }

    /// Like [`Engine::probe_matched`] for any message in `context`, whatever has become of other
    /// peers. Returns its sender too.
    #[inline]
    pub fn take_unexpected(&mut self, context: u32) -> Option<(Handle, PeerId)> {
        let core = &mut self.core;
        if core.unexpected.is_empty() {
            return None;
        }
        let (peer, tag) = (None, None);
        let index = core
            .unexpected_index
            .find(&Pattern { context, peer, tag })?;
        core.unexpected_index.remove(index);
        let message = core.unexpected.handle_at(index);
        Some((message, core.unexpected[message].envelope.peer))
    }

    fn find(&mut self, from: &Pattern) -> Result<Option<(Handle, Status)>, Error> {
        let Some(index) = self.core.unexpected_index.find(from) else {
            return self.could_still_come(from).map(|()| None);
        };
        let message = self.core.unexpected.handle_at(index);
        Ok(Some((message, self.core.unexpected[message].status())))
    }

    /// Receives a message from [`Engine::probe_matched`].
    #[inline(never)]
    pub fn receive_matched(
        &mut self,
        message: Handle,
        mut buffer: ReceiveBuffer<D>,
        cookie: u64,
    ) -> Started {
        let Self { bml, peers, core } = self;
        if core.receives.is_full() || core.closing {
            return Started::failed(cookie, core.refusal());
        }
        let Some((channel, message)) = (core.unexpected.remove(message))
            .and_then(|message| Some((peers.channel(message.envelope.peer)?, message)))
        else {
            return Started::failed(cookie, Error::Unknown);
        };
        let Early::Announced { send, length } = message.content else {
            return Started::Done(core.copy_out(channel, message, &mut buffer, cookie));
        };
        core.release_early(channel, message.content);
        if let Some(error) = channel.end_error() {
            return Started::failed(cookie, error);
        }
        let stage = ReceiveStage::Matched(channel.peer);
        let Some(receive) = core.receives.insert(Receive {
            cookie,
            buffer,
            stage,
        }) else {
            return Started::failed(cookie, core.refusal());
        };
        match core.start_transfer(channel, receive, message.envelope, send, length, false) {
            Ok(()) => _ = core.flush(bml, channel),
            Err(cause) => core.end(channel, cause),
        }
        Started::Pending(receive)
    }

    /// Drops the unreceived messages of a context, so that its next user does not get them. No
    /// message from [`Engine::probe_matched`] may be left in it.
    pub fn forget_context(&mut self, context: u32) {
        let Self { peers, core, .. } = self;
        if core.unexpected.is_empty() {
            return;
        }
        for handle in core
            .unexpected
            .select(|message| message.envelope.context == context)
        {
            let is_matched = core.deferred.iter().any(|&(_, message)| message == handle);
            if !is_matched
                && let Some(message) = core.unexpected.remove(handle)
                && let Some(channel) = peers.channel(message.envelope.peer)
            {
                core.unexpected_index.remove(handle.index());
                core.release_early(channel, message.content);
            }
        }
    }

    /// Ends a receive that has not matched with [`Error::Cancelled`]. Returns whether it did.
    pub fn cancel_receive(&mut self, receive: Handle) -> bool {
        let posted = (self.core.receives.get(receive))
            .is_some_and(|receive| matches!(receive.stage, ReceiveStage::Posted(_)));
        if posted {
            self.core.abort_receive(receive, Error::Cancelled);
        }
        posted
    }

    #[cold]
    pub(super) fn deliver_deferred(&mut self) {
        let Self { peers, core, .. } = self;
        while let Some((receive, message)) = core.deferred.pop_front() {
            if let Some(mut receive) = core.receives.remove(receive)
                && let Some(message) = core.unexpected.remove(message)
                && let Some(channel) = peers.channel(message.envelope.peer)
            {
                let done = core.copy_out(channel, message, &mut receive.buffer, receive.cookie);
                core.complete(done);
            }
        }
    }
}

impl<D: Datatype> Core<D> {
    #[inline(always)]
    fn post(&mut self, from: &Pattern, buffer: ReceiveBuffer<D>, cookie: u64) -> Option<Handle> {
        let handle = self.receives.insert(Receive {
            cookie,
            buffer,
            stage: ReceiveStage::Posted(*from),
        })?;
        self.posted.post(handle.index(), from);
        Some(handle)
    }

    #[cold]
    fn refusal(&self) -> Error {
        if self.closing {
            Error::Cancelled
        } else {
            Error::Limit(Limit::Requests(self.config.max_requests))
        }
    }

    /// Delivers an eager message that was held. It was verified and acknowledged when it came, so
    /// a wrong CRC now is the fault of this host's memory.
    fn copy_out(
        &mut self,
        channel: &mut Channel,
        message: Unexpected,
        buffer: &mut ReceiveBuffer<D>,
        cookie: u64,
    ) -> Completion {
        let Early::Eager { ref bytes, crc } = message.content else {
            return Completion::bare(cookie, Err(Error::Unknown));
        };
        let len = bytes.len();
        let payload = Source::from(&bytes[..]).into();
        let landing = land(buffer, 0, payload, crc, &self.checksum, &mut self.scratch);
        self.release_early(channel, message.content);
        let fault = match landing {
            Landing::Verified => {
                self.counters.verified_bytes += len as u64;
                return Completion::received(
                    cookie,
                    message.envelope,
                    len as u64,
                    buffer.capacity(),
                );
            }
            Landing::Damaged => {
                (self.journal).on_damaged_memory(channel.peer, channel.endpoint.quickest());
                Fault::LocalMemory
            }
            Landing::Unpackable => Fault::Datatype,
        };
        Completion::bare(cookie, Err(self.blame(channel, fault)))
    }

    /// Gives back what an unexpected message took.
    fn release_early(&mut self, channel: &mut Channel, content: Early) {
        let Early::Eager { bytes, .. } = content else {
            self.announcements -= 1;
            channel.announcements -= 1;
            return;
        };
        channel
            .grant
            .on_released(cost(bytes.len()), &mut self.budget);
        self.unexpected_pool.give(bytes);
        if channel.grant.is_news() && channel.ended.is_none() {
            self.schedule_status(channel);
        }
    }

    /// Ends a receive with `error`. Whatever else refers to it is for the caller to clear.
    pub(super) fn abort_receive(&mut self, handle: Handle, error: Error) {
        if let Some(receive) = self.receives.remove(handle) {
            if let ReceiveStage::Posted(pattern) = receive.stage {
                self.posted.withdraw(handle.index(), &pattern);
            }
            self.complete(Completion::bare(receive.cookie, Err(error)));
        }
    }
}
