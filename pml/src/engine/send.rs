//! Sends that need a request: they wait their turn, then go eagerly or are announced and cut up.

use intact_bml::{Bml, is_after};
use intact_btl::Transport;
use intact_mem::{Fragment, Handle};
use zerocopy::IntoBytes;

use super::{Core, Direction, Engine};
use crate::channel::{Channel, Content, INLINE, Outgoing};
use crate::credit::{Demand, cost};
use crate::request::{Fault, Send, SendStage};
use crate::wire::{Announcement, Body, PackedBody};
use crate::{
    Completion, Datatype, Envelope, Error, Limit, Mode, Recovery, Rendezvous, SendBuffer, Started,
    Violation,
};

/// Eager messages queued for one peer, however much credit it grants.
pub(super) const MAX_BACKLOG: usize = 1 << 14;

#[inline(always)]
pub(super) fn eager_body(to: &Envelope) -> PackedBody {
    Body::Match {
        context: to.context,
        source: to.source,
        tag: to.tag,
    }
    .pack()
}

impl<T: Transport, D: Datatype> Engine<T, D> {
    /// Starts a send. `cookie` comes back in its completion.
    pub fn send(
        &mut self,
        to: &Envelope,
        buffer: SendBuffer<D>,
        mode: Mode,
        cookie: u64,
    ) -> Started {
        if let (Mode::Standard, SendBuffer::Contiguous(bytes)) = (mode, &buffer)
            && self.send_now(to, *bytes)
        {
            return Started::Done(Completion::bare(cookie, Ok(())));
        }
        let Self { bml, peers, core } = self;
        let channel = match peers.open(to.peer, bml, core) {
            Ok(channel) => channel,
            Err(error) => return Started::failed(cookie, error),
        };
        if let Some(error) = (channel.end_error()).or(core.closing.then_some(Error::Cancelled)) {
            return Started::failed(cookie, error);
        }
        let cold = match &buffer {
            SendBuffer::Contiguous(bytes) => core.last_sent.is_cold(*bytes),
            SendBuffer::Gapped(..) => false,
        };
        let Some(handle) = core.sends.insert(Send {
            cookie,
            envelope: *to,
            buffer,
            mode,
            stage: SendStage::Waiting,
            next: 0,
            unacknowledged: 0,
            rdma: None,
            streaming: false,
            cold,
            fault: None,
        }) else {
            let limit = Limit::Requests(core.config.max_requests);
            return Started::failed(cookie, Error::Limit(limit));
        };
        channel.waiting.push_back(handle);
        core.schedule_flush(channel);
        core.flush(bml, channel);
        Started::Pending(handle)
    }
}

#[inline(always)]
pub(super) fn room_of(content: &mut Content) -> &mut [u8] {
    match content {
        Content::Inline(words, len) => &mut words.as_mut_bytes()[..usize::from(*len).min(INLINE)],
        Content::Kept(fragment) => fragment,
        Content::User(_) | Content::UserBlocks(_) => &mut [],
    }
}

impl<D: Datatype> Core<D> {
    #[inline(always)]
    pub(super) fn has_room_for_eager(&self, channel: &Channel, len: usize) -> bool {
        channel.messages_out.len() < MAX_BACKLOG
            && (len <= INLINE || self.has_room_for_copy(channel, len))
    }

    /// A channel with no copy out may always take one, so stopped peers cannot starve the others.
    #[inline]
    fn has_room_for_copy(&self, channel: &Channel, len: usize) -> bool {
        channel.copied_bytes == 0 || self.copy_pool.has_room(channel.copied_bytes, len)
    }

    /// Room for a private copy of `len` bytes.
    #[inline(always)]
    pub(super) fn content_for(&mut self, channel: &mut Channel, len: usize) -> Content {
        if len <= INLINE {
            return Content::Inline([0; 2], len as u8);
        }
        Content::Kept(self.take_copy(channel, len))
    }

    #[inline(always)]
    pub(super) fn take_copy(&mut self, channel: &mut Channel, len: usize) -> Fragment {
        let fragment = self.copy_pool.take(len);
        channel.copied_bytes += fragment.footprint();
        fragment
    }

    #[inline(always)]
    pub(super) fn release_content(&mut self, channel: &mut Channel, content: Content) {
        if let Content::Kept(fragment) = content {
            channel.copied_bytes -= fragment.footprint();
            self.copy_pool.give(fragment);
        }
    }

    /// A sender that may soon have to wait, for the window or the pool, asks at once.
    #[inline(always)]
    pub(super) fn wants_ack(&self, frames_before: usize, copy: Option<&Fragment>) -> bool {
        frames_before & self.ack_mask == self.ack_mask
            || copy.is_some_and(|copy| !self.copy_pool.has_room(0, copy.len()))
    }

