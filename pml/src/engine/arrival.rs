//! A frame arrives: its header is verified, and the message lane takes its frames in order.

use intact_bml::{Arrival, Rails, is_after};
use intact_btl::{Flow, Frame, HEADER_BYTES, MAX_RAILS, Payload};
use intact_mem::{Handle, Source};
use zerocopy::IntoBytes;

use super::Core;
use super::receive::{Landing, land};
use crate::channel::{Bound, Channel, Held, Place};
use crate::credit::cost;
use crate::request::{Early, Fault, Receive, ReceiveStage, Unexpected};
use crate::wire::{Announcement, Body, Header, PackedBody, Target};
use crate::{Cause, Completion, Datatype, Envelope, Limit, Recovery, Violation};

/// Damaged frames in a row that each draw a probe. Beyond that the timer sets the pace, or two
/// ends of a hopeless link would answer each other's garbage at full speed.
const PROMPT_PROBES: u32 = 4;

/// What became of a sequenced frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Verdict {
    Taken,
    Damaged,
    Duplicate,
    Refused,
}

impl From<Violation> for Cause {
    #[cold]
    fn from(violation: Violation) -> Self {
        Self::Protocol(violation)
    }
}

impl<D: Datatype> Core<D> {
    #[inline(always)]
    pub(super) fn on_frame(&mut self, channel: &mut Channel, frame: Frame<'_>) -> Flow {
        let rail = frame.rail.index;
        (channel.endpoint).on_received(rail, HEADER_BYTES + frame.payload.len());
        let header = (channel.incoming_seal).open(frame.header, frame.payload.len());
        self.flow = Flow::Continue;
        match header {
            None => self.on_unreadable(channel, rail),
            Some(header) if channel.ended.is_some() => self.on_late_frame(channel, rail, header),
            Some(header) => {
                if let Err(cause) = self.on_verified(channel, rail, header, frame.payload) {
                    self.end(channel, cause);
                }
            }
        }
        self.flow
    }

    /// Nothing says what the frame was. The answer to a probe shows the gap that it left.
    #[cold]
    pub(super) fn on_unreadable(&mut self, channel: &mut Channel, rail: u8) {
        self.counters.mark(Recovery::DamagedHeader);
        self.journal.on_damaged_header(channel.peer, rail);
        channel.timer.damage_run = channel.timer.damage_run.saturating_add(1);
        if channel.timer.damage_run <= PROMPT_PROBES && channel.ended.is_none() {
            self.schedule_probes(channel, Rails::only(rail));
        }
    }

    /// A STATUS is not resent, and its loss counts against no rail. So it is asked for again, and
    /// if that fails too by another rail, or one that damages every payload would hide all losses
    /// until the timer. Waking a rail that stands by for less would slow the one that works.
    #[cold]
    fn on_damaged_status(&mut self, channel: &mut Channel, rail: u8, probe: bool) {
        self.counters.mark(Recovery::DamagedStatus);
        self.journal.on_damaged_payload(channel.peer, rail, false);
        channel.timer.damage_run = channel.timer.damage_run.saturating_add(1);
        let prompt = channel.timer.damage_run < PROMPT_PROBES + MAX_RAILS as u32;
        let again = std::mem::replace(&mut channel.timer.gaps_were_damaged, true);
        // A probe draws its answer and no more, so that damage never multiplies frames.
        if prompt && !probe && channel.has_unacknowledged() {
            let rail = if again {
                channel.endpoint.next_in_turn(rail)
            } else {
                rail
            };
            self.schedule_probes(channel, Rails::only(rail));
        }
    }

    /// The peer may have missed our last acknowledgement, or our FAIL.
    #[cold]
    fn on_late_frame(&mut self, channel: &mut Channel, rail: u8, header: Header) {
        channel.endpoint.on_arrival(header.stamp);
        let needs_no_answer = matches!(
            header.body.unpack(),
            Some(Body::Fail { .. } | Body::Status { probe: false, .. })
        );
        if !needs_no_answer {
            channel.replies.answer_on |= Rails::only(rail);
            self.schedule_flush(channel);
        }
    }

    /// Takes what every verified header says: its place on its rail, credit and an acknowledgement.
    #[inline(always)]
    pub(super) fn on_header(
        &mut self,
        channel: &mut Channel,
        rail: u8,
        header: &Header,
    ) -> Result<(), Cause> {
        channel.replies.last_heard_on = rail;
        if channel.endpoint.on_arrival(header.stamp) == Arrival::AfterGap {
            self.counters.mark(Recovery::Gap);
            self.journal.on_gap(channel.peer, rail);
            self.schedule_status(channel);
        }
        // Credit wraps within seconds, so that of a header which was long on its way is nonsense.
        if !is_after(channel.messages_out.first(), header.ack) {
            channel.allowance.on_grant(header.credit)?;
            self.on_message_ack(channel, header.ack)?;
        }
        Ok(())
    }

