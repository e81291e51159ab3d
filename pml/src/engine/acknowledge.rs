//! STATUS frames, both ways: acknowledgements, NACKs and probes.

use intact_bml::{Bml, Endpoint, Rails};
use intact_btl::{Full, MAX_RAILS, Payload, Time, Transport};
use intact_mem::Source;
use zerocopy::IntoBytes;

use super::Core;
use crate::channel::{Channel, Fate, Lane, Outgoing, Parked, Report};
use crate::wire::{Body, Gaps, Header};
use crate::{Cause, Counters, Datatype, Recovery, Violation};

impl<D: Datatype> Core<D> {
    /// Frees the messages that `ack` covers.
    #[inline(always)]
    pub(super) fn on_message_ack(
        &mut self,
        channel: &mut Channel,
        ack: u32,
    ) -> Result<(), Violation> {
        for _ in 0..channel.messages_out.newly_acknowledged(ack)? {
            if let Some(frame) = channel.messages_out.pop() {
                self.release_content(channel, frame.content);
            }
        }
        Ok(())
    }

    /// Frees the fragments that `ack` covers, which are verified and in their receive buffers.
    pub(super) fn on_bulk_ack(&mut self, channel: &mut Channel, ack: u32) -> Result<(), Violation> {
        for _ in 0..channel.bulk_out.newly_acknowledged(ack)? {
            let Some(frame) = channel.bulk_out.pop() else {
                break;
            };
            let (handle, being_put) = (frame.body.send(), frame.being_put);
            self.release_fragment(channel, frame);
            // The send would complete while a device still reads its buffer.
            if being_put {
                return Err(Violation::AckOfUnsent);
            }
            let send = &mut self.sends[handle];
            send.unacknowledged -= 1;
            if send.is_delivered() {
                self.finish_send(channel, handle);
            }
        }
        Ok(())
    }

    pub(super) fn release_fragment(&mut self, channel: &mut Channel, frame: Outgoing) {
        let len = frame.content.len();
        channel.bulk_bytes -= len;
        if frame.fate == Fate::InFlight {
            channel.endpoint.on_landed(frame.stamp.rail, len);
        }
        if let Some(registered) = frame.registration {
            self.to_release.push(registered);
            self.schedule_flush(channel);
        }
        self.release_content(channel, frame.content);
    }

    /// Returns whether the payload was whole. The header's acknowledgement counts either way.
    pub(super) fn on_status(
        &mut self,
        channel: &mut Channel,
        header: &Header,
        payload: Payload<'_>,
    ) -> Result<bool, Cause> {
        self.on_bulk_ack(channel, header.sequence)?;
        let Some(Body::Status {
            seen,
            busy,
            copying,
            ..
        }) = header.body.unpack()
        else {
            return Err(Violation::Malformed.into());
        };
        let mut seen = [seen; MAX_RAILS];
        let mut gaps = None;
        if !payload.is_empty() {
            let gaps = gaps.insert(Gaps::default());
            if !self.read_control(payload, header.payload_crc, gaps.as_mut_bytes())? {
                return Ok(false);
            }
            channel.timer.gaps_were_damaged = false;
            seen = gaps.seen.map(u32::from);
        }
        let seen = &seen[..if gaps.is_some() { MAX_RAILS } else { 1 }];
        let restored = channel.endpoint.on_confirmed(seen, self.now);
        if restored.ok_or(Violation::AckOfUnsent)? {
            self.counters.mark(Recovery::RailRestored);
        }
        channel.peer_is_busy = busy;
        channel.rdma.peer_is_copying = copying;
        let messages = Report {
            ack: header.ack,
            arrived: gaps.as_ref().map(|gaps| &gaps.messages),
            fetching: None,
            seen,
            crowded: header.body.is_crowded(),
        };
        self.find_losses(channel, Lane::Messages, &messages)?;
        let bulk = Report {
            ack: header.sequence,
            arrived: gaps.as_ref().map(|gaps| &gaps.bulk),
            fetching: gaps.as_ref().map(|gaps| &gaps.fetching),
            crowded: messages.crowded,
            seen,
        };
        self.find_losses(channel, Lane::Bulk, &bulk)?;
        Ok(true)
    }

