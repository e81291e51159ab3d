//! A blocking receive with no request: a small message goes from its transport to its buffer, and
//! touches no queue on the way.
//!
//! This takes only the plainest case. Any other frame stays where it is for `arrival`, unless it has
//! failed its CRC here: read again it might pass, and the fault would go unreported.

use intact_btl::{Frame, HEADER_BYTES, Transport};
use intact_mem::Sink;

use super::arrival::Verdict;
use super::{Core, Engine};
use crate::channel::{Bound, Channel};
use crate::credit::cost;
use crate::{Datatype, Pattern, Status};

/// What became of the frame that was looked at.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Look {
    Left,
    Damaged,
    Received(Status),
}

impl<T: Transport, D: Datatype> Engine<T, D> {
    /// Receives the next message from one peer if it matches, fits, and is there within `looks`.
    ///
    /// After `None`, `room` may hold a damaged copy of that message. So the caller must post the same
    /// receive before any other, which then takes the message and overwrites those bytes.
    #[inline(always)]
    pub fn receive_now(
        &mut self,
        from: &Pattern,
        mut room: Sink<'_>,
        looks: u32,
    ) -> Option<Status> {
        let Self { bml, peers, core } = self;
        let channel = peers.channel(from.peer?)?;
        let in_step = channel.ended.is_none()
            && channel.bound.is_none()
            && !channel.messages_in.has_waiting();
        if !(in_step && core.is_idle()) {
            return None;
        }
        let mut received = None;
        let taken = bml.peek(
            channel.endpoint.quickest_link()?,
            looks,
            #[inline(always)]
            |frame| {
                let look = core.take_if_plain(channel, from, room.part(0, usize::MAX), frame);
                if let Look::Received(status) = look {
                    received = Some(status);
                }
                look != Look::Left
            },
        );
        if taken && !self.core.to_flush.is_empty() {
            self.flush_all();
        }
        received
    }
}

impl<D: Datatype> Core<D> {
    /// No earlier receive or message can have a prior claim, and nothing needs progress meanwhile.
    #[inline(always)]
    fn is_idle(&self) -> bool {
        self.receives.is_empty()
            && self.unexpected.is_empty()
            && self.sends.is_empty()
            && self.to_flush.is_empty()
            && !self.closing
    }

    #[inline(always)]
    fn take_if_plain(
        &mut self,
        channel: &mut Channel,
        from: &Pattern,
        room: Sink<'_>,
        frame: Frame<'_>,
    ) -> Look {
        let (rail, len) = (frame.rail.index, frame.payload.len());
        let Some(header) = channel.incoming_seal.open(frame.header, len) else {
            channel.endpoint.on_received(rail, HEADER_BYTES + len);
            self.on_unreadable(channel, rail);
            return Look::Damaged;
        };
        let message = header.body.envelope(channel.peer);
        let plain = header.body.is_match()
            && header.sequence == channel.messages_in.next()
            && from.takes_from_peer(&message)
            && len <= room.len()
            && channel.grant.covers(cost(len));
        if !plain {
            return Look::Left;
        }
        channel.endpoint.on_received(rail, HEADER_BYTES + len);
        let (verdict, look) = if frame.payload.land(&self.checksum, room) == header.payload_crc {
            channel.messages_in.advance();
            channel.grant.on_delivered(cost(len), &mut self.budget);
            self.counters.verified_bytes += len as u64;
            let status = Status {
                source: message.source,
                tag: message.tag,
                length: len as u64,
            };
            (Verdict::Taken, Look::Received(status))
        } else {
            channel.bound = Some(Bound {
                receive: None,
                envelope: message,
                len,
            });
            (Verdict::Damaged, Look::Damaged)
        };
        match self.on_header(channel, rail, &header) {
            Ok(()) => self.on_verdict(channel, header.body, verdict),
            Err(cause) => self.end(channel, cause),
        }
        look
    }
}
