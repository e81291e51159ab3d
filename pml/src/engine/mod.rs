//! The engine: one process's end of every channel.
//!
//! A message goes through `eager` or `send`, `transmit`, then at its receiver `arrival`, `bulk` and
//! `receive`, and back through `acknowledge`. `rdma` moves fragments without frames, and `express`
//! and `stream` are the short ways for a small receive and for fragments when all goes well.
//! `timers` and `teardown` handle what goes wrong.

mod acknowledge;
mod arrival;
mod bulk;
mod dump;
mod eager;
mod express;
mod inspect;
mod peers;
mod rdma;
mod receive;
mod segments;
mod send;
mod stream;
mod teardown;
mod timers;
mod transmit;

use std::collections::VecDeque;
use std::sync::Arc;

use intact_bml::{Bml, Registered};
use intact_btl::{Card, Flow, Frame, Identity, PeerId, Time, Transport};
use intact_crc::{Algorithm, Checksum};
use intact_mem::{FragmentPool, FreeList, Handle};
use rustc_hash::FxHashMap;

pub use inspect::{RailTraffic, Usage};
use peers::Peers;
pub(crate) use rdma::Direction;
use rdma::RdmaFragment;

use crate::channel::Channel;
use crate::credit::Budget;
use crate::matching::{PostedReceives, UnexpectedMessages};
use crate::request::{Receive, Send, Transfer, Unexpected};
use crate::warmth::LastBuffer;
use crate::wire::{PackedBody, WINDOW};
use crate::{Completion, Config, Counters, Datatype, Journal, PeerError};

/// Sends and receives checked messages over transports of type `T`, with datatypes of type `D`.
#[derive(Debug)]
pub struct Engine<T, D> {
    bml: Bml<T>,
    peers: Peers,
    core: Core<D>,
}

/// All that channels share. It is apart from the transports and the channels so that a frame can
/// be handled while its transport lends it.
#[derive(Debug)]
struct Core<D> {
    config: Config,
    card: Card,
    checksum: Checksum,
    control_checksum: Checksum,
    /// One less than a power of two: a lane asks for an acknowledgement each time that so many
    /// more frames are in flight.
    ack_mask: usize,

    sends: FreeList<Send<D>>,
    receives: FreeList<Receive<D>>,
    completions: VecDeque<Completion>,
    posted: PostedReceives,
    unexpected: FreeList<Unexpected>,
    unexpected_index: UnexpectedMessages,
    announcements: usize,
    /// By peer and by that peer's handle.
    transfers: FxHashMap<(PeerId, Handle), Transfer>,
    /// Receives and their unexpected messages, matched while the program was away.
    deferred: VecDeque<(Handle, Handle)>,

    rdma: FreeList<RdmaFragment>,
    /// Registrations given up while a transport was lending a frame. The next flush releases them.
    to_release: Vec<Registered>,

    budget: Budget,
    unexpected_pool: FragmentPool,
    copy_pool: FragmentPool,
    hold_pool: FragmentPool,
    /// Where a payload is verified before a datatype sees it.
    scratch: Vec<u8>,
    last_sent: LastBuffer,
    last_received: LastBuffer,

    /// Channels with something to send, and those with a timer running.
    to_flush: Vec<PeerId>,
    to_tick: Vec<PeerId>,
    /// Set by a frame whose effect should not wait for the frames behind it.
    flow: Flow,
    /// A peer has probed a rail that stands by, so it doubts the one in use.
    doubted: bool,
    /// The repair thread has the engine: users' buffers and datatypes are out of bounds.
    away: bool,
    closing: bool,
    now: Time,
    last_review: Time,

    /// The failures that end wildcard receives.
    failures: Vec<(PeerId, Arc<PeerError>)>,
    /// The first failure that may have lost a message whose send had completed.
    undelivered: Option<Arc<PeerError>>,
    closed_peers: usize,
    counters: Counters,
    journal: Box<Journal>,
}