    /// Only a frame that went as its lane's oldest counts a retry: one behind it may have been
    /// turned away for lack of room, and if it keeps failing it becomes the oldest.
    #[inline]
    fn find_losses(
        &mut self,
        channel: &mut Channel,
        lane: Lane,
        report: &Report<'_>,
    ) -> Result<(), Cause> {
        let copying = channel.is_copying();
        let (outbound, turned_away) = match lane {
            Lane::Messages => (&mut channel.messages_out, false),
            Lane::Bulk => (&mut channel.bulk_out, channel.peer_is_busy),
        };
        let endpoint = &mut channel.endpoint;
        let mut most_retries = None;
        outbound.apply(report, |frame| {
            let (rail, len) = (frame.stamp.rail, frame.content.len());
            match (lane, frame.fate) {
                (Lane::Messages, _) => {}
                (Lane::Bulk, Fate::Lost) => endpoint.on_recalled(rail, len),
                (Lane::Bulk, _) => endpoint.on_landed(rail, len),
            }
            if frame.fate == Fate::Lost && !turned_away && !(frame.offered && copying) {
                frame.losses = frame.losses.saturating_add(1);
                frame.awaits_verdict = frame.offered;
                if !frame.offered {
                    let blameless = report.crowded && !frame.went_first;
                    charge(frame, blameless, endpoint, self.now, &mut self.counters);
                }
                most_retries = most_retries.max(Some(frame.retries));
            }
        });
        if outbound.has_work() {
            self.schedule_flush(channel);
        }
        let Some(retries) = most_retries else {
            return Ok(());
        };
        channel.timer.restart();
        self.check_retries(retries)
    }

    /// An offered fragment also fails its CRC if the program changes it meanwhile. So its loss is
    /// held against the link only before its resend, when the buffer can be read again.
    pub(super) fn judge_offer(&mut self, channel: &mut Channel, index: usize) -> Result<(), Cause> {
        let frame = channel.bulk_out.frame(index);
        let unchanged = |frame: &Outgoing| {
            (frame.content.bytes())
                .is_ok_and(|bytes| Some(bytes.checksum(&self.checksum, 0)) == frame.crc)
        };
        if std::mem::take(&mut frame.awaits_verdict) && unchanged(frame) {
            charge(
                frame,
                false,
                &mut channel.endpoint,
                self.now,
                &mut self.counters,
            );
        }
        self.check_retries(frame.retries)
    }

    fn check_retries(&mut self, retries: u32) -> Result<(), Cause> {
        if retries > self.config.max_retries {
            self.counters.mark(Recovery::RetryLimit);
            return Err(Cause::RetryLimit(self.config.max_retries));
        }
        Ok(())
    }

    /// Presumes lost what is in flight on `rail`. It costs no retry: the rail is at fault, and
    /// `peer_timeout` bounds that. Returns whether there was anything.
    pub(super) fn recall(&mut self, channel: &mut Channel, rail: u8) -> bool {
        let mut any = false;
        channel.messages_out.recall(rail, |_| any = true);
        channel.bulk_out.recall(rail, |frame| {
            any = true;
            (channel.endpoint).on_recalled(rail, frame.content.len());
        });
        self.schedule_flush(channel);
        any
    }

