//! The reliable channel to one peer. It lies above the rails, and outlives any of them.
//!
//! It has two lanes, each with its own sequence numbers. The message lane carries all that MPI
//! orders, and its payloads are private copies, so the repair thread can always finish it. The
//! bulk lane carries rendezvous data between users' buffers, which that thread must not touch. A
//! fragment that waits for the program therefore never holds up a message.

mod inbound;
mod outbound;
mod timer;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use intact_bml::{Endpoint, Rails, Stamp};
use intact_btl::{Card, Identity, PeerId, RawHeader};
use intact_mem::{Fragment, Handle};

pub(crate) use inbound::{Inbound, Place};
pub(crate) use outbound::{Content, Fate, INLINE, Outbound, Outgoing, Report};
pub(crate) use timer::Timer;

use crate::credit::{Allowance, Budget, Grant};
use crate::request::Send;
use crate::wire::{Header, PackedBody, Seal, first_number};
use crate::{Cause, Completion, Config, Envelope, Error, PeerError, SendBuffer};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Lane {
    Messages,
    Bulk,
}

/// A verified frame that waits for its turn.
#[derive(Debug)]
pub(crate) struct Held {
    pub body: PackedBody,
    pub crc: u32,
    pub bytes: Fragment,
}

/// A receive, and the message whose resend it waits for.
#[derive(Debug)]
pub(crate) struct Bound {
    /// `None` if it had yet to be posted.
    pub receive: Option<Handle>,
    pub envelope: Envelope,
    pub len: usize,
}

/// A bulk frame that came ahead of its turn, or while the program was away.
#[derive(Debug)]
pub(crate) enum Parked {
    Held(Held),
    /// Its `len` bytes are in the receive buffer already.
    Placed {
        body: PackedBody,
        len: usize,
    },
    /// It is part of a head start that no receive wanted.
    Discarded,
    /// It was offered, and this RDMA fragment is getting it.
    Fetching(Handle),
}

/// A channel's RDMA fragments.
#[derive(Debug, Default)]
pub(crate) struct Rdma {
    pub fragments: usize,
    /// Those that wait for this process to act.
    pub ready: VecDeque<Handle>,
    /// How many let a device or the peer reach a user's buffer.
    pub exposed: usize,
    /// The ends of abandoned requests, which the program must not learn while any is exposed.
    pub withheld: Vec<Completion>,
    /// For how many more reviews this process, having failed at RDMA, asks for copies.
    pub paused_reviews: u8,
    pub peer_is_copying: bool,
    /// Bytes fetched since the last STATUS that a fetch asked for.
    pub unreported: usize,
}

/// What the next STATUS frames must do.
#[derive(Debug, Default)]
pub(crate) struct Replies {
    /// A frame has come that nothing has acknowledged.
    pub message_owed: bool,
    pub bulk_owed: bool,
    /// It was owed at the last tick already, so no traffic is coming to carry it.
    pub aged: bool,
    pub due: bool,
    /// Rails on which the peer probed.
    pub answer_on: Rails,
    pub probe_on: Rails,
    /// Acknowledgements go back the way that frames last came, which is likely to work.
    pub last_heard_on: u8,
    /// DATA was turned away, and the peer should not resend it yet.
    pub busy: bool,
}

impl Replies {
    #[inline]
    pub fn any_due(&self) -> bool {
        self.due || !self.answer_on.is_empty() || !self.probe_on.is_empty()
    }
}

/// The fields that every outgoing header shares.
#[derive(Clone, Copy)]
pub(crate) struct Letterhead {
    seal: Seal,
    ack: u32,
    credit: u32,
}

impl Letterhead {
    #[inline(always)]
    pub fn seal(
        self,
        sequence: u32,
        body: PackedBody,
        stamp: Stamp,
        payload_crc: u32,
        payload_len: usize,
    ) -> RawHeader {
        let header = Header {
            payload_crc,
            sequence,
            ack: self.ack,
            credit: self.credit,
            stamp,
            body,
        };
        self.seal.close(header, payload_len)
    }
}

