//! Rendezvous by RDMA.
//!
//! The sender offers a fragment on the bulk lane, in the place of the DATA frame that would carry
//! it: its length and CRC, and for a GET a key. The receiver reads it, or asks for one PUT, and
//! verifies it in place. If it is bad the receiver reports that place as missing, so the channel's
//! usual resend retries it alone, then on another rail, then as DATA.
//!
//! Each write into a receive buffer is one that the receiver asked for. It verifies a fragment, or
//! accepts a replacement, only after that write has ended or been fenced off.

use intact_bml::{Bml, Registered};
use intact_btl::{Access, Fence, NotStarted, Payload, PeerId, Remote, Transport};
use intact_mem::{Handle, Source};
use zerocopy::IntoBytes;

use super::arrival::Verdict;
use super::{Core, Engine};
use crate::channel::{Channel, Content, Lane, Outgoing, Parked};
use crate::wire::{Body, Header, Offer, PackedBody, PutOutcome, Target, WINDOW};
use crate::{Cause, Datatype, ReceiveBuffer, Recovery, SendBuffer, Violation};

/// Transfers started between polls, so that fragments are verified while they are in the cache.
const STARTS_PER_FLUSH: usize = 4;
/// Reviews for which a channel copies, after this process could not register or transfer.
const PAUSE_REVIEWS: u8 = 20;

/// Who moves the bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Direction {
    Get,
    Put,
}

#[derive(Clone, Copy, Debug)]
enum Role {
    /// We receive what `data` would have carried.
    Fetch {
        data: PackedBody,
        offset: u64,
        offer: Offer,
        direction: Direction,
        /// The sender's index of the rail.
        offered_on: u8,
    },
    /// We were asked to write the fragment there.
    Write(Remote),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Queued,
    /// A user's buffer is exposed to a device or a peer.
    Moving,
    /// The peer's put failed, and parts of it may still be on their way.
    Fencing,
    Moved,
    Failed,
}

/// One attempt at one fragment.
#[derive(Debug)]
pub(super) struct RdmaFragment {
    peer: PeerId,
    /// Its place on the bulk lane.
    sequence: u32,
    rail: u8,
    role: Role,
    stage: Stage,
    registration: Option<Registered>,
    /// The CRC of what landed, if the transport folded it as it copied.
    landed_crc: Option<u32>,
}

