//! Putting queued frames on rails.

use intact_bml::{Bml, Rails, Stamp};
use intact_btl::{Full, Transport};

use super::send::MAX_BACKLOG;
use super::{Core, Engine};
use crate::channel::{Channel, Content, Fate, Lane, Outgoing};
use crate::request::Fault;
use crate::wire::Body;
use crate::{Cause, Datatype, Limit, Recovery};

/// Bulk bytes sent to one peer between polls, so that traffic the other way keeps moving.
pub(super) const BURST: usize = 128 << 10;

/// How many bytes a packed one counts for, towards a burst and an acknowledgement.
const PACKED_WEIGHT: usize = 8;

/// Why a flush stops early.
enum Halt {
    Full,
    Failed(Cause),
}

impl From<Full> for Halt {
    fn from(_: Full) -> Self {
        Self::Full
    }
}

impl<T: Transport, D: Datatype> Engine<T, D> {
    /// Flushes every listed channel, and keeps listed those that could not finish.
    #[inline(never)]
    pub(super) fn flush_all(&mut self) -> bool {
        if self.core.doubted {
            self.catch_up();
        }
        let Self { bml, peers, core } = self;
        let mut moved = false;
        let mut index = 0;
        while let Some(channel) = core.to_flush.get(index).and_then(|&id| peers.channel(id)) {
            moved |= core.flush(bml, channel);
            if core.has_work(channel) {
                index += 1;
            } else {
                channel.listed = false;
                core.to_flush.swap_remove(index);
            }
        }
        moved
    }
}

impl<D: Datatype> Core<D> {
    fn has_work(&self, channel: &Channel) -> bool {
        channel.replies.any_due()
            || !channel.rdma.ready.is_empty()
            || !channel.rdma.withheld.is_empty()
            || !self.to_release.is_empty()
            || channel.ended.is_some() && channel.rdma.fragments > 0
            || channel.ended.is_none()
                && (channel.messages_out.has_work()
                    || channel.bulk_out.has_work()
                    || !channel.waiting.is_empty()
                    || !channel.streaming.is_empty()
                    || channel.bulk_in.peek().is_some()
                    || if self.closing {
                        !channel.close_sent
                    } else {
                        channel.replies.busy
                    })
    }

    /// Sends what the channel has to send, as far as there is room. Returns whether anything moved.
    pub(super) fn flush<T: Transport>(&mut self, bml: &mut Bml<T>, channel: &mut Channel) -> bool {
        let mut moved = false;
        // Before anything is registered, since these buffers may have been freed and their
        // addresses used again.
        while let Some(registered) = self.to_release.pop() {
            bml.release(registered);
        }
        if channel.ended.is_none() && !channel.rdma.ready.is_empty() && !self.away {
            match self.flush_rdma(bml, channel) {
                Ok(any) => moved = any,
                Err(cause) => self.end(channel, cause),
            }
        }
        if channel.ended.is_none()
            && let Err(Halt::Failed(cause)) = self.flush_messages(bml, channel, &mut moved)
        {
            self.end(channel, cause);
        }
        if channel.replies.any_due() {
            moved |= self.send_replies(bml, channel);
        }
        if channel.ended.is_none()
            && !self.away
            && let Err(Halt::Failed(cause)) = self.flush_bulk(bml, channel, &mut moved)
        {
            self.end(channel, cause);
        }
        if (channel.ended.is_some() || self.closing) && !self.away {
            moved |= self.settle_rdma(bml, channel);
        }
        moved
    }

    fn flush_messages<T: Transport>(
        &mut self,
        bml: &mut Bml<T>,
        channel: &mut Channel,
        moved: &mut bool,
    ) -> Result<(), Halt> {
        // Each control frame stands for a request, unless the peer withholds acknowledgements.
        let limit = self.config.max_requests;
        if channel.messages_out.len() > 2 * (limit + MAX_BACKLOG) {
            return Err(Halt::Failed(Cause::Limit(Limit::Requests(limit))));
        }
        if self.closing {
            // CLOSE tells the peer that we need no more acknowledgements, so it goes last.
            if !channel.close_sent && channel.messages_out.is_empty() && channel.rdma.fragments == 0
            {
                channel.close_sent = true;
                let bulk_ack = channel.bulk_in.next();
                self.queue_control(channel, Body::Close { bulk_ack });
            }
        } else if !self.away {
            if channel.replies.busy {
                channel.replies.busy = false;
                channel.replies.due = true;
            }
            if channel.bulk_in.has_waiting() {
                *moved |= self.drain_bulk(channel).map_err(Halt::Failed)?;
            }
            self.start_waiting(bml, channel);
        }
        self.resend(bml, channel, Lane::Messages, moved)?;
        while let Some(index) = channel.messages_out.next_unsent(self.config.window) {
            let rail = channel.endpoint.quickest();
            self.transmit(bml, channel, Lane::Messages, index, rail)?;
            *moved = true;
        }
        Ok(())
    }

