//! What both ends have: an engine for the bytes, and a link for a few words about them.
//!
//! Between syncs both sleep on the link. The engine is driven only during one.

use std::net::IpAddr;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::buffer::Buffer;
use crate::operations::Operations;
use crate::start::add_peer;
use crate::start::link::{self, Link, LinkError, Message};
use crate::{Error, ErrorKind, Job, Node, Result, Settings};

pub const SERVER: u32 = 0;
pub const CLIENT: u32 = 1;

/// How long a wait spins after the engine last moved. Then it naps, for longer as the silence lasts.
const SPIN: Duration = Duration::from_micros(100);
const SILENCE_PER_NAP: u32 = 8;
const LONGEST_NAP: Duration = Duration::from_millis(10);
const POLLS_PER_TURN: usize = 32;
/// How long the other end gets to acknowledge a parting.
const PARTING_GRACE: Duration = Duration::from_millis(250);
const MAX_REASON_CHARS: usize = 1000;

/// The link's version covers this layout.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Word {
    Hello {
        token: Vec<u8>,
        card: Vec<u8>,
    },
    Welcome {
        card: Vec<u8>,
    },
    /// The server's last word, in place of any other.
    Dismissed(Dismissal, String),
    /// Asks for an offer of the latest version.
    Open,
    /// Its key is good until `Close`.
    Offer {
        version: u64,
        key: Vec<u8>,
    },
    Close,
    Goodbye,
    Totals(Vec<u8>),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Dismissal {
    Token,
    Full,
    Setting,
    Stalled,
    Stopping,
    Failed,
}

/// Why a connection cannot go on.
#[derive(Debug)]
pub enum Trouble {
    Link(LinkError),
    /// No byte has moved for this long.
    Stalled(Duration),
    Dismissed(Dismissal, String),
    Engine(Error),
}

impl Trouble {
    pub const OUT_OF_TURN: Self = Self::Link(LinkError::Foreign);
}

impl From<LinkError> for Trouble {
    fn from(error: LinkError) -> Self {
        Self::Link(error)
    }
}

impl From<Error> for Trouble {
    fn from(error: Error) -> Self {
        Self::Engine(error)
    }
}

/// This never waits, so a client that does not read costs nothing.
pub fn dismiss(link: &Link, why: Dismissal, reason: &str) {
    let word = Word::Dismissed(why, reason.chars().take(MAX_REASON_CHARS).collect());
    _ = link.send(&Message::Mirror(word), Instant::now());
}

pub fn word_of(message: Message) -> Result<Word, Trouble> {
    let (why, reason) = match message {
        Message::Mirror(Word::Dismissed(why, reason)) => (why, reason),
        Message::Refused(_, reason) => (Dismissal::Failed, reason),
        Message::Mirror(word) => return Ok(word),
        _ => return Err(Trouble::OUT_OF_TURN),
    };
    let reason = reason.replace(char::is_control, " ");
    Err(Trouble::Dismissed(why, reason))
}

/// Starts one end's engine. A link over loopback keeps the engine's TCP listeners there too.
pub fn start_node(mut settings: Settings, rank: u32, own_end: IpAddr) -> Result<Node> {
    if own_end.to_canonical().is_loopback() {
        (settings.set("tcp_if_include", "127.0.0.0/8,::1")?).set("tcp_if_exclude", "none")?;
    }
    Job::builder(2).settings(settings).start_node(rank as usize)
}

pub struct Connection {
    pub operations: Operations,
    pub link: Link,
    /// What the engine is reading or filling. Declared after it, so as to outlive it.
    pub lent: Option<Buffer>,
}

impl Connection {
    pub fn new(node: Node, link: Link) -> Self {
        Self {
            operations: Operations::new(node),
            link,
            lent: None,
        }
    }

    pub fn node(&self) -> &Node {
        self.operations.node()
    }

    pub fn timeout(&self) -> Duration {
        self.node().settings().peer_timeout
    }

    /// Makes the other end known to the engine by its card.
    pub fn meet(&self, theirs: &[u8]) -> Result<()> {
        let mut cards = [self.node().card(), theirs];
        cards.rotate_left(self.node().place().rank as usize);
        let engine = &mut self.node().lock().engine;
        ((0..).zip(cards)).try_for_each(|(rank, card)| add_peer(engine, rank, card))
    }

    pub fn say(&self, word: Word) -> Result<(), Trouble> {
        let deadline = Instant::now() + self.timeout();
        Ok(self.link.send(&Message::Mirror(word), deadline)?)
    }

    pub fn try_hear(&mut self) -> Result<Option<Word>, Trouble> {
        self.link.try_receive()?.map(word_of).transpose()
    }

    /// Drives the engine until `is_done`, which gives `None`, or until the other end says a word.
    pub fn drive(
        &mut self,
        mut is_done: impl FnMut(&Operations) -> bool,
    ) -> Result<Option<Word>, Trouble> {
        let mut moved_at = Instant::now();
        // Probes and acknowledgements also come from a peer whose program is stuck.
        let (mut bytes, mut bytes_moved_at) = (self.bytes_moved(), moved_at);
        loop {
            let moved = (0..POLLS_PER_TURN).any(|_| self.operations.progress());
            if is_done(&self.operations) {
                return Ok(None);
            }
            let now = Instant::now();
            if moved {
                moved_at = now;
            } else if let Some(word) = self.try_hear()? {
                return Ok(Some(word));
            } else if let Some(failure) = self.node().lock().engine.first_failure() {
                return Err(Error::from_engine(failure).into());
            }
            if bytes != self.bytes_moved() {
                (bytes, bytes_moved_at, moved_at) = (self.bytes_moved(), now, now);
            } else if now - bytes_moved_at > self.timeout() {
                return Err(Trouble::Stalled(self.timeout()));
            }
            if now - moved_at > SPIN {
                let nap = ((now - moved_at) / SILENCE_PER_NAP).min(LONGEST_NAP);
                _ = link::wait(&mut [self.link.readable()], Some(now + nap));
            }
        }
    }

    fn bytes_moved(&self) -> u64 {
        let driver = self.node().lock();
        let counters = driver.engine.counters();
        counters.sent_bytes.wrapping_add(counters.verified_bytes)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        // SAFETY: the only segment that there can be is a read-only one of `lent`.
        let fenced = unsafe { self.operations.break_off(PARTING_GRACE) };
        if !fenced && self.node().place().rank == CLIENT {
            // A stopped server on this host may yet wake up and finish a write.
            std::mem::forget(self.lent.take());
        }
    }
}

impl Dismissal {
    pub fn kind(self) -> ErrorKind {
        match self {
            Self::Token => ErrorKind::Forbidden,
            Self::Full => ErrorKind::Limit,
            Self::Setting => ErrorKind::Setting,
            Self::Stalled => ErrorKind::TimedOut,
            Self::Stopping => ErrorKind::PeerLeft,
            Self::Failed => ErrorKind::PeerFailed,
        }
    }
}