    #[inline(always)]
    fn on_verified(
        &mut self,
        channel: &mut Channel,
        rail: u8,
        header: Header,
        payload: Payload<'_>,
    ) -> Result<(), Cause> {
        self.on_header(channel, rail, &header)?;
        if !header.body.is_match() || channel.messages_in.place(header.sequence) != Place::Next {
            return if header.body.is_plain_data() {
                self.on_streamed(channel, rail, header, payload)
            } else {
                self.on_other(channel, rail, header, payload)
            };
        }
        let verdict = self.on_match(channel, header.body, header.payload_crc, payload)?;
        self.after_message(channel, verdict)?;
        self.on_verdict(channel, header.body, verdict);
        Ok(())
    }

    /// All but an eager message in its turn.
    #[inline(never)]
    pub(super) fn on_other(
        &mut self,
        channel: &mut Channel,
        rail: u8,
        header: Header,
        payload: Payload<'_>,
    ) -> Result<(), Cause> {
        if header.body.is_resent() {
            self.journal.on_resend_seen(channel.peer, &header);
        }
        let verdict = match header.body.unpack().ok_or(Violation::Malformed)? {
            Body::Status { probe, .. } => {
                if self.on_status(channel, &header, payload)? {
                    channel.timer.on_heard();
                } else {
                    self.on_damaged_status(channel, rail, probe);
                }
                if probe {
                    self.doubted |= !channel.endpoint.preferred().contains(rail);
                    channel.replies.answer_on |= Rails::only(rail);
                    self.schedule_flush(channel);
                }
                return Ok(());
            }
            Body::Fail { code } => {
                self.counters.mark(Recovery::PeerGaveUp);
                return Err(Cause::GaveUp(code));
            }
            Body::Offer { .. } => self.on_offer(channel, rail, &header, payload)?,
            Body::Data { .. } => self.on_data(channel, &header, payload)?,
            _ => match channel.messages_in.place(header.sequence) {
                Place::Next => {
                    let verdict =
                        self.on_next(channel, header.body, header.payload_crc, payload)?;
                    self.after_message(channel, verdict)?;
                    verdict
                }
                Place::Ahead(distance) => match self.hold(channel, &header, payload, false) {
                    Ok(held) => {
                        channel.messages_in.keep(distance, held);
                        Verdict::Taken
                    }
                    Err(verdict) => verdict,
                },
                Place::Duplicate => Verdict::Duplicate,
                Place::BeyondWindow => return Err(Violation::BeyondWindow.into()),
            },
        };
        self.on_verdict(channel, header.body, verdict);
        Ok(())
    }

    #[inline(always)]
    pub(super) fn on_verdict(&mut self, channel: &mut Channel, body: PackedBody, verdict: Verdict) {
        if verdict != Verdict::Taken {
            return self.on_not_taken(channel, verdict, body.is_resent());
        }
        channel.timer.on_heard();
        channel.replies.message_owed = true;
        self.schedule_ticks(channel);
        // An offer is a repair only once its bytes verify.
        if body.is_resent() && !body.is_offer() {
            self.counters.mark(Recovery::Repaired);
        }
        if body.wants_ack() || channel.grant.is_news() {
            self.schedule_status(channel);
        }
    }

    /// The STATUS that this sends is a NACK: it shows the frame as seen on its rail, and missing.
    #[cold]
    fn on_not_taken(&mut self, channel: &mut Channel, verdict: Verdict, resent: bool) {
        self.schedule_status(channel);
        if verdict == Verdict::Damaged {
            self.counters.mark(Recovery::DamagedPayload);
            let rail = channel.replies.last_heard_on;
            self.journal.on_damaged_payload(channel.peer, rail, resent);
            return;
        }
        channel.timer.on_heard();
        self.counters.mark(match verdict {
            Verdict::Duplicate => Recovery::Duplicate,
            _ => Recovery::Refused,
        });
    }

    #[inline(always)]
    fn after_message(&mut self, channel: &mut Channel, verdict: Verdict) -> Result<(), Cause> {
        if verdict == Verdict::Taken {
            channel.messages_in.advance();
            if channel.messages_in.has_waiting() {
                return self.drain_messages(channel);
            }
        }
        Ok(())
    }