    fn flush_bulk<T: Transport>(
        &mut self,
        bml: &mut Bml<T>,
        channel: &mut Channel,
        moved: &mut bool,
    ) -> Result<(), Halt> {
        if channel.peer_is_busy || channel.streaming.is_empty() && !channel.bulk_out.has_work() {
            return Ok(());
        }
        self.resend(bml, channel, Lane::Bulk, moved)?;
        let rails = channel.endpoint.preferred();
        let window = channel.endpoint.window();
        let mut burst = 0;
        while burst < BURST {
            if channel.bulk_out.is_clear(self.config.window) && channel.bulk_bytes < window {
                let before = burst;
                let streamed = self.stream(bml, channel, window, &mut burst);
                *moved |= burst > before;
                streamed?;
                if burst > before {
                    continue;
                }
                self.cut_fragment(channel);
            }
            let Some(index) = channel.bulk_out.next_unsent(self.config.window) else {
                break;
            };
            let frame = channel.bulk_out.frame(index);
            let len = frame.content.len();
            // Packed copies are freed by acknowledgements, and the sooner, the fewer fill the cache.
            let weight = if frame.content.kept().is_some() {
                PACKED_WEIGHT * len
            } else {
                len
            };
            let wants_ack = channel.is_ack_due(weight, window);
            let frame = channel.bulk_out.frame(index);
            frame.body = frame.body.wanting_ack(wants_ack);
            let rail = channel.endpoint.soonest(rails, len);
            self.transmit(bml, channel, Lane::Bulk, index, rail)?;
            channel.on_weighed(weight, wants_ack);
            burst += weight;
            *moved = true;
        }
        Ok(())
    }

    #[inline]
    fn resend<T: Transport>(
        &mut self,
        bml: &mut Bml<T>,
        channel: &mut Channel,
        lane: Lane,
        moved: &mut bool,
    ) -> Result<(), Halt> {
        let mut from = 0;
        while let Some(index) = channel.lane(lane).next_lost(from) {
            if lane == Lane::Bulk {
                self.judge_offer(channel, index).map_err(Halt::Failed)?;
            }
            let frame = channel.lane(lane).frame(index);
            frame.body = frame.body.wanting_ack(true);
            frame.repeated = true;
            let (len, failed_on, retries) = (frame.content.len(), frame.stamp.rail, frame.retries);
            let makes_up_for_a_fault = frame.body.is_resent();
            let same_rail = frame.offered && frame.losses < Outgoing::LOSSES_BEFORE_DETOUR;
            let rails = if same_rail && channel.endpoint.preferred().contains(failed_on) {
                Rails::only(failed_on)
            } else {
                channel.endpoint.detours(failed_on, retries)
            };
            let rail = channel.endpoint.soonest(rails, len);
            self.transmit(bml, channel, lane, index, rail)?;
            self.counters.mark(Recovery::Resent);
            if makes_up_for_a_fault {
                self.journal.on_resent(channel.peer, failed_on, retries);
            }
            *moved = true;
            from = index + 1;
        }
        Ok(())
    }

    /// Sends one queued frame, and checks that its payload is what it was.
    fn transmit<T: Transport>(
        &mut self,
        bml: &mut Bml<T>,
        channel: &mut Channel,
        lane: Lane,
        index: usize,
        rail: u8,
    ) -> Result<(), Halt> {
        if lane == Lane::Bulk
            && let Some(had_room) = self.offer(bml, channel, index, rail)
        {
            return had_room.then_some(()).ok_or(Halt::Full);
        }
        let letterhead = channel.letterhead();
        let endpoint = &mut channel.endpoint;
        let outbound = match lane {
            Lane::Messages => &mut channel.messages_out,
            Lane::Bulk => &mut channel.bulk_out,
        };
        let sequence = outbound.sequence_at(index);
        let frame = outbound.frame(index);
        if frame.fate == Fate::Unsent {
            frame.body = frame
                .body
                .wanting_ack(self.wants_ack(index, frame.content.kept()));
        }
        let checksum = self.checksum_for(frame.body);
        let bytes = frame.content.bytes();
        let len = frame.content.len();
        let from_user = matches!(frame.content, Content::User(_) | Content::UserBlocks(_));
        let mut changed = false;
        let mut seal = |crc: u32, stamp: Stamp| {
            let first_crc = *frame.crc.get_or_insert(crc);
            changed = crc != first_crc;
            if changed && from_user {
                frame.body = frame.body.spoiled();
            }
            // Under its first CRC, a copy that went bad in our own memory cannot be accepted.
            letterhead.seal(sequence, frame.body, stamp, first_crc, len)
        };
        let stamp = match bytes {
            Ok(bytes) if len >= endpoint.tuning(rail).direct_from => {
                bml.send_from(endpoint, rail, bytes, |stamp| {
                    seal(bytes.checksum(checksum, 0), stamp)
                })
            }
            _ => bml.send(endpoint, rail, len, |room, stamp| match bytes {
                Ok(bytes) => seal(bytes.copy_in(checksum, room), stamp),
                Err(blocks) => seal(blocks.gather(checksum, room), stamp),
            }),
        }?;
        let body = frame.body;
        frame.offered = false;
        channel.on_transmitted(lane, index, stamp);
        if changed && !from_user {
            return Err(Halt::Failed(Cause::LocalMemory));
        }
        if changed {
            self.counters.mark(Recovery::BufferChanged);
            self.sends[body.send()].fault = Some(Fault::BufferChanged);
        }
        Ok(())
    }
}