impl<T: Transport, D: Datatype> Engine<T, D> {
    /// An engine for the process `identity`. `token` must be random.
    pub fn new(mut config: Config, identity: Identity, token: u64, transports: Vec<T>) -> Self {
        config.window = config.window.clamp(1, WINDOW);
        let budget = Budget::new(config.memory_budget, config.job_size);
        let mut card = Card {
            identity,
            token,
            checksum: config.checksum.name().to_owned(),
            first_credit: budget.first_credit(),
            injects_faults: config.injects_faults,
            addresses: Vec::new(),
        };
        let bml = Bml::new(transports, &mut card);
        let core = Core {
            card,
            checksum: Checksum::new(config.checksum),
            control_checksum: Checksum::new(Algorithm::Crc32c),
            ack_mask: (config.window / 4).next_power_of_two() - 1,
            sends: FreeList::new(config.max_requests),
            receives: FreeList::new(config.max_requests),
            completions: VecDeque::new(),
            posted: PostedReceives::default(),
            unexpected: FreeList::new(usize::MAX),
            unexpected_index: UnexpectedMessages::default(),
            announcements: 0,
            transfers: FxHashMap::default(),
            deferred: VecDeque::new(),
            rdma: FreeList::new(usize::MAX),
            to_release: Vec::new(),
            budget,
            unexpected_pool: FragmentPool::new(config.memory_budget),
            copy_pool: FragmentPool::new(config.copy_pool),
            hold_pool: FragmentPool::new(config.hold_pool),
            scratch: Vec::new(),
            last_sent: LastBuffer::default(),
            last_received: LastBuffer::default(),
            to_flush: Vec::new(),
            to_tick: Vec::new(),
            flow: Flow::Continue,
            doubted: false,
            away: false,
            closing: false,
            now: Time::ZERO,
            last_review: Time::ZERO,
            failures: Vec::new(),
            undelivered: None,
            closed_peers: 0,
            counters: Counters::default(),
            journal: Box::default(),
            config,
        };
        Self {
            bml,
            peers: Peers::default(),
            core,
        }
    }

    /// Takes in the frames that have come and sends what can go. Returns whether anything moved.
    #[inline]
    pub fn progress(&mut self) -> bool {
        let Self { bml, peers, core } = self;
        let mut moved = bml.poll(&mut inlined(
            #[inline(always)]
            |frame| match peers.channel(frame.rail.peer) {
                Some(channel) => core.on_frame(channel, frame),
                None => Flow::Continue,
            },
        ));
        if !self.core.rdma.is_empty() && !self.core.away {
            moved |= self.collect_rdma();
        }
        if !self.core.to_flush.is_empty() {
            moved |= self.flush_all();
        }
        if !self.core.deferred.is_empty() && !self.core.away {
            self.deliver_deferred();
            moved = true;
        }
        moved
    }

    /// Reads from every link. Polls that stop early can leave one unread for long on a crowded host,
    /// and an answer on another rail meanwhile would tell its peer that it is silent.
    #[cold]
    fn catch_up(&mut self) {
        let Self { bml, peers, core } = self;
        let mut deliver: &mut dyn FnMut(Frame<'_>) -> Flow = &mut |frame| {
            if let Some(channel) = peers.channel(frame.rail.peer) {
                core.on_frame(channel, frame);
            }
            Flow::Continue
        };
        bml.poll(&mut deliver);
        core.doubted = false;
    }

    /// Does what [`Engine::tick`] and [`Engine::progress`] do, as far as it can without touching a
    /// user's buffer or datatype. This is for the repair thread.
    pub fn repair(&mut self, now: Time) -> bool {
        self.core.away = true;
        let mut moved = self.progress();
        self.tick(now);
        moved |= self.progress();
        self.core.away = false;
        moved
    }

    /// The next operation that has ended.
    #[inline]
    pub fn next_completion(&mut self) -> Option<Completion> {
        self.core.completions.pop_front()
    }

    /// Whether [`Engine::next_completion`] has one.
    #[inline]
    pub fn has_completion(&self) -> bool {
        !self.core.completions.is_empty()
    }
}

/// Stable Rust takes an attribute on a closure only where that is a whole argument.
#[inline(always)]
fn inlined<F: FnMut(Frame<'_>) -> Flow>(deliver: F) -> F {
    deliver
}

impl<D> Core<D> {
    /// The protocol's own payloads are checked whatever the setting.
    #[inline]
    fn checksum_for(&self, body: PackedBody) -> &Checksum {
        if body.carries_data() {
            &self.checksum
        } else {
            &self.control_checksum
        }
    }

    #[inline]
    fn schedule_flush(&mut self, channel: &mut Channel) {
        if !channel.listed {
            channel.listed = true;
            self.to_flush.push(channel.peer);
        }
    }

    #[inline]
    fn schedule_ticks(&mut self, channel: &mut Channel) {
        if !channel.timed {
            channel.timed = true;
            self.to_tick.push(channel.peer);
        }
    }

    /// Sends STATUS as soon as this poll ends.
    #[inline]
    fn schedule_status(&mut self, channel: &mut Channel) {
        channel.replies.due = true;
        self.schedule_flush(channel);
    }

    /// With no receive left to match, further frames would only become unexpected messages: the
    /// program should run first, and post its next.
    #[inline(always)]
    fn complete(&mut self, completion: Completion) {
        self.completions.push_back(completion);
        if self.posted.is_empty() {
            self.flow = Flow::Stop;
        }
    }
}
