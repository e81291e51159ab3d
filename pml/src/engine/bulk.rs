//! The receiving end of a rendezvous.

use std::collections::hash_map::Entry;

use intact_bml::is_after;
use intact_btl::{Flow, Payload};
use intact_mem::{Handle, Source};

use super::Core;
use super::arrival::Verdict;
use super::receive::{Landing, land};
use crate::channel::{Channel, Parked, Place};
use crate::request::{Fault, ReceiveStage, Transfer};
use crate::wire::{Body, Header, PackedBody};
use crate::{Cause, Completion, Datatype, Envelope, ReceiveBuffer, Recovery, Violation};

/// What can be done with a fragment now.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Course {
    Land,
    Discard,
    Wait,
}

impl<D: Datatype> Core<D> {
    /// Binds `receive` to an announced message, and clears its sender.
    pub(super) fn start_transfer(
        &mut self,
        channel: &mut Channel,
        receive: Handle,
        envelope: Envelope,
        send: Handle,
        length: u64,
        expected: bool,
    ) -> Result<(), Cause> {
        self.receives[receive].stage = ReceiveStage::Matched(channel.peer);
        let buffer = &self.receives[receive].buffer;
        let copy_only =
            !matches!(buffer, ReceiveBuffer::Contiguous(_)) || buffer.capacity() < length;
        let cold = match buffer {
            ReceiveBuffer::Contiguous(room) => {
                (self.last_received).is_cold(room.as_source().part(0, length as usize))
            }
            ReceiveBuffer::Gapped(..) => false,
        };
        let Entry::Vacant(entry) = self.transfers.entry((channel.peer, send)) else {
            return Err(Violation::BadHandle.into());
        };
        entry.insert(Transfer {
            receive,
            envelope,
            length,
            arrived: 0,
            frontier: 0,
            takes_head_start: expected,
            copy_only,
            cold,
            fetching: 0,
            fault: None,
        });
        self.queue_control(
            channel,
            Body::Cts {
                send,
                expected,
                copy_only,
            },
        );
        self.flow = Flow::Stop;
        if length == 0 {
            self.finish_transfer(channel, send);
        }
        Ok(())
    }

    /// Where a bulk frame goes in the window, or why it goes nowhere.
    pub(super) fn admit_bulk(
        &mut self,
        channel: &mut Channel,
        header: &Header,
    ) -> Result<Result<usize, Verdict>, Violation> {
        let distance = match channel.bulk_in.place(header.sequence) {
            Place::Next => 0,
            Place::Ahead(distance) => distance,
            // By its header alone: a fused copy would overwrite verified bytes before it knew the CRC.
            Place::Duplicate => return Ok(Err(Verdict::Duplicate)),
            Place::BeyondWindow => return Err(Violation::BeyondWindow),
        };
        if self.closing {
            // An acknowledgement would tell the sender that the bytes were delivered.
            return Ok(Err(Verdict::Refused));
        }
        Ok(Ok(distance))
    }

    pub(super) fn on_data(
        &mut self,
        channel: &mut Channel,
        header: &Header,
        payload: Payload<'_>,
    ) -> Result<Verdict, Cause> {
        let distance = match self.admit_bulk(channel, header)? {
            Ok(distance) => distance,
            Err(verdict) => return Ok(verdict),
        };
        let (body, len) = (header.body, payload.len());
        let parked = match self.course(channel, body, len, distance == 0)? {
            Course::Discard => Parked::Discarded,
            Course::Land => {
                if !self.land_fragment(channel, body, header.payload_crc, payload) {
                    return Ok(Verdict::Damaged);
                }
                if distance > 0 {
                    self.counters.mark(Recovery::PlacedEarly);
                }
                Parked::Placed { body, len }
            }
            Course::Wait => match self.hold(channel, header, payload, distance == 0) {
                Ok(held) => {
                    self.schedule_flush(channel);
                    channel.bulk_in.keep(distance, Parked::Held(held));
                    channel.replies.bulk_owed = true;
                    return Ok(Verdict::Taken);
                }
                Err(verdict) => {
                    channel.replies.busy |= self.away && verdict == Verdict::Refused;
                    return Ok(verdict);
                }
            },
        };
        channel.replies.bulk_owed = true;
        if distance > 0 {
            channel.bulk_in.keep(distance, parked);
        } else {
            self.pass(channel, parked)?;
            self.drain_bulk(channel)?;
        }
        Ok(Verdict::Taken)
    }

    pub(super) fn course(
        &self,
        channel: &Channel,
        body: PackedBody,
        len: usize,
        in_turn: bool,
    ) -> Result<Course, Violation> {
        let Some(Body::Data {
            send,
            offset,
            after,
            ..
        }) = body.unpack()
        else {
            return Err(Violation::Malformed);
        };
        if after.is_some_and(|rndv| !is_after(channel.messages_in.next(), rndv)) {
            return Ok(Course::Wait);
        }
        let transfer = match (self.transfers.get(&(channel.peer, send)), after) {
            (Some(transfer), None) => transfer,
            (Some(transfer), Some(_)) if transfer.takes_head_start => transfer,
            (_, Some(_)) => return Ok(Course::Discard),
            (None, None) => return Err(Violation::BadHandle),
        };
        let fits = (offset.checked_add(len as u64)).is_some_and(|end| end <= transfer.length);
        let follows = offset == transfer.arrived || !in_turn && offset > transfer.arrived;
        let overlaps =
            || offset < transfer.frontier && self.overlaps_parked(channel, send, offset, len);
        if len == 0 || !fits || !follows || overlaps() {
            return Err(Violation::BadOffset);
        }
        let needs_turn = || {
            matches!(
                self.receives[transfer.receive].buffer,
                ReceiveBuffer::Gapped(..)
            )
        };
        Ok(if self.away || !in_turn && needs_turn() {
            Course::Wait
        } else {
            Course::Land
        })
    }