    /// Takes the held frames whose turn has come.
    #[cold]
    fn drain_messages(&mut self, channel: &mut Channel) -> Result<(), Cause> {
        while let Some(held) = channel.messages_in.take_next() {
            let payload = Source::from(&held.bytes[..]).into();
            let verdict = self.on_next(channel, held.body, held.crc, payload);
            self.release_held(channel, held);
            if verdict? != Verdict::Taken {
                return Err(Cause::LocalMemory);
            }
            channel.messages_in.advance();
            self.schedule_status(channel);
        }
        Ok(())
    }

    /// Copies a frame to private memory, and verifies it there.
    pub(super) fn hold(
        &mut self,
        channel: &mut Channel,
        header: &Header,
        payload: Payload<'_>,
        is_next: bool,
    ) -> Result<Held, Verdict> {
        if !is_next && !self.hold_pool.has_room(channel.held_bytes, payload.len()) {
            match header.body.unpack() {
                Some(Body::Data { .. }) => channel.bulk_in.on_refused(header.sequence),
                _ => channel.messages_in.on_refused(header.sequence),
            }
            return Err(Verdict::Refused);
        }
        let mut held = Held {
            body: header.body,
            crc: header.payload_crc,
            bytes: self.hold_pool.take(payload.len()),
        };
        channel.held_bytes += held.bytes.footprint();
        let checksum = self.checksum_for(held.body);
        if payload.land(checksum, (&mut held.bytes[..]).into()) != held.crc {
            self.release_held(channel, held);
            return Err(Verdict::Damaged);
        }
        self.counters.mark(Recovery::Held);
        Ok(held)
    }

    pub(super) fn release_held(&mut self, channel: &mut Channel, held: Held) {
        channel.held_bytes -= held.bytes.footprint();
        self.hold_pool.give(held.bytes);
    }

    /// Reads a payload that must fill `into`. Returns whether it was whole.
    pub(super) fn read_control(
        &self,
        payload: Payload<'_>,
        crc: u32,
        into: &mut [u8],
    ) -> Result<bool, Violation> {
        if payload.len() != into.len() {
            return Err(Violation::Malformed);
        }
        Ok(payload.land(&self.control_checksum, into.into()) == crc)
    }

    /// Handles the message lane's next frame.
    fn on_next(
        &mut self,
        channel: &mut Channel,
        body: PackedBody,
        crc: u32,
        payload: Payload<'_>,
    ) -> Result<Verdict, Cause> {
        match body.unpack() {
            Some(Body::Match { .. }) => return self.on_match(channel, body, crc, payload),
            // A resend is the frame that it was.
            _ if channel.bound.is_some() => return Err(Violation::Malformed.into()),
            Some(Body::Rndv { .. }) => return self.on_rndv(channel, body, crc, payload),
            Some(Body::Put { sequence, rail }) => {
                let mut target = Target::default();
                if !self.read_control(payload, crc, target.as_mut_bytes())? {
                    return Ok(Verdict::Damaged);
                }
                self.on_put(channel, sequence, rail, target)?;
            }
            _ if !payload.is_empty() => return Err(Violation::Malformed.into()),
            Some(Body::Cts {
                send,
                expected,
                copy_only,
            }) => self.on_cts(channel, send, expected, copy_only)?,
            Some(Body::Fin { sequence, outcome }) => self.on_fin(channel, sequence, outcome)?,
            Some(Body::Demand { credit }) => {
                channel.grant.on_demand(credit, &mut self.budget);
                self.schedule_status(channel);
            }
            Some(Body::Close { bulk_ack }) => {
                self.on_bulk_ack(channel, bulk_ack)?;
                channel.messages_in.advance();
                return Err(Cause::Closed);
            }
            _ => return Err(Violation::Malformed.into()),
        }
        Ok(Verdict::Taken)
    }

    #[inline(always)]
    fn on_match(
        &mut self,
        channel: &mut Channel,
        body: PackedBody,
        crc: u32,
        payload: Payload<'_>,
    ) -> Result<Verdict, Cause> {
        let envelope = body.envelope(channel.peer);
        let len = payload.len();
        if !channel.grant.covers(cost(len)) {
            return Err(Violation::NoCredit.into());
        }
        let matched = match &channel.bound {
            None => self.posted.take(&envelope),
            Some(bound) if (bound.envelope, bound.len) == (envelope, len) => {
                self.unbind(channel, envelope)
            }
            Some(_) => return Err(Violation::Malformed.into()),
        };
        let at_hand = matched.filter(|_| !self.away);
        let Some(mut entry) = at_hand.and_then(|index| self.receives.entry(index)) else {
            let matched = matched.map(|index| self.receives.handle_at(index));
            return self.keep_eager(channel, envelope, matched, crc, payload);
        };
        let buffer = &mut entry.get_mut().buffer;
        let landing = land(buffer, 0, payload, crc, &self.checksum, &mut self.scratch);
        if landing == Landing::Damaged {
            let handle = entry.handle();
            return Ok(self.bind(channel, handle, envelope, len));
        }
        let Receive { cookie, buffer, .. } = entry.remove();
        let mut completion = Completion::received(cookie, envelope, len as u64, buffer.capacity());
        if landing == Landing::Unpackable {
            completion.result = Err(self.blame(channel, Fault::Datatype));
        }
        self.complete(completion);
        self.counters.verified_bytes += len as u64;
        channel.grant.on_delivered(cost(len), &mut self.budget);
        Ok(Verdict::Taken)
    }