/// The part of `buffer` to register for the fragment at `offset`. Registering by chunks lets the
/// first fragments move while later ones are not yet pinned.
fn chunk_of(buffer: Source<'_>, offset: usize, len: usize, chunk: usize) -> Source<'_> {
    let start = offset - offset % chunk.max(1);
    buffer.part(start, chunk.max(offset + len - start))
}

impl<T: Transport, D: Datatype> Engine<T, D> {
    #[cold]
    pub(super) fn collect_rdma(&mut self) -> bool {
        let Self { bml, peers, core } = self;
        let mut any = false;
        while let Some(done) = bml.next_rdma_done() {
            let handle = Handle::from_bits(done.token);
            // It is gone if its channel has ended.
            if let Some(fragment) = core.rdma.get_mut(handle)
                && let Some(channel) = peers.channel(fragment.peer)
            {
                fragment.landed_crc = done.crc;
                let stage = if done.whole {
                    Stage::Moved
                } else {
                    Stage::Failed
                };
                core.set_stage(channel, handle, stage);
                any = true;
            }
        }
        any
    }
}

impl<D: Datatype> Core<D> {
    /// Offers a bulk frame in place of sending it. Returns `None` if it must be copied, and else
    /// whether there was room.
    pub(super) fn offer<T: Transport>(
        &mut self,
        bml: &mut Bml<T>,
        channel: &mut Channel,
        index: usize,
        rail: u8,
    ) -> Option<bool> {
        let letterhead = channel.letterhead();
        let sequence = channel.bulk_out.sequence_at(index);
        let copying = channel.is_copying();
        let frame = channel.bulk_out.frame(index);
        let send = &self.sends[frame.body.send()];
        let direction = send.rdma.filter(|_| send.fault.is_none() && !copying)?;
        let chunk = channel.endpoint.rdma_tuning(rail)?.chunk;
        let (SendBuffer::Contiguous(buffer), Some(Body::Data { offset, .. })) =
            (&send.buffer, frame.body.unpack())
        else {
            return None;
        };
        if frame.losses >= Outgoing::LOSSES_BEFORE_COPYING {
            self.counters.mark(Recovery::RdmaFellBack);
            return None;
        }
        let bytes = frame.content.bytes().ok()?;
        // An offer that found no room keeps its CRC, so waiting costs no passes over the data.
        let crc = match frame.crc {
            Some(crc) if !frame.repeated => crc,
            _ => bytes.checksum(&self.checksum, 0),
        };
        if *frame.crc.get_or_insert(crc) != crc {
            // The copy will find that the buffer has changed, and report it.
            return None;
        }
        let mut offer = Offer {
            length: (bytes.len() as u32).into(),
            crc: crc.into(),
            source: Target::default(),
        };
        if direction == Direction::Get {
            let memory = chunk_of(*buffer, offset as usize, bytes.len(), chunk);
            let Some(registered) =
                bml.register(&channel.endpoint, rail, memory, Access::RemoteRead)
            else {
                self.counters.mark(Recovery::RdmaUnavailable);
                return None;
            };
            offer.source = registered.remote(bytes.as_ptr()).into();
            if let Some(earlier) = frame.registration.replace(registered) {
                bml.release(earlier);
            }
        }
        let body = frame.body.as_offer(direction == Direction::Put);
        let payload = Source::from(offer.as_bytes());
        let sent = bml.send(&mut channel.endpoint, rail, payload.len(), |room, stamp| {
            let crc = payload.copy_in(&self.control_checksum, room);
            letterhead.seal(sequence, body, stamp, crc, payload.len())
        });
        if let Ok(stamp) = sent {
            frame.offered = true;
            channel.endpoint.on_offered(rail, bytes.len());
            channel.on_transmitted(Lane::Bulk, index, stamp);
        }
        Some(sent.is_ok())
    }

    pub(super) fn on_offer(
        &mut self,
        channel: &mut Channel,
        rail: u8,
        header: &Header,
        payload: Payload<'_>,
    ) -> Result<Verdict, Cause> {
        let distance = match self.admit_bulk(channel, header)? {
            Ok(distance) => distance,
            Err(verdict) => return Ok(verdict),
        };
        let mut offer = Offer::default();
        if !self.read_control(payload, header.payload_crc, offer.as_mut_bytes())? {
            return Ok(Verdict::Damaged);
        }
        let Some(Body::Offer { send, offset, put }) = header.body.unpack() else {
            return Err(Violation::Malformed.into());
        };
        let data = header.body.as_data();
        let len = offer.length.get() as usize;
        self.course(channel, data, len, distance == 0)?;
        let transfer = self.transfers.get_mut(&(channel.peer, send));
        let transfer = transfer.ok_or(Violation::BadHandle)?;
        if transfer.copy_only || len > intact_btl::MAX_PAYLOAD {
            return Err(Violation::Malformed.into());
        }
        let role = Role::Fetch {
            data,
            offset,
            offer,
            direction: if put { Direction::Put } else { Direction::Get },
            offered_on: header.stamp.rail,
        };
        let Some(handle) = self.rdma.insert(RdmaFragment {
            peer: channel.peer,
            sequence: header.sequence,
            rail,
            role,
            stage: Stage::Queued,
            registration: None,
            landed_crc: None,
        }) else {
            return Ok(Verdict::Refused);
        };
        transfer.fetching += 1;
        transfer.frontier = transfer.frontier.max(offset + len as u64);
        channel.bulk_in.keep(distance, Parked::Fetching(handle));
        self.adopt(channel, handle);
        Ok(Verdict::Taken)
    }

    pub(super) fn on_put(
        &mut self,
        channel: &mut Channel,
        sequence: u32,
        rail: u8,
        target: Target,
    ) -> Result<(), Violation> {
        // Each side's fetches and writes are one to a place in a window.
        if !channel.endpoint.all().contains(rail) || channel.rdma.fragments >= 2 * WINDOW {
            return Err(Violation::BadHandle);
        }
        // Closing has emptied the lane, and the write will not start.
        if !self.closing {
            let frame = channel.bulk_out.find(sequence);
            let frame = frame.filter(|frame| !frame.being_put);
            frame.ok_or(Violation::BadHandle)?.being_put = true;
        }
        let write = self.rdma.insert(RdmaFragment {
            peer: channel.peer,
            sequence,
            rail,
            role: Role::Write(target.remote()),
            stage: Stage::Queued,
            registration: None,
            landed_crc: None,
        });
        match write {
            Some(handle) => self.adopt(channel, handle),
            None => self.send_fin(channel, sequence, PutOutcome::NotStarted),
        }
        Ok(())
    }

    pub(super) fn on_fin(
        &mut self,
        channel: &mut Channel,
        sequence: u32,
        outcome: PutOutcome,
    ) -> Result<(), Violation> {
        let awaits_it = |fragment: &RdmaFragment| {
            (fragment.peer, fragment.sequence) == (channel.peer, sequence)
                && fragment.stage == Stage::Moving
                && matches!(
                    fragment.role,
                    Role::Fetch {
                        direction: Direction::Put,
                        ..
                    }
                )
        };
        let handle = match channel.bulk_in.get(sequence) {
            Some(&Parked::Fetching(handle)) => Some(handle).filter(|&h| awaits_it(&self.rdma[h])),
            // Closing has emptied the lane.
            _ => self.rdma.select(awaits_it).pop(),
        };
        let stage = match outcome {
            PutOutcome::Written => Stage::Moved,
            PutOutcome::NotStarted => Stage::Failed,
            PutOutcome::Broken => Stage::Fencing,
        };
        self.set_stage(channel, handle.ok_or(Violation::BadHandle)?, stage);
        Ok(())
    }

    fn adopt(&mut self, channel: &mut Channel, handle: Handle) {
        channel.rdma.fragments += 1;
        channel.rdma.ready.push_back(handle);
        self.schedule_flush(channel);
    }

    fn set_stage(&mut self, channel: &mut Channel, handle: Handle, stage: Stage) {
        let exposes = |stage| usize::from(matches!(stage, Stage::Moving | Stage::Fencing));
        let before = std::mem::replace(&mut self.rdma[handle].stage, stage);
        channel.rdma.exposed = channel.rdma.exposed + exposes(stage) - exposes(before);
        if stage != Stage::Moving {
            channel.rdma.ready.push_back(handle);
            self.schedule_flush(channel);
        }
    }

    /// Takes each of the channel's fragments a step further. Returns whether any moved on.
    pub(super) fn flush_rdma<T: Transport>(
        &mut self,
        bml: &mut Bml<T>,
        channel: &mut Channel,
    ) -> Result<bool, Cause> {
        let mut moved = false;
        let mut starts = 0;
        for _ in 0..channel.rdma.ready.len() {
            let Some(handle) = channel.rdma.ready.pop_front() else {
                break;
            };
            let RdmaFragment { stage, rail, .. } = self.rdma[handle];
            let next = match stage {
                Stage::Queued if self.closing => Stage::Failed,
                Stage::Queued if starts < STARTS_PER_FLUSH => {
                    starts += 1;
                    self.start(bml, channel, handle)?
                }
                Stage::Fencing if bml.fence(&channel.endpoint, rail, Fence::Once) => {
                    self.counters.mark(Recovery::RdmaFenced);
                    Stage::Failed
                }
                Stage::Moved | Stage::Failed => {
                    self.conclude(bml, channel, handle)?;
                    moved = true;
                    continue;
                }
                waiting => waiting,
            };
            moved |= next != stage;
            self.set_stage(channel, handle, next);
        }
        Ok(moved)
    }

    /// Returns the fragment's next stage.
    fn start<T: Transport>(
        &mut self,
        bml: &mut Bml<T>,
        channel: &mut Channel,
        handle: Handle,
    ) -> Result<Stage, Violation> {
        let started = match self.rdma[handle].role {
            Role::Fetch { .. } => self.start_fetch(bml, channel, handle),
            Role::Write(remote) => self.start_write(bml, channel, handle, remote)?,
        };
        Ok(match started {
            Ok(()) => Stage::Moving,
            Err(NotStarted::Full) => Stage::Queued,
            Err(refusal) => {
                if refusal == NotStarted::Unavailable {
                    self.counters.mark(Recovery::RdmaUnavailable);
                    channel.rdma.paused_reviews = PAUSE_REVIEWS;
                }
                // Having no registration says that nothing was started.
                if let Some(registered) = self.rdma[handle].registration.take() {
                    bml.release(registered);
                }
                Stage::Failed
            }
        })
    }

    fn start_fetch<T: Transport>(
        &mut self,
        bml: &mut Bml<T>,
        channel: &mut Channel,
        handle: Handle,
    ) -> Result<(), NotStarted> {
        let fragment = &mut self.rdma[handle];
        let Role::Fetch {
            data,
            offset,
            offer,
            direction,
            offered_on,
        } = fragment.role
        else {
            return Err(NotStarted::Unavailable);
        };
        let receive = self.transfers[&(channel.peer, data.send())].receive;
        let ReceiveBuffer::Contiguous(buffer) = &mut self.receives[receive].buffer else {
            return Err(NotStarted::Unavailable);
        };
        let (offset, len) = (offset as usize, offer.length.get() as usize);
        let access = match direction {
            Direction::Get => Access::LocalWrite,
            Direction::Put => Access::RemoteWrite,
        };
        let (rail, sequence) = (fragment.rail, fragment.sequence);
        let registered =
            fragment.register(bml, channel, buffer.as_source(), offset, len, access)?;
        let mut room = buffer.part(offset, len);
        if direction == Direction::Get {
            let (from, token) = (offer.source.remote(), handle.to_bits());
            return bml.get(&channel.endpoint, rail, room, registered, from, token);
        }
        let target = Target::from(registered.remote(room.as_mut_ptr()));
        let body = Body::Put {
            sequence,
            rail: offered_on,
        };
        let content = Content::inline(target.as_bytes().into());
        self.queue(channel, Outgoing::new(body.pack(), content, None));
        Ok(())
    }

    fn start_write<T: Transport>(
        &mut self,
        bml: &mut Bml<T>,
        channel: &mut Channel,
        handle: Handle,
        to: Remote,
    ) -> Result<Result<(), NotStarted>, Violation> {
        let fragment = &mut self.rdma[handle];
        let frame = channel.bulk_out.find(fragment.sequence);
        let frame = frame.ok_or(Violation::BadHandle)?;
        let (&Content::User(bytes), Some(Body::Data { send, offset, .. })) =
            (&frame.content, frame.body.unpack())
        else {
            return Err(Violation::BadHandle);
        };
        let SendBuffer::Contiguous(buffer) = self.sends[send].buffer else {
            return Err(Violation::BadHandle);
        };
        let (rail, len, token) = (fragment.rail, bytes.len(), handle.to_bits());
        let registered = fragment.register(
            bml,
            channel,
            buffer,
            offset as usize,
            len,
            Access::LocalRead,
        );
        Ok(registered.and_then(|held| bml.put(&channel.endpoint, rail, bytes, held, to, token)))
    }

    /// Ends an attempt after which nothing more can be written.
    fn conclude<T: Transport>(
        &mut self,
        bml: &mut Bml<T>,
        channel: &mut Channel,
        handle: Handle,
    ) -> Result<(), Cause> {
        let Some(fragment) = self.rdma.remove(handle) else {
            return Ok(());
        };
        channel.rdma.fragments -= 1;
        let was_started = fragment
            .registration
            .map(|held| bml.release(held))
            .is_some();
        let moved = fragment.stage == Stage::Moved;
        match fragment.role {
            Role::Write(_) => {
                let outcome = match (moved, was_started) {
                    (true, _) => PutOutcome::Written,
                    (false, true) => PutOutcome::Broken,
                    (false, false) => PutOutcome::NotStarted,
                };
                self.send_fin(channel, fragment.sequence, outcome);
            }
            Role::Fetch { .. } if self.closing => {}
            Role::Fetch {
                data,
                offset,
                offer,
                ..
            } => {
                let placed = self.verify(channel, data, offset, offer, moved, fragment.landed_crc);
                if moved {
                    (channel.endpoint).on_received(fragment.rail, offer.length.get() as usize);
                }
                if moved && placed.is_none() {
                    let (peer, rail) = (channel.peer, fragment.rail);
                    (self.journal).on_bad_transfer(peer, rail, fragment.sequence, data.is_resent());
                }
                // The sender hears at once of trouble, and else several times a window.
                channel.rdma.unreported += offer.length.get() as usize;
                let routine = placed.is_some()
                    && !data.is_resent()
                    && channel.rdma.unreported < channel.endpoint.window() / 4;
                channel.bulk_in.replace(fragment.sequence, placed);
                channel.replies.bulk_owed = true;
                self.schedule_ticks(channel);
                self.drain_bulk_quietly(channel)?;
                if !routine || channel.rdma.fragments == 0 {
                    channel.rdma.unreported = 0;
                    self.schedule_status(channel);
                }
            }
        }
        Ok(())
    }

    fn verify(
        &mut self,
        channel: &Channel,
        data: PackedBody,
        offset: u64,
        offer: Offer,
        moved: bool,
        landed_crc: Option<u32>,
    ) -> Option<Parked> {
        let transfer = self.transfers.get_mut(&(channel.peer, data.send()))?;
        transfer.fetching -= 1;
        let (ReceiveBuffer::Contiguous(buffer), true) =
            (&self.receives[transfer.receive].buffer, moved)
        else {
            self.counters.mark(Recovery::RdmaFailed);
            return None;
        };
        let len = offer.length.get() as usize;
        self.counters.rdma_fragments += 1;
        let landed = buffer.as_source().part(offset as usize, len);
        if landed_crc.unwrap_or_else(|| landed.checksum(&self.checksum, 0)) != offer.crc.get() {
            self.counters.mark(Recovery::DamagedRdma);
            return None;
        }
        self.counters.verified_bytes += len as u64;
        self.counters.rdma_bytes += len as u64;
        if data.is_resent() {
            self.counters.mark(Recovery::Repaired);
        }
        Some(Parked::Placed { body: data, len })
    }

    /// Nothing follows CLOSE: a peer that gets it fences the rails itself.
    fn send_fin(&mut self, channel: &mut Channel, sequence: u32, outcome: PutOutcome) {
        if let Some(frame) = channel.bulk_out.find(sequence) {
            frame.being_put = false;
        }
        if !channel.close_sent {
            self.queue_control(channel, Body::Fin { sequence, outcome });
        }
    }

    /// Hands back the requests that were abandoned while a device or the peer could still reach
    /// their buffers. Returns whether it could.
    pub(super) fn settle_rdma<T: Transport>(
        &mut self,
        bml: &mut Bml<T>,
        channel: &mut Channel,
    ) -> bool {
        if channel.ended.is_some() {
            let endpoint = &channel.endpoint;
            let unfenced = |&rail: &u8| !bml.fence(endpoint, rail, Fence::Final);
            if channel.rdma.exposed > 0 && endpoint.all().into_iter().filter(unfenced).count() > 0 {
                return false;
            }
            for handle in self.rdma.select(|fragment| fragment.peer == channel.peer) {
                if let Some(held) = self.rdma.remove(handle).and_then(|f| f.registration) {
                    bml.release(held);
                }
            }
            channel.rdma.ready.clear();
            (channel.rdma.fragments, channel.rdma.exposed) = (0, 0);
        }
        if channel.rdma.exposed > 0 || channel.rdma.withheld.is_empty() {
            return false;
        }
        self.completions.extend(channel.rdma.withheld.drain(..));
        true
    }
}

impl RdmaFragment {
    /// The DATA frame that it stands for, and its length, if we are its receiver.
    pub fn fetched(&self) -> Option<(PackedBody, usize)> {
        match self.role {
            Role::Fetch { data, offer, .. } => Some((data, offer.length.get() as usize)),
            Role::Write(_) => None,
        }
    }

    fn register<T: Transport>(
        &mut self,
        bml: &mut Bml<T>,
        channel: &Channel,
        buffer: Source<'_>,
        offset: usize,
        len: usize,
        access: Access,
    ) -> Result<&Registered, NotStarted> {
        if self.registration.is_none()
            && let Some(tuning) = channel.endpoint.rdma_tuning(self.rail)
        {
            let memory = chunk_of(buffer, offset, len, tuning.chunk);
            self.registration = bml.register(&channel.endpoint, self.rail, memory, access);
        }
        self.registration.as_ref().ok_or(NotStarted::Unavailable)
    }
}
