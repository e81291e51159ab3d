//! What an engine has done.

/// Running totals.
#[derive(Clone, Debug)]
pub struct Counters {
    /// Bytes of messages received whose CRC was right.
    pub verified_bytes: u64,
    /// Bytes of messages sent, without resends.
    pub sent_bytes: u64,
    /// Those of the verified bytes that came by put or get.
    pub rdma_bytes: u64,
    /// Fragments that came by put or get, the damaged ones too.
    pub rdma_fragments: u64,
    recoveries: [u64; Recovery::ALL.len()],
}

impl Default for Counters {
    fn default() -> Self {
        Self {
            verified_bytes: 0,
            sent_bytes: 0,
            rdma_bytes: 0,
            rdma_fragments: 0,
            recoveries: [0; Recovery::ALL.len()],
        }
    }
}

impl Counters {
    /// How often the engine took a recovery branch.
    pub fn count(&self, recovery: Recovery) -> u64 {
        self.recoveries[recovery as usize]
    }

    /// Frames that failed a CRC.
    pub fn damaged(&self) -> u64 {
        self.count(Recovery::DamagedHeader)
            + self.count(Recovery::DamagedPayload)
            + self.count(Recovery::DamagedStatus)
            + self.count(Recovery::DamagedRdma)
    }

    #[cold]
    pub(crate) fn mark(&mut self, recovery: Recovery) {
        self.recoveries[recovery as usize] += 1;
    }
}

macro_rules! recoveries {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// The branches off the fast path. The simulator fails unless it reaches every one.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum Recovery {
            $($(#[$doc])* $name,)*
        }

        impl Recovery {
            /// Every branch.
            pub const ALL: &[Self] = &[$(Self::$name,)*];
        }
    };
}

recoveries! {
    /// A header failed its CRC.
    DamagedHeader,
    /// A sequenced frame's payload failed its CRC.
    DamagedPayload,
    /// A STATUS frame's payload failed its CRC.
    DamagedStatus,
    /// A rail's counter skipped.
    Gap,
    /// A frame came again and was discarded.
    Duplicate,
    /// A frame was held until its turn.
    Held,
    /// A frame that could not be held was turned away.
    Refused,
    /// A fragment went to its place ahead of its turn.
    PlacedEarly,
    /// A receive stayed bound to a message whose payload was damaged.
    Bound,
    /// A frame was sent again.
    Resent,
    /// A frame that was sent again arrived, and no earlier copy had.
    Repaired,
    /// An acknowledgement was overdue, so the peer was probed.
    Timeout,
    /// A silent peer was asked whether it is there.
    KeepAlive,
    /// An eager message waited for room on its rail or in the window.
    Backlogged,
    /// A send waited for room for its copy.
    CopyPoolFull,
    /// A sender asked for credit.
    CreditDemanded,
    /// A small message was announced for lack of credit.
    CreditRefused,
    /// A head start was discarded because no receive was posted.
    HeadStartDiscarded,
    /// The repair thread matched a message and left the copy to the program's thread.
    Deferred,
    /// A send buffer changed in flight.
    BufferChanged,
    /// A fragment that came by put or get failed its CRC.
    DamagedRdma,
    /// A put or get did not finish.
    RdmaFailed,
    /// A rail was fenced against what was left of a failed put.
    RdmaFenced,
    /// Memory could not be registered, or the system forbids put and get.
    RdmaUnavailable,
    /// A fragment that kept failing as RDMA was copied.
    RdmaFellBack,
    /// Requests ended only after their buffers were out of RDMA's reach.
    RdmaWithheld,
    /// A transport reported a rail down.
    RailDown,
    /// Frames were recalled from a silent rail.
    RailSilent,
    /// A rail was taken out for damage.
    RailDamaging,
    /// A rail was put back.
    RailRestored,
    /// A frame passed the retry limit.
    RetryLimit,
    /// A peer took probes and never answered.
    Unanswered,
    /// No rail to a peer worked for too long.
    Unreachable,
    /// A peer's process ended without closing.
    PeerGone,
    /// A peer said that it had given up.
    PeerGaveUp,
    /// A peer's process ended while only the acknowledgement of our CLOSE was missing.
    LastAckLost,
}