#[derive(Debug)]
pub(crate) struct Channel {
    pub peer: PeerId,
    pub identity: Identity,
    pub peer_injects_faults: bool,
    pub endpoint: Endpoint,
    /// Names the path in errors, if no rail could be made.
    pub last_transport_tried: &'static str,
    /// Set once the peer has closed or failed.
    pub ended: Option<Arc<PeerError>>,
    /// The program has disconnected from the peer, and does not mind its end.
    pub released: bool,
    outgoing_seal: Seal,
    pub incoming_seal: Seal,

    pub messages_out: Outbound,
    pub bulk_out: Outbound,
    pub allowance: Allowance,
    /// Messages shorter than this go eagerly. It is 0 once the channel has ended.
    pub eager_below: usize,
    /// Sends that have yet to take their place on the message lane, in order.
    pub waiting: VecDeque<Handle>,
    /// Sends with bytes for the bulk lane.
    pub streaming: VecDeque<Handle>,
    pub bulk_bytes: usize,
    pub bytes_since_ack_wanted: usize,
    /// Whether the peer had posted its last rendezvous receive in time.
    pub expects_us: bool,
    /// Bytes that announced sends may send before they are cleared, and so perhaps in vain.
    pub head_starts: u64,
    pub peer_is_busy: bool,
    pub close_sent: bool,

    pub messages_in: Inbound<Held>,
    pub bulk_in: Inbound<Parked>,
    pub grant: Grant,
    /// The receive that took the next message, whose payload has yet to arrive whole.
    pub bound: Option<Bound>,
    /// Its messages that are announced and wait for a receive.
    pub announcements: usize,

    pub rdma: Rdma,
    /// Its share of the engine's pools.
    pub copied_bytes: usize,
    pub held_bytes: usize,
    pub replies: Replies,
    pub timer: Timer,
    /// How long every rail has been down, since a frame last came.
    pub dark_for: Duration,
    /// Whether it is on the engine's list to flush, and on its list to tick.
    pub listed: bool,
    pub timed: bool,
}

impl Channel {
    pub fn new(peer: PeerId, own: &Card, other: &Card, budget: &mut Budget) -> Self {
        let (ours, theirs) = (first_number(own.token), first_number(other.token));
        Self {
            peer,
            identity: other.identity.clone(),
            peer_injects_faults: other.injects_faults,
            endpoint: Endpoint::new(ours, theirs),
            last_transport_tried: "any transport",
            ended: None,
            released: false,
            outgoing_seal: Seal::new(own.token, other.token),
            incoming_seal: Seal::new(other.token, own.token),
            messages_out: Outbound::new(ours),
            bulk_out: Outbound::new(ours),
            allowance: Allowance::new(ours, other.first_credit),
            eager_below: 0,
            waiting: VecDeque::new(),
            streaming: VecDeque::new(),
            bulk_bytes: 0,
            bytes_since_ack_wanted: 0,
            expects_us: true,
            head_starts: 0,
            peer_is_busy: false,
            close_sent: false,
            messages_in: Inbound::new(theirs),
            bulk_in: Inbound::new(theirs),
            grant: budget.admit(theirs),
            announcements: 0,
            bound: None,
            rdma: Rdma::default(),
            copied_bytes: 0,
            held_bytes: 0,
            replies: Replies::default(),
            timer: Timer::default(),
            dark_for: Duration::ZERO,
            listed: false,
            timed: false,
        }
    }

    /// Sets the eager limit, once the rails are known.
    pub fn on_connected(&mut self, config: &Config) {
        let usual = self.endpoint.tuning(self.endpoint.quickest()).eager_limit;
        let limit = config.eager_limit.unwrap_or(usual);
        self.eager_below = limit.min(self.endpoint.max_payload()) + 1;
    }