    /// The index of the receive that takes a resent message.
    #[cold]
    fn unbind(&mut self, channel: &mut Channel, resent: Envelope) -> Option<u32> {
        let bound = channel.bound.take()?.receive;
        (bound.map(Handle::index)).or_else(|| self.posted.take(&resent))
    }

    /// The receive's buffer may hold the damaged bytes, so only the resend can end it.
    #[cold]
    fn bind(
        &mut self,
        channel: &mut Channel,
        receive: Handle,
        envelope: Envelope,
        len: usize,
    ) -> Verdict {
        self.counters.mark(Recovery::Bound);
        self.receives[receive].stage = ReceiveStage::Matched(channel.peer);
        channel.bound = Some(Bound {
            receive: Some(receive),
            envelope,
            len,
        });
        Verdict::Damaged
    }

    /// Keeps an eager message that has no receive, or whose receive is out of bounds for now.
    #[inline(never)]
    fn keep_eager(
        &mut self,
        channel: &mut Channel,
        envelope: Envelope,
        matched: Option<Handle>,
        crc: u32,
        payload: Payload<'_>,
    ) -> Result<Verdict, Cause> {
        let len = payload.len();
        let mut bytes = self.unexpected_pool.take(len);
        let whole = payload.land(&self.checksum, (&mut bytes[..]).into()) == crc;
        if !whole || self.unexpected.is_full() {
            self.unexpected_pool.give(bytes);
            let verdict = matched.map_or(Verdict::Damaged, |handle| {
                self.bind(channel, handle, envelope, len)
            });
            return if whole {
                Err(Cause::Limit(Limit::Unexpected(self.unexpected.len())))
            } else {
                Ok(verdict)
            };
        }
        channel.grant.on_held(cost(len), &mut self.budget);
        let content = Early::Eager { bytes, crc };
        match (
            self.unexpected.insert(Unexpected { envelope, content }),
            matched,
        ) {
            (Some(message), Some(receive)) => {
                self.counters.mark(Recovery::Deferred);
                self.receives[receive].stage = ReceiveStage::Deferred;
                self.deferred.push_back((receive, message));
            }
            (Some(message), None) => self.unexpected_index.add(message.index(), envelope),
            (None, _) => unreachable!("the list had room"),
        }
        Ok(Verdict::Taken)
    }

    fn on_rndv(
        &mut self,
        channel: &mut Channel,
        body: PackedBody,
        crc: u32,
        payload: Payload<'_>,
    ) -> Result<Verdict, Cause> {
        let mut announcement = Announcement::default();
        if !self.read_control(payload, crc, announcement.as_mut_bytes())? {
            return Ok(Verdict::Damaged);
        }
        let envelope = body.envelope(channel.peer);
        let send = Handle::from_bits(announcement.send.get());
        let length = announcement.length.get();
        // The sender may be announcing for lack of credit that has since come free.
        channel.grant.top_up(&mut self.budget);
        if let Some(index) = self.posted.take(&envelope) {
            let receive = self.receives.handle_at(index);
            self.start_transfer(channel, receive, envelope, send, length, true)?;
            return Ok(Verdict::Taken);
        }
        let limit = self.config.max_announcements;
        // A peer within its share does not pay for the flood of another.
        let share = limit.div_ceil(self.config.job_size.max(2) as usize);
        if self.announcements >= limit && channel.announcements >= share {
            return Err(Cause::Limit(Limit::Announcements(limit)));
        }
        let content = Early::Announced { send, length };
        let full = Cause::Limit(Limit::Unexpected(self.unexpected.len()));
        let message = (self.unexpected.insert(Unexpected { envelope, content })).ok_or(full)?;
        self.announcements += 1;
        channel.announcements += 1;
        self.unexpected_index.add(message.index(), envelope);
        Ok(Verdict::Taken)
    }
}
