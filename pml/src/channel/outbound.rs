//! The sending half of a lane: frames, from their numbering to their acknowledgement.

use std::collections::VecDeque;

use intact_bml::{Registered, Stamp, is_after};
use intact_mem::{Blocks, Fragment, Source};
use zerocopy::IntoBytes;

use crate::Violation;
use crate::wire::{Bitmap, PackedBody};

/// The most bytes that are kept without a buffer from the pool.
pub(crate) const INLINE: usize = 16;

/// Where a resend finds the payload. It is never the transport's copy, which may be the damaged one.
#[derive(Debug)]
pub(crate) enum Content {
    /// Little-endian words, and how many of their bytes count.
    Inline([u64; 2], u8),
    Kept(Fragment),
    /// Part of the buffer of a send, which stays incomplete while this exists.
    User(Source<'static>),
    /// Likewise, with gaps.
    UserBlocks(Blocks),
}

impl Content {
    pub const EMPTY: Self = Self::Inline([0; 2], 0);

    /// For up to [`INLINE`] bytes.
    #[inline(always)]
    pub fn inline(bytes: Source<'_>) -> Self {
        Self::Inline(bytes.to_words().map(u64::to_le), bytes.len() as u8)
    }

    pub fn kept(&self) -> Option<&Fragment> {
        match self {
            Self::Kept(fragment) => Some(fragment),
            _ => None,
        }
    }

