//! The client's half of the exchange: the greeting, and the gets from an offered version.

use std::collections::VecDeque;
use std::net::{SocketAddr, TcpStream};
use std::ops::Range;
use std::time::{Duration, Instant};

use intact_mem::Sink;
use intact_runtime::Totals;
use zerocopy::FromBytes;

use super::Options;
use super::buffer::Buffer;
use super::connection::{CLIENT, Connection, Trouble, Word, start_node, word_of};
use crate::operations::{Attached, Ticket};
use crate::start::link::{Link, LinkError};
use crate::{Key, Result};

/// The length of one get. The server sees progress by these.
const PIECE: usize = 1 << 20;
const PIECES_IN_FLIGHT: usize = 16;
/// The least room that a longer range can pass through.
pub const WINDOW: usize = PIECE * PIECES_IN_FLIGHT;
const TOTALS_TIMEOUT: Duration = Duration::from_secs(2);

/// A version that the server holds for this client until it is closed.
pub struct Offer {
    pub version: u64,
    segment: Attached,
}

impl Offer {
    pub fn len(&self) -> usize {
        self.segment.size
    }
}

impl Connection {
    pub fn dial(address: &SocketAddr, options: &Options) -> Result<Self, Trouble> {
        let timeout = options.settings.0.peer_timeout;
        let stream = TcpStream::connect_timeout(address, timeout).map_err(LinkError::Io)?;
        let own_end = stream.local_addr().map_err(LinkError::Io)?;
        // TCP can connect a socket to itself while nothing listens on a local port.
        if own_end == *address {
            return Err(LinkError::Io(std::io::ErrorKind::ConnectionRefused.into()).into());
        }
        let link = Link::over_tcp(stream, timeout).map_err(LinkError::Io)?;
        let node = start_node(options.settings.clone(), CLIENT, own_end.ip())?;
        let (token, card) = (options.token.clone(), node.card().to_vec());
        let mut connection = Self::new(node, link);
        connection.say(Word::Hello { token, card })?;
        let Word::Welcome { card } = connection.hear_within(timeout)? else {
            return Err(Trouble::OUT_OF_TURN);
        };
        connection.meet(&card)?;
        Ok(connection)
    }

    pub fn open(&mut self) -> Result<Offer, Trouble> {
        self.say(Word::Open)?;
        let Some(Word::Offer { version, key }) = self.drive(|_| false)? else {
            return Err(Trouble::OUT_OF_TURN);
        };
        let segment = self.operations.attach(&Key::from_bytes(&key)?.0)?;
        Ok(Offer { version, segment })
    }

    /// What was fetched is verified, so a server that has gone is for the next call to find.
    pub fn close(&mut self) {
        self.operations.progress();
        _ = self.say(Word::Close);
    }

    /// Times a get of no bytes.
    pub fn round_trip(&mut self, offer: &Offer) -> Result<Duration, Trouble> {
        let started = Instant::now();
        let ticket = self.operations.start_get(&offer.segment, 0, Vec::new());
        self.finish(ticket)?;
        Ok(started.elapsed())
    }

    /// Gets `range` into `room`, and shows `take` each piece once it is verified. A range longer than
    /// `room`, which is then a [`WINDOW`], goes round it.
    ///
    /// `None` means that `take` gave up. After that or an error, the connection can only be dropped.
    pub fn fetch(
        &mut self,
        offer: &Offer,
        range: Range<usize>,
        mut room: Buffer,
        mut take: impl FnMut(&[u8]) -> bool,
    ) -> Result<Option<Buffer>, Trouble> {
        assert!(room.is_unique() && (range.len() <= room.len() || room.len() == WINDOW));
        let backing = self.lent.insert(room).backing().clone();
        let mut starts = (0..range.len()).step_by(PIECE);
        let mut in_flight = VecDeque::with_capacity(PIECES_IN_FLIGHT);
        loop {
            for start in starts.by_ref().take(PIECES_IN_FLIGHT - in_flight.len()) {
                let (at, len) = (start % backing.len(), PIECE.min(range.len() - start));
                let piece = backing.part(&(at..at + len));
                // SAFETY: pieces in flight do not overlap. The connection keeps the buffer from all
                // others until each has ended, or for good if one cannot be fenced off.
                let sink = unsafe { Sink::from_raw(piece.cast(), len) };
                let offset = range.start + start;
                let get = (self.operations).lend_to_get(&offer.segment, offset, sink, Vec::new());
                in_flight.push_back((get, piece));
            }
            let Some((get, piece)) = in_flight.pop_front() else {
                return Ok(self.lent.take());
            };
            self.finish(get)?;
            // SAFETY: its get has ended, and the next one there starts after this borrow.
            if !take(unsafe { &*piece }) {
                return Ok(None);
            }
        }
    }

    /// Prints the totals of both ends, or of this one if the server does not answer.
    pub fn say_goodbye(mut self) {
        let mut totals = self.node().totals();
        if self.say(Word::Goodbye).is_ok()
            && let Ok(Word::Totals(theirs)) = self.hear_within(TOTALS_TIMEOUT)
            && let Ok(theirs) = Totals::read_from_bytes(&theirs)
        {
            totals += theirs;
        }
        self.node().print_totals(&totals);
    }

    /// The server's own account of a failure is the clearest, if it gave one.
    pub fn best_account(&mut self, trouble: Trouble) -> Trouble {
        match (self.try_hear(), trouble) {
            (Err(told @ Trouble::Dismissed(..)), _) => told,
            (_, trouble) => trouble,
        }
    }

    fn finish(&mut self, mut get: Ticket) -> Result<(), Trouble> {
        if !self.operations.test(&mut get) && self.drive(|engine| engine.test(&mut get))?.is_some()
        {
            return Err(Trouble::OUT_OF_TURN);
        }
        Ok(self.operations.wait(get).0.map(drop)?)
    }

    fn hear_within(&mut self, time: Duration) -> Result<Word, Trouble> {
        match self.link.receive(Some(Instant::now() + time)) {
            Err(LinkError::TimedOut) => Err(Trouble::Stalled(time)),
            heard => word_of(heard?),
        }
    }
}