    pub(super) fn queue_eager(
        &mut self,
        channel: &mut Channel,
        to: &Envelope,
        content: Content,
        crc: u32,
    ) {
        let len = content.len();
        channel.allowance.spend(cost(len));
        self.counters.sent_bytes += len as u64;
        self.queue(channel, Outgoing::new(eager_body(to), content, Some(crc)));
    }

    /// Queues a frame with no payload on the message lane.
    pub(super) fn queue_control(&mut self, channel: &mut Channel, body: Body) -> u32 {
        self.queue(channel, Outgoing::new(body.pack(), Content::EMPTY, None))
    }

    pub(super) fn queue(&mut self, channel: &mut Channel, frame: Outgoing) -> u32 {
        self.schedule_flush(channel);
        self.schedule_ticks(channel);
        channel.messages_out.push(frame)
    }

    /// Gives waiting sends their places on the message lane, strictly in order.
    pub(super) fn start_waiting<T: Transport>(&mut self, bml: &Bml<T>, channel: &mut Channel) {
        while let Some(&handle) = channel.waiting.front() {
            let send = &self.sends[handle];
            let len = send.buffer.len();
            if send.mode == Mode::Synchronous || len >= channel.eager_below as u64 {
                self.announce(bml, channel, handle);
            } else if channel.allowance.covers(cost(len as usize)) {
                if !self.has_room_for_eager(channel, len as usize) {
                    return self.counters.mark(Recovery::CopyPoolFull);
                }
                self.start_eager(channel, handle);
            } else if self.is_credit_refused(channel, cost(len as usize)) {
                self.counters.mark(Recovery::CreditRefused);
                self.announce(bml, channel, handle);
            } else {
                return;
            }
            channel.waiting.pop_front();
        }
    }

    /// Asks for credit before giving up on it, since programs lean on eager buffering.
    fn is_credit_refused(&mut self, channel: &mut Channel, credit: u32) -> bool {
        channel.allowance.demand = match channel.allowance.demand {
            Demand::None => {
                self.counters.mark(Recovery::CreditDemanded);
                Demand::Asked(self.queue_control(channel, Body::Demand { credit }))
            }
            Demand::Asked(sequence) if is_after(channel.messages_out.first(), sequence) => {
                Demand::Refused
            }
            unchanged => unchanged,
        };
        channel.allowance.demand == Demand::Refused
    }

    fn start_eager(&mut self, channel: &mut Channel, handle: Handle) {
        let mut content = self.content_for(channel, self.sends[handle].buffer.len() as usize);
        let send = &mut self.sends[handle];
        let room = room_of(&mut content);
        let crc = match &mut send.buffer {
            SendBuffer::Contiguous(bytes) => Some(bytes.copy_in(&self.checksum, room.into())),
            SendBuffer::Gapped(datatype, _) => {
                pack_all(datatype, room).then(|| self.checksum.update(0, room))
            }
        };
        let to = send.envelope;
        match crc {
            Some(crc) => self.queue_eager(channel, &to, content, crc),
            None => {
                send.fault = Some(Fault::Datatype);
                self.release_content(channel, content);
            }
        }
        self.finish_send(channel, handle);
    }

    fn announce<T: Transport>(&mut self, bml: &Bml<T>, channel: &mut Channel, handle: Handle) {
        let send = &self.sends[handle];
        let announcement = Announcement {
            length: send.buffer.len().into(),
            send: handle.to_bits().into(),
        };
        let body = Body::Rndv {
            context: send.envelope.context,
            source: send.envelope.source,
            tag: send.envelope.tag,
        };
        let content = Content::inline(announcement.as_bytes().into());
        let sequence = self.queue(channel, Outgoing::new(body.pack(), content, None));
        // A head start is wasted on a peer that posts its receives late.
        let tuning = channel.endpoint.tuning(channel.endpoint.quickest());
        let rdma = self.rdma_direction(bml, channel, &self.sends[handle].buffer);
        self.sends[handle].rdma = rdma;
        let wanted =
            channel.expects_us && rdma.is_none() && channel.head_starts < tuning.window as u64;
        let head_start = self.sends[handle]
            .buffer
            .len()
            .min(tuning.head_start as u64)
            * u64::from(wanted);
        channel.head_starts += head_start;
        self.sends[handle].stage = SendStage::Announced {
            sequence,
            head_start,
        };
        self.start_streaming(channel, handle);
    }