    /// The bytes if they lie together, and else their blocks.
    #[inline]
    pub fn bytes(&self) -> Result<Source<'_>, Blocks> {
        match self {
            Self::Inline(words, len) => {
                Ok(Source::from(words.as_bytes()).part(0, usize::from(*len)))
            }
            Self::Kept(fragment) => Ok(Source::from(&fragment[..])),
            Self::User(bytes) => Ok(*bytes),
            Self::UserBlocks(blocks) => Err(*blocks),
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.bytes().map_or_else(Blocks::len, Source::len)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fate {
    Unsent,
    InFlight,
    /// Known or presumed lost, and due to go again.
    Lost,
    /// The peer has it, behind a gap or waiting for the program's thread.
    Arrived,
}

#[derive(Debug)]
pub(crate) struct Outgoing {
    pub body: PackedBody,
    pub content: Content,
    /// Unknown until the first pass over the payload.
    pub crc: Option<u32>,
    /// Of its latest transmission.
    pub stamp: Stamp,
    pub fate: Fate,
    /// Losses while it was the lane's oldest, which count against the retry limit.
    pub retries: u32,
    /// It was the lane's oldest when it last went, so it cannot have come ahead of its turn.
    pub went_first: bool,
    pub losses: u8,
    /// Whether it has gone more than once, by any fault or none.
    pub repeated: bool,
    /// Whether it last went as an offer.
    pub offered: bool,
    /// The peer has asked for a put of it, which has yet to end.
    pub being_put: bool,
    /// That offer failed, and it is not yet known whether the link or the program was at fault.
    pub awaits_verdict: bool,
    /// What lets the peer get it.
    pub registration: Option<Registered>,
}

impl Outgoing {
    /// An RDMA fragment is retried on its rail, then on another, then by copying.
    pub const LOSSES_BEFORE_DETOUR: u8 = 2;
    pub const LOSSES_BEFORE_COPYING: u8 = 3;

    #[inline]
    pub const fn new(body: PackedBody, content: Content, crc: Option<u32>) -> Self {
        Self {
            body,
            content,
            crc,
            stamp: Stamp { rail: 0, number: 0 },
            fate: Fate::Unsent,
            retries: 0,
            went_first: false,
            losses: 0,
            repeated: false,
            offered: false,
            awaits_verdict: false,
            being_put: false,
            registration: None,
        }
    }
}

/// What a STATUS frame says of one lane.
pub(crate) struct Report<'a> {
    pub ack: u32,
    pub arrived: Option<&'a Bitmap>,
    /// Frames that are neither lost nor arrived yet.
    pub fetching: Option<&'a Bitmap>,
    /// The latest number that the peer has seen on each rail, as far as it says.
    pub seen: &'a [u32],
    /// Early frames that are missing may have been turned away.
    pub crowded: bool,
}

#[derive(Debug)]
pub(crate) struct Outbound {
    /// Unacknowledged frames in order. The first `transmitted` have been on a rail.
    frames: VecDeque<Outgoing>,
    first: u32,
    transmitted: usize,
    lost: usize,
}

impl Outbound {
    pub fn new(first: u32) -> Self {
        Self {
            frames: VecDeque::new(),
            first,
            transmitted: 0,
            lost: 0,
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.frames.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.frames.is_empty()
    }

    /// The oldest unacknowledged sequence number.
    #[inline]
    pub fn first(&self) -> u32 {
        self.first
    }

    #[inline]
    pub fn sequence_at(&self, index: usize) -> u32 {
        self.first.wrapping_add(index as u32)
    }

    #[inline]
    pub fn next_sequence(&self) -> u32 {
        self.sequence_at(self.frames.len())
    }

    pub fn transmitted(&self) -> impl Iterator<Item = &Outgoing> {
        self.frames.range(..self.transmitted)
    }

    #[inline]
    pub fn frame(&mut self, index: usize) -> &mut Outgoing {
        &mut self.frames[index]
    }

    /// The frame with this sequence number, if it has gone and is unacknowledged.
    pub fn find(&mut self, sequence: u32) -> Option<&mut Outgoing> {
        let index = sequence.wrapping_sub(self.first) as usize;
        (self.frames.get_mut(index)).filter(|_| index < self.transmitted)
    }

    /// Whether a new frame would be the next to go.
    #[inline]
    pub fn is_clear(&self, window: usize) -> bool {
        self.transmitted == self.frames.len() && self.transmitted < window
    }

    /// Whether any frame waits to go, for the first time or again.
    #[inline]
    pub fn has_work(&self) -> bool {
        self.lost > 0 || self.transmitted < self.frames.len()
    }

    pub fn shrink(&mut self) {
        self.frames.shrink_to_fit();
    }

    /// Queues a frame, and returns its sequence number.
    #[inline]
    pub fn push(&mut self, frame: Outgoing) -> u32 {
        let sequence = self.next_sequence();
        self.frames.push_back(frame);
        sequence
    }

    /// Records a frame that has gone out while the lane [was clear](Self::is_clear).
    #[inline(always)]
    pub fn push_in_flight(&mut self, body: PackedBody, content: Content, crc: u32, stamp: Stamp) {
        // It is filled in where it stays. Building it elsewhere would read back bytes just written,
        // and so wait for the transport's stores to reach the other core.
        let went_first = self.frames.is_empty();
        (self.frames).push_back(const { Outgoing::new(PackedBody::BLANK, Content::EMPTY, None) });
        self.transmitted += 1;
        if let Some(frame) = self.frames.back_mut() {
            // There is nothing to drop.
            std::mem::forget(std::mem::replace(&mut frame.content, content));
            (frame.body, frame.crc, frame.stamp) = (body, Some(crc), stamp);
            (frame.fate, frame.went_first) = (Fate::InFlight, went_first);
        }
    }

    /// The first lost frame from `from` on.
    #[inline]
    pub fn next_lost(&self, from: usize) -> Option<usize> {
        if self.lost == 0 {
            return None;
        }
        (from..self.transmitted).find(|&index| self.frames[index].fate == Fate::Lost)
    }

    /// The first frame that never went, if the window lets it.
    #[inline]
    pub fn next_unsent(&self, window: usize) -> Option<usize> {
        (self.transmitted < self.frames.len().min(window)).then_some(self.transmitted)
    }

    #[inline]
    pub fn on_transmitted(&mut self, index: usize, stamp: Stamp) {
        let frame = &mut self.frames[index];
        match frame.fate {
            Fate::Lost => self.lost -= 1,
            _ => self.transmitted += 1,
        }
        frame.fate = Fate::InFlight;
        frame.stamp = stamp;
        frame.went_first = index == 0;
    }

    /// How many frames `ack` newly acknowledges.
    #[inline]
    pub fn newly_acknowledged(&self, ack: u32) -> Result<usize, Violation> {
        if !is_after(ack, self.first) {
            return Ok(0);
        }
        let count = ack.wrapping_sub(self.first) as usize;
        if count > self.transmitted {
            return Err(Violation::AckOfUnsent);
        }
        Ok(count)
    }

    /// Removes the oldest frame.
    #[inline(always)]
    pub fn pop(&mut self) -> Option<Outgoing> {
        let frame = self.frames.pop_front()?;
        self.first = self.first.wrapping_add(1);
        self.transmitted -= usize::from(frame.fate != Fate::Unsent);
        self.lost -= usize::from(frame.fate == Fate::Lost);
        Some(frame)
    }

    /// Learns from a report whose acknowledgement has been applied. A frame is lost if the peer
    /// lacks it and has seen it, or a later one, on its rail. A resend gets a new stamp, so a
    /// report that is repeated or stale changes nothing.
    ///
    /// `changed` is given each frame that leaves flight.
    #[inline]
    pub fn apply(&mut self, report: &Report<'_>, mut changed: impl FnMut(&mut Outgoing)) {
        let skipped = self.first.wrapping_sub(report.ack) as usize;
        for (index, frame) in self.frames.range_mut(..self.transmitted).enumerate() {
            let seen = report.seen.get(usize::from(frame.stamp.rail));
            let passed = seen.is_some_and(|&seen| !is_after(frame.stamp.number, seen));
            let arrived = report.arrived.is_some_and(|map| map.get(skipped + index));
            let passed = passed && !report.fetching.is_some_and(|map| map.get(skipped + index));
            match frame.fate {
                Fate::InFlight if arrived || passed => {
                    frame.fate = if arrived { Fate::Arrived } else { Fate::Lost };
                    self.lost += usize::from(!arrived);
                    changed(frame);
                }
                Fate::Lost if arrived => {
                    frame.fate = Fate::Arrived;
                    self.lost -= 1;
                }
                // With one rail and no gaps, all behind a frame on its first trip are on theirs.
                Fate::InFlight if report.arrived.is_none() && seen.is_some() && !frame.repeated => {
                    return;
                }
                _ => {}
            }
        }
    }

    /// Presumes lost all that is in flight on `rail`, and gives each to `recalled`.
    pub fn recall(&mut self, rail: u8, mut recalled: impl FnMut(&Outgoing)) {
        for frame in self.frames.range_mut(..self.transmitted) {
            if frame.fate == Fate::InFlight && frame.stamp.rail == rail {
                frame.fate = Fate::Lost;
                frame.body = frame.body.resent(true);
                self.lost += 1;
                recalled(frame);
            }
        }
    }
}
