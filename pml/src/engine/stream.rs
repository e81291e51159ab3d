//! Fragments when all goes well: copied from a user's buffer, in order, to another's.
//!
//! These are the short ways through `transmit` and `bulk`, which have every other case.

use intact_bml::{Bml, is_after};
use intact_btl::{Full, Payload, Transport};

use super::Core;
use super::arrival::Verdict;
use super::receive::{Landing, land};
use super::transmit::BURST;
use crate::channel::{Channel, Content};
use crate::request::Fault;
use crate::wire::Header;
use crate::{Cause, Datatype, SendBuffer};

impl<D: Datatype> Core<D> {
    /// Sends the first streaming send's fragments for as long as the lane stays clear, and adds them
    /// to `burst`. It sends none that must be packed, offered or sent from where it lies.
    #[inline(never)]
    pub(super) fn stream<T: Transport>(
        &mut self,
        bml: &mut Bml<T>,
        channel: &mut Channel,
        window: usize,
        burst: &mut usize,
    ) -> Result<(), Full> {
        let Some(&handle) = channel.streaming.front() else {
            return Ok(());
        };
        self.schedule_ticks(channel);
        let send = &mut self.sends[handle];
        let checksum = &self.checksum.for_buffer(send.cold);
        let whole = match &send.buffer {
            _ if send.rdma.is_some() => return Ok(()),
            SendBuffer::Contiguous(bytes) => Ok(*bytes),
            SendBuffer::Gapped(datatype, _) => match datatype.blocks() {
                Some(blocks) if blocks.suit(checksum) => Err(blocks),
                _ => return Ok(()),
            },
        };
        let (rails, letterhead) = (channel.endpoint.preferred(), channel.letterhead());
        let size = channel.fragment_size(send, &self.config) as u64;
        loop {
            let (offset, len) = (
                send.next as usize,
                size.min(send.buffer.len() - send.next) as usize,
            );
            let rail = channel.endpoint.soonest(rails, len);
            if whole.is_ok() && len >= channel.endpoint.tuning(rail).direct_from {
                return Ok(());
            }
            let ack_is_due = channel.is_ack_due(len, window);
            let lane_fills = channel.bulk_out.len() & self.ack_mask == self.ack_mask;
            let body = send.next_body(handle).wanting_ack(ack_is_due || lane_fills);
            let (sequence, mut crc) = (channel.bulk_out.next_sequence(), 0);
            let stamp = bml.send(&mut channel.endpoint, rail, len, |room, stamp| {
                crc = match whole {
                    Ok(bytes) => bytes.part(offset, len).copy_in(checksum, room),
                    Err(blocks) => blocks.part(offset, len).gather(checksum, room),
                };
                letterhead.seal(sequence, body, stamp, crc, len)
            })?;
            let content = match whole {
                Ok(bytes) => Content::User(bytes.part(offset, len)),
                Err(blocks) => Content::UserBlocks(blocks.part(offset, len)),
            };
            channel.bulk_out.push_in_flight(body, content, crc, stamp);
            channel.endpoint.on_launched(rail, len);
            channel.on_frame_left();
            channel.on_weighed(len, ack_is_due);
            channel.bulk_bytes += len;
            *burst += len;
            if !send.on_cut(len) {
                channel.streaming.pop_front();
                return Ok(());
            }
            let has_room =
                channel.bulk_bytes < window && channel.bulk_out.is_clear(self.config.window);
            if *burst >= BURST || !has_room {
                return Ok(());
            }
        }
    }

    /// Takes a DATA frame that is neither spoiled nor a repair.
    #[inline(never)]
    pub(super) fn on_streamed(
        &mut self,
        channel: &mut Channel,
        rail: u8,
        header: Header,
        payload: Payload<'_>,
    ) -> Result<(), Cause> {
        let (send, (offset, after)) = (header.body.send(), header.body.place());
        let len = payload.len() as u64;
        let in_turn = header.sequence == channel.bulk_in.next() && !channel.bulk_in.has_waiting();
        let transfer = self
            .transfers
            .get_mut(&(channel.peer, send))
            .filter(|transfer| {
                let is_wanted =
                    |rndv| transfer.takes_head_start && is_after(channel.messages_in.next(), rndv);
                after.is_none_or(is_wanted)
                    && (offset, transfer.fault, transfer.fetching) == (transfer.arrived, None, 0)
                    && (1..=transfer.length - offset).contains(&len)
            });
        let Some(transfer) = transfer.filter(|_| in_turn && !self.away && !self.closing) else {
            return self.on_other(channel, rail, header, payload);
        };
        let (buffer, crc) = (
            &mut self.receives[transfer.receive].buffer,
            header.payload_crc,
        );
        match land(
            buffer,
            offset,
            payload,
            crc,
            &self.checksum.for_buffer(transfer.cold),
            &mut self.scratch,
        ) {
            Landing::Verified => self.counters.verified_bytes += len,
            Landing::Unpackable => transfer.fault = Some(Fault::Datatype),
            Landing::Damaged => {
                self.on_verdict(channel, header.body, Verdict::Damaged);
                return Ok(());
            }
        }
        channel.bulk_in.advance();
        channel.replies.bulk_owed = true;
        transfer.arrived += len;
        if transfer.arrived == transfer.length {
            self.finish_transfer(channel, send);
            // This acknowledgement completes the send.
            self.schedule_status(channel);
        }
        self.on_verdict(channel, header.body, Verdict::Taken);
        Ok(())
    }
}