    /// Sends the STATUS frames that are due. Returns whether any went.
    pub(super) fn send_replies<T: Transport>(
        &mut self,
        bml: &mut Bml<T>,
        channel: &mut Channel,
    ) -> bool {
        let mut sent = false;
        let probes = std::mem::take(&mut channel.replies.probe_on);
        let mut rails = std::mem::take(&mut channel.replies.answer_on);
        rails |= probes;
        for rail in rails {
            // A probe that finds no room is dropped: the timer makes another.
            match self.send_status(bml, channel, rail, probes.contains(rail)) {
                Ok(()) => sent = true,
                Err(Full) => channel.replies.due |= !probes.contains(rail),
            }
        }
        if channel.replies.due {
            let (heard_on, preferred) =
                (channel.replies.last_heard_on, channel.endpoint.preferred());
            let mut rails = preferred.without(heard_on).into_iter();
            let first = preferred.contains(heard_on).then_some(heard_on);
            sent |= (first.into_iter().chain(&mut rails))
                .any(|rail| self.send_status(bml, channel, rail, false).is_ok());
            // A peer that still wants to hear from an ended channel asks again.
            channel.replies.due &= channel.ended.is_none();
        }
        sent
    }

    fn send_status<T: Transport>(
        &mut self,
        bml: &mut Bml<T>,
        channel: &mut Channel,
        rail: u8,
        probe: bool,
    ) -> Result<(), Full> {
        let seen = channel.endpoint.seen();
        let gaps =
            (seen.len() > 1 || channel.messages_in.has_waiting() || channel.bulk_in.has_waiting())
                .then(|| Gaps {
                    messages: channel.messages_in.bitmap(|_| true),
                    bulk: channel
                        .bulk_in
                        .bitmap(|parked| !matches!(parked, Parked::Fetching(_))),
                    fetching: channel
                        .bulk_in
                        .bitmap(|parked| matches!(parked, Parked::Fetching(_))),
                    seen: channel.endpoint.seen_on_all().map(Into::into),
                });
        let (body, payload) = match &channel.ended {
            Some(error) if channel.has_failed() => {
                let code = error.cause.code();
                (Body::Fail { code }, &[][..])
            }
            _ => {
                // Closing drops the fragments that were held, which is no rail's fault.
                let (seen, busy) = (seen[0], channel.replies.busy || self.closing);
                let payload = gaps.as_ref().map_or(&[][..], IntoBytes::as_bytes);
                let copying = channel.rdma.paused_reviews > 0;
                (
                    Body::Status {
                        seen,
                        probe,
                        busy,
                        copying,
                    },
                    payload,
                )
            }
        };
        let body = body
            .pack()
            .crowded(channel.messages_in.is_crowded() | channel.bulk_in.is_crowded());
        let (letterhead, bulk_ack) = (channel.letterhead(), channel.bulk_in.next());
        bml.send(&mut channel.endpoint, rail, payload.len(), |room, stamp| {
            let crc = Source::from(payload).copy_in(&self.control_checksum, room);
            letterhead.seal(bulk_ack, body, stamp, crc, payload.len())
        })?;
        // A probe or its answer on a rail that is out of use may never arrive, so it pays no debt.
        if !channel.endpoint.preferred().contains(rail) {
            return Ok(());
        }

        channel.replies.bulk_owed = false;
        channel.replies.due = false;
        channel.on_frame_left();
        Ok(())
    }

    /// Asks for a STATUS on each of `rails`.
    pub(super) fn schedule_probes(&mut self, channel: &mut Channel, rails: Rails) {
        if !rails.is_empty() {
            channel.replies.probe_on |= rails;
            self.schedule_flush(channel);
        }
    }
}

/// Counts a loss against a frame's retries and, unless it is `blameless`, against its rail.
fn charge(
    frame: &mut Outgoing,
    blameless: bool,
    endpoint: &mut Endpoint,
    now: Time,
    counters: &mut Counters,
) {
    frame.retries = frame.retries.saturating_add(frame.went_first.into());
    frame.body = frame.body.resent(!blameless);
    if !blameless && endpoint.on_loss(frame.stamp, now) {
        counters.mark(Recovery::RailDamaging);
    }
}