    fn rdma_direction<T: Transport>(
        &self,
        bml: &Bml<T>,
        channel: &Channel,
        buffer: &SendBuffer<D>,
    ) -> Option<Direction> {
        let rail = channel.endpoint.quickest();
        let tuning = channel.endpoint.rdma_tuning(rail)?;
        let SendBuffer::Contiguous(bytes) = buffer else {
            return None;
        };
        match self.config.rendezvous {
            _ if channel.is_copying() || bytes.len() < channel.eager_below => None,
            Rendezvous::Auto => {
                let pays =
                    bytes.len() >= tuning.from || bml.is_shared(&channel.endpoint, rail, *bytes);
                pays.then_some(Direction::Get)
            }
            Rendezvous::Copy => None,
            Rendezvous::Put => Some(Direction::Put),
            Rendezvous::Get => Some(Direction::Get),
        }
    }

    fn start_streaming(&mut self, channel: &mut Channel, handle: Handle) {
        let send = &mut self.sends[handle];
        if send.has_bytes_to_send() && !send.streaming {
            send.streaming = true;
            channel.streaming.push_back(handle);
            self.schedule_flush(channel);
        }
    }

    pub(super) fn on_cts(
        &mut self,
        channel: &mut Channel,
        handle: Handle,
        expected: bool,
        copy_only: bool,
    ) -> Result<(), Violation> {
        let send = self.sends.get_mut(handle).filter(|send| {
            send.envelope.peer == channel.peer && matches!(send.stage, SendStage::Announced { .. })
        });
        let Some(send) = send else {
            // Closing abandoned the send.
            return self.closing.then_some(()).ok_or(Violation::BadHandle);
        };
        if let SendStage::Announced { head_start, .. } = send.stage {
            channel.head_starts -= head_start;
        }
        send.stage = SendStage::Cleared;
        send.rdma = send.rdma.filter(|_| !copy_only);
        if !expected {
            send.next = 0;
        }
        self.counters.sent_bytes += send.buffer.len();
        channel.expects_us = expected;
        if channel.allowance.demand == Demand::Refused {
            channel.allowance.demand = Demand::None;
        }
        if send.is_delivered() {
            self.finish_send(channel, handle);
        } else {
            self.start_streaming(channel, handle);
        }
        Ok(())
    }

    /// Queues the next fragment of the first streaming send. Returns whether there was one.
    pub(super) fn cut_fragment(&mut self, channel: &mut Channel) -> bool {
        let Some(&handle) = channel.streaming.front() else {
            return false;
        };
        let send = &self.sends[handle];
        let (offset, length) = (send.next, send.buffer.len());
        let len = (channel.fragment_size(send, &self.config) as u64).min(length - offset) as usize;
        let content = match &send.buffer {
            SendBuffer::Contiguous(bytes) => Content::User(bytes.part(offset as usize, len)),
            SendBuffer::Gapped(datatype, _) => match datatype.blocks() {
                Some(blocks) if blocks.suit(&self.checksum) => {
                    Content::UserBlocks(blocks.part(offset as usize, len))
                }
                _ if self.has_room_for_copy(channel, len) => {
                    self.pack_fragment(channel, handle, len)
                }
                _ => {
                    self.counters.mark(Recovery::CopyPoolFull);
                    return false;
                }
            },
        };
        let send = &mut self.sends[handle];
        let (body, len) = (send.next_body(handle), content.len());
        if !send.on_cut(len) {
            channel.streaming.pop_front();
        }
        channel.bulk_bytes += len;
        (channel.bulk_out).push(Outgoing::new(body, content, None));
        self.schedule_ticks(channel);
        true
    }

    fn pack_fragment(&mut self, channel: &mut Channel, handle: Handle, len: usize) -> Content {
        let mut fragment = self.take_copy(channel, len);
        let send = &mut self.sends[handle];
        let packed = match &mut send.buffer {
            SendBuffer::Gapped(datatype, _) if send.fault.is_none() => {
                datatype.pack(send.next, &mut fragment)
            }
            _ => 0,
        };
        if packed == 0 {
            send.fault.get_or_insert(Fault::Datatype);
            fragment.fill(0);
        } else {
            fragment.truncate(packed);
        }
        Content::Kept(fragment)
    }

    pub(super) fn finish_send(&mut self, channel: &Channel, handle: Handle) {
        if let Some(send) = self.sends.remove(handle) {
            let result = send
                .fault
                .map_or(Ok(()), |fault| Err(self.blame(channel, fault)));
            self.complete(Completion::bare(send.cookie, result));
        }
    }

    #[cold]
    pub(super) fn blame(&self, channel: &Channel, fault: Fault) -> Error {
        Error::Peer(channel.blame(&self.card.identity, fault.into()))
    }
}

fn pack_all(datatype: &mut impl Datatype, room: &mut [u8]) -> bool {
    let mut filled = 0;
    while filled < room.len() {
        match datatype.pack(filled as u64, &mut room[filled..]) {
            0 => return false,
            packed => filled += packed,
        }
    }
    true
}