    /// The size of a send's next fragment. Short messages are cut finer, so that both ends work at
    /// once, unless the receiver has enough to do already. So are those that need packing too.
    #[inline]
    pub fn fragment_size<D>(&self, send: &Send<D>, config: &Config) -> usize {
        let tuning = self.endpoint.tuning(self.endpoint.quickest());
        let share = match send.buffer {
            SendBuffer::Contiguous(bytes) => bytes.len().max(self.bulk_bytes) / 4,
            SendBuffer::Gapped(_, length) => usize::try_from(length / 8).unwrap_or(usize::MAX),
        };
        let usual = (share & !1023)
            .min(tuning.max_fragment)
            .max(tuning.min_fragment);
        let rdma = self.endpoint.rdma_tuning(self.endpoint.quickest());
        let usual = rdma
            .filter(|_| send.rdma.is_some())
            .map_or(usual, |rdma| rdma.fragment);
        (config.fragment_size.unwrap_or(usual).max(64)).min(self.endpoint.max_payload())
    }

    #[inline]
    pub fn lane(&mut self, lane: Lane) -> &mut Outbound {
        match lane {
            Lane::Messages => &mut self.messages_out,
            Lane::Bulk => &mut self.bulk_out,
        }
    }

    /// For a frame that is about to leave. Call [`Channel::on_frame_left`] if it does.
    #[inline(always)]
    pub fn letterhead(&self) -> Letterhead {
        Letterhead {
            seal: self.outgoing_seal,
            ack: self.messages_in.next(),
            credit: self.grant.limit(),
        }
    }

    #[inline(always)]
    pub fn on_frame_left(&mut self) {
        self.grant.on_advertised();
        self.replies.message_owed = false;
        self.replies.aged &= self.replies.bulk_owed;
    }

    /// A queued frame has left.
    #[inline]
    pub fn on_transmitted(&mut self, lane: Lane, index: usize, stamp: Stamp) {
        self.lane(lane).on_transmitted(index, stamp);
        if lane == Lane::Bulk {
            let len = self.bulk_out.frame(index).content.len();
            self.endpoint.on_launched(stamp.rail, len);
        }
        self.on_frame_left();
    }

    /// Whether a fragment that counts for `weight` bytes asks for an acknowledgement. Each rail's
    /// speed is measured by these, so they come several times a `window`.
    #[inline]
    pub fn is_ack_due(&self, weight: usize, window: usize) -> bool {
        self.bytes_since_ack_wanted + weight >= window / 8
    }

    /// That fragment has left.
    #[inline]
    pub fn on_weighed(&mut self, weight: usize, wanted_ack: bool) {
        let since = self.bytes_since_ack_wanted + weight;
        self.bytes_since_ack_wanted = if wanted_ack { 0 } else { since };
    }

    /// Whether either end has failed at RDMA lately.
    pub fn is_copying(&self) -> bool {
        self.rdma.paused_reviews > 0 || self.rdma.peer_is_copying
    }

    /// Whether the peer has failed, as against closing in good order.
    pub fn has_failed(&self) -> bool {
        (self.ended.as_ref()).is_some_and(|error| error.cause != Cause::Closed)
    }

    pub fn has_unacknowledged(&self) -> bool {
        !self.messages_out.is_empty() || !self.bulk_out.is_empty()
    }

    /// The rails that are up and have frames in flight.
    pub fn rails_in_use(&self) -> Rails {
        (self
            .messages_out
            .transmitted()
            .chain(self.bulk_out.transmitted()))
        .filter(|frame| frame.fate == Fate::InFlight)
        .map(|frame| frame.stamp.rail)
        .filter(|&rail| self.endpoint.carrying().contains(rail))
        .collect()
    }

    /// The error for operations on a channel that has ended.
    #[inline(always)]
    pub fn end_error(&self) -> Option<Error> {
        self.ended.clone().map(Error::Peer)
    }

    /// An error that names both ends and the path.
    #[cold]
    pub fn blame(&self, local: &Identity, cause: Cause) -> Arc<PeerError> {
        let rails: Vec<_> = (self.endpoint.report().map(|rail| rail.to_string())).collect();
        Arc::new(PeerError {
            local: local.clone(),
            remote: self.identity.clone(),
            path: if rails.is_empty() {
                self.last_transport_tried.to_owned()
            } else {
                rails.join(", ")
            },
            cause,
        })
    }
}
