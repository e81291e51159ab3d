//! Eager sends with no request. One pass fills the transport's buffer and the copy for resends, and
//! folds the CRC. The frame leaves first, and the records are written while it crosses.

use intact_bml::{Bml, Stamp};
use intact_btl::{Full, Transport};
use intact_mem::{Sink, Source};
use zerocopy::IntoBytes;

use super::send::{eager_body, room_of};
use super::{Core, Engine};
use crate::channel::{Channel, Content, INLINE};
use crate::credit::cost;
use crate::wire::PackedBody;
use crate::{Datatype, Envelope, Recovery};

impl<T: Transport, D: Datatype> Engine<T, D> {
    /// Sends `bytes` eagerly, with no request, if that can be done at once. Returns whether it was.
    #[inline(always)]
    pub fn send_now(&mut self, to: &Envelope, bytes: Source<'_>) -> bool {
        if bytes.len() > INLINE {
            return self.send_longer(*to, bytes);
        }
        let Self { bml, peers, core } = self;
        if let Some(channel) = peers.channel(to.peer)
            && core.may_transmit_now(channel, bytes.len())
            && core.transmit_short(bml, channel, to, bytes).is_ok()
        {
            return true;
        }
        self.send_on_any_rail(*to, bytes)
    }

    #[inline(never)]
    fn send_longer(&mut self, to: Envelope, bytes: Source<'_>) -> bool {
        let Self { bml, peers, core } = self;
        if let Some(channel) = peers.channel(to.peer) {
            if bytes.len() >= channel.eager_below {
                return false;
            }
            // The first test lets the compiler drop the short case.
            if bytes.len() > INLINE
                && core.may_transmit_now(channel, bytes.len())
                && core
                    .transmit_eager::<T, true>(bml, channel, &to, bytes)
                    .is_ok()
            {
                return true;
            }
        }
        self.send_on_any_rail(to, bytes)
    }

    #[inline(never)]
    fn send_on_any_rail(&mut self, to: Envelope, bytes: Source<'_>) -> bool {
        let Self { bml, peers, core } = self;
        if let Some(channel) = peers.channel(to.peer)
            && core.try_transmit(bml, channel, &to, bytes)
        {
            return true;
        }
        // A program that only sends must still read its acknowledgements some time.
        self.progress();
        let Self { bml, peers, core } = self;
        let Ok(channel) = peers.open(to.peer, bml, core) else {
            return false;
        };
        if !core.may_send_now(channel, bytes.len()) {
            return false;
        }
        if !core.try_transmit(bml, channel, &to, bytes) {
            core.counters.mark(Recovery::Backlogged);
            let mut content = core.content_for(channel, bytes.len());
            let crc = bytes.copy_in(&core.checksum, room_of(&mut content).into());
            core.queue_eager(channel, &to, content, crc);
        }
        true
    }
}

impl<D: Datatype> Core<D> {
    #[inline(always)]
    fn may_send_now(&self, channel: &Channel, len: usize) -> bool {
        len < channel.eager_below
            && channel.waiting.is_empty()
            && channel.allowance.covers(cost(len))
            && self.has_room_for_eager(channel, len)
    }

    #[inline(always)]
    fn may_transmit_now(&self, channel: &Channel, len: usize) -> bool {
        channel.messages_out.is_clear(self.config.window) && self.may_send_now(channel, len)
    }

    #[inline(never)]
    fn try_transmit<T: Transport>(
        &mut self,
        bml: &mut Bml<T>,
        channel: &mut Channel,
        to: &Envelope,
        bytes: Source<'_>,
    ) -> bool {
        self.may_transmit_now(channel, bytes.len())
            && self
                .transmit_eager::<T, false>(bml, channel, to, bytes)
                .is_ok()
    }

    /// For a message whose copy fits in two registers.
    #[inline(always)]
    fn transmit_short<T: Transport>(
        &mut self,
        bml: &mut Bml<T>,
        channel: &mut Channel,
        to: &Envelope,
        bytes: Source<'_>,
    ) -> Result<(), Full> {
        let (len, words) = (bytes.len(), bytes.to_words().map(u64::to_le));
        let body = eager_body(to).wanting_ack(self.wants_ack(channel.messages_out.len(), None));
        let (sequence, letterhead) = (channel.messages_out.next_sequence(), channel.letterhead());
        let (checksum, mut crc) = (&self.checksum, 0);
        let stamp = bml.send_quickly(
            &mut channel.endpoint,
            len,
            #[inline(always)]
            |room, stamp| {
                // A copy of its own, or the record's would be read back from memory.
                let copy = words;
                crc = Source::from(&copy.as_bytes()[..len]).copy_in(checksum, room);
                letterhead.seal(sequence, body, stamp, crc, len)
            },
        )?;
        self.on_eager_left(
            channel,
            body,
            Content::Inline(words, len as u8),
            len,
            crc,
            stamp,
        );
        Ok(())
    }

    #[inline(always)]
    fn transmit_eager<T: Transport, const QUICKLY: bool>(
        &mut self,
        bml: &mut Bml<T>,
        channel: &mut Channel,
        to: &Envelope,
        bytes: Source<'_>,
    ) -> Result<(), Full> {
        let len = bytes.len();
        let mut content = self.content_for(channel, len);
        let wants_ack = self.wants_ack(channel.messages_out.len(), content.kept());
        let body = eager_body(to).wanting_ack(wants_ack);
        let (sequence, letterhead) = (channel.messages_out.next_sequence(), channel.letterhead());
        let (checksum, mut crc) = (&self.checksum, 0);
        let kept = Sink::from(room_of(&mut content));
        let fill = filling(
            #[inline(always)]
            |room, stamp| {
                crc = bytes.copy_in_twice(checksum, room, kept);
                letterhead.seal(sequence, body, stamp, crc, len)
            },
        );
        let sent = if QUICKLY {
            bml.send_quickly(&mut channel.endpoint, len, fill)
        } else {
            let rail = channel.endpoint.quickest();
            bml.send(&mut channel.endpoint, rail, len, fill)
        };
        match sent {
            Ok(stamp) => self.on_eager_left(channel, body, content, len, crc, stamp),
            Err(Full) => self.release_content(channel, content),
        }
        sent.map(drop)
    }

    #[inline(always)]
    fn on_eager_left(
        &mut self,
        channel: &mut Channel,
        body: PackedBody,
        content: Content,
        len: usize,
        crc: u32,
        stamp: Stamp,
    ) {
        channel
            .messages_out
            .push_in_flight(body, content, crc, stamp);
        channel.on_frame_left();
        channel.allowance.spend(cost(len));
        self.counters.sent_bytes += len as u64;
        self.schedule_ticks(channel);
    }
}

/// Stable Rust takes an attribute on a closure only where that is a whole argument.
#[inline(always)]
fn filling<F: FnOnce(Sink<'_>, Stamp) -> intact_btl::RawHeader>(fill: F) -> F {
    fill
}