    /// A write over a fragment that came early would spoil verified bytes.
    fn overlaps_parked(&self, channel: &Channel, send: Handle, start: u64, len: usize) -> bool {
        let end = start + len as u64;
        let extents = channel
            .bulk_in
            .waiting()
            .filter_map(|parked| match *parked {
                Parked::Placed { body, len } => Some((body, len)),
                Parked::Fetching(handle) => self.rdma[handle].fetched(),
                _ => None,
            });
        extents.filter(|(body, _)| body.send() == send).any(|(body, len)| {
            matches!(body.unpack(), Some(Body::Data { offset, .. }) if offset < end && start < offset + len as u64)
        })
    }

    /// For a fragment whose course is to land. Returns whether it was whole.
    fn land_fragment(
        &mut self,
        channel: &Channel,
        body: PackedBody,
        crc: u32,
        payload: Payload<'_>,
    ) -> bool {
        let transfer = self.transfers.get_mut(&(channel.peer, body.send()));
        let (
            Some(transfer),
            Some(Body::Data {
                offset, spoiled, ..
            }),
        ) = (transfer, body.unpack())
        else {
            return false;
        };
        transfer.frontier = transfer.frontier.max(offset + payload.len() as u64);
        if spoiled {
            transfer.fault.get_or_insert(Fault::BufferChanged);
        }
        if transfer.fault.is_some() {
            return true;
        }
        let len = payload.len() as u64;
        let buffer = &mut self.receives[transfer.receive].buffer;
        match land(
            buffer,
            offset,
            payload,
            crc,
            &self.checksum,
            &mut self.scratch,
        ) {
            Landing::Verified => self.counters.verified_bytes += len,
            Landing::Unpackable => transfer.fault = Some(Fault::Datatype),
            Landing::Damaged => return false,
        }
        true
    }

    /// Moves the lane past its next fragment. Bytes are counted only here, in order, so a message
    /// cannot complete with a hole.
    fn pass(&mut self, channel: &mut Channel, parked: Parked) -> Result<(), Violation> {
        channel.bulk_in.advance();
        let Parked::Placed { body, len } = parked else {
            self.counters.mark(Recovery::HeadStartDiscarded);
            return Ok(());
        };
        let transfer = self.transfers.get_mut(&(channel.peer, body.send()));
        let transfer = transfer.ok_or(Violation::BadHandle)?;
        let follows =
            matches!(body.unpack(), Some(Body::Data { offset, .. }) if offset == transfer.arrived);
        if !follows || len as u64 > transfer.length - transfer.arrived {
            return Err(Violation::BadOffset);
        }
        transfer.arrived += len as u64;
        if transfer.arrived == transfer.length {
            // A fragment that overlaps the others would be written after the receive had ended.
            if transfer.fetching > 0 {
                return Err(Violation::BadOffset);
            }
            self.finish_transfer(channel, body.send());
            // This acknowledgement completes the send.
            self.schedule_status(channel);
        }
        Ok(())
    }

    /// Takes the parked fragments whose turn has come. Returns whether there were any.
    pub(super) fn drain_bulk(&mut self, channel: &mut Channel) -> Result<bool, Cause> {
        let any = self.drain_bulk_quietly(channel)?;
        if any {
            self.schedule_status(channel);
        }
        Ok(any)
    }

    /// Likewise, and tells the sender only if a message is complete.
    pub(super) fn drain_bulk_quietly(&mut self, channel: &mut Channel) -> Result<bool, Cause> {
        let mut any = false;
        while let Some(next) = channel.bulk_in.peek() {
            let course = match next {
                Parked::Held(held) => self.course(channel, held.body, held.bytes.len(), true)?,
                Parked::Fetching(_) => break,
                _ => Course::Discard,
            };
            if course == Course::Wait {
                self.schedule_flush(channel);
                break;
            }
            let parked = match channel.bulk_in.take_next() {
                Some(Parked::Held(held)) => {
                    let (body, len) = (held.body, held.bytes.len());
                    let payload = Source::from(&held.bytes[..]).into();
                    let wanted = course == Course::Land;
                    let whole = !wanted || self.land_fragment(channel, body, held.crc, payload);
                    self.release_held(channel, held);
                    match (wanted, whole) {
                        (_, false) => return Err(Cause::LocalMemory),
                        (true, _) => Parked::Placed { body, len },
                        (false, _) => Parked::Discarded,
                    }
                }
                Some(parked) => parked,
                None => break,
            };
            self.pass(channel, parked)?;
            any = true;
        }
        Ok(any)
    }

    pub(super) fn finish_transfer(&mut self, channel: &Channel, send: Handle) {
        let Some(transfer) = self.transfers.remove(&(channel.peer, send)) else {
            return;
        };
        if let Some(receive) = self.receives.remove(transfer.receive) {
            let (cookie, capacity) = (receive.cookie, receive.buffer.capacity());
            self.complete(match transfer.fault {
                None => Completion::received(cookie, transfer.envelope, transfer.length, capacity),
                Some(fault) => Completion::bare(cookie, Err(self.blame(channel, fault))),
            });
        }
    }
}
