//! The side that keeps a copy.

use std::net::{SocketAddr, ToSocketAddrs};
use std::ops::Range;
use std::time::Duration;
use std::{fmt, io, mem, thread};

use super::buffer::Buffer;
use super::connection::{Connection, Trouble};
use super::fetch::{Offer, WINDOW};
use super::{Builder, Options};
use crate::start::link::LinkError;
use crate::{Counters, Error, ErrorKind, Result};

/// A copy of a [`Server`](super::Server)'s region, which changes only in a sync that succeeds.
///
/// The copy is empty until the first sync. Bytes arrive in a second buffer, so a client needs memory
/// for twice what it syncs. An error in the range or in memory leaves it connected; after any other,
/// [`reconnect`](Self::reconnect). Dropping it [disconnects](Self::disconnect).
///
/// Old memory cannot be held across a sync:
///
/// ```compile_fail,E0502
/// # fn f(client: &mut intact::mirror::Client) -> intact::Result<u8> {
/// let old = client.memory();
/// client.sync()?;
/// Ok(old[0])
/// # }
/// ```
pub struct Client {
    options: Options,
    /// The one that answered last comes first.
    addresses: Vec<SocketAddr>,
    connection: Option<Connection>,
    copy: Buffer,
    spare: Option<Buffer>,
    counters: Counters,
}

/// How a visit to a version ends while the connection is sound.
type Visited<T> = Result<Result<T>, Trouble>;

impl Client {
    /// Connects to the server at `address`, and fails at once if nothing listens there. [`Builder`]
    /// has more choices.
    pub fn connect(address: impl ToSocketAddrs) -> Result<Self> {
        Builder::new().connect(address)
    }

    pub(super) fn start(options: Options, addresses: Vec<SocketAddr>) -> Result<Self> {
        let mut client = Self {
            options,
            addresses,
            connection: None,
            copy: Buffer::private(0)?,
            spare: None,
            counters: Counters::default(),
        };
        client.reconnect()?;
        Ok(client)
    }

    /// The local copy.
    pub fn memory(&self) -> &[u8] {
        self.copy.bytes()
    }

    /// The local copy's length in bytes, which was the region's at the last sync.
    pub fn size(&self) -> usize {
        self.copy.len()
    }

    /// What this end has checked and repaired on its latest connection.
    pub fn counters(&self) -> Counters {
        self.counters
    }

    /// Makes the copy equal to the latest version, and returns that version's number.
    pub fn sync(&mut self) -> Result<u64> {
        self.sync_partial(0, None, 0)
    }

    /// Copies `size` bytes from `remote_offset` of the latest version to `local_offset`, and returns
    /// that version's number. A size of `None` means all to the region's end.
    ///
    /// The copy takes the region's length. The rest of it keeps what it held, and is zeros where it
    /// has grown. A range beyond that length, on either side, gives [`ErrorKind::OutOfBounds`].
    pub fn sync_partial(
        &mut self,
        remote_offset: usize,
        size: impl Into<Option<usize>>,
        local_offset: usize,
    ) -> Result<u64> {
        let size = size.into();
        self.visit("sync with", |client, connection, offer| {
            let prepared = within(offer, remote_offset, size).and_then(|from| {
                let to = within(offer, local_offset, Some(from.len()))?;
                let is_whole = from.len() == offer.len();
                let resized = (!is_whole && client.size() != offer.len())
                    .then(|| Buffer::private(offer.len()))
                    .transpose()?;
                let room = client.take_room(from.len(), is_whole)?;
                Ok((from, to, resized, room))
            });
            let (from, to, resized, room) = match prepared {
                Ok(prepared) => prepared,
                Err(error) => return Ok(Err(error)),
            };
            let fetched = connection.fetch(offer, from, room, |_| true)?;
            let mut room = fetched.expect("every piece was taken");
            if to.len() == offer.len() {
                mem::swap(&mut client.copy, &mut room);
            } else {
                client.patch(resized, to.start, &room.bytes()[..to.len()]);
            }
            client.spare = Some(room);
            Ok(Ok(offer.version))
        })
    }

    /// Passes a range of the latest version to `take`, in order and in verified pieces, and returns
    /// that version's number. `take` is also told the length of the whole range.
    ///
    /// This leaves the copy alone, and needs little memory however large the region is. An error from
    /// `take` ends it, and the connection too.
    pub fn stream<E: From<Error>>(
        &mut self,
        remote_offset: usize,
        size: impl Into<Option<usize>>,
        mut take: impl FnMut(&[u8], usize) -> Result<(), E>,
    ) -> Result<u64, E> {
        let (size, mut taken) = (size.into(), Ok(()));
        let streamed = self.visit("sync with", |_, connection, offer| {
            let prepared = within(offer, remote_offset, size)
                .and_then(|from| Ok((Buffer::private(from.len().min(WINDOW))?, from)));
            let (room, from) = match prepared {
                Ok(prepared) => prepared,
                Err(error) => return Ok(Err(error)),
            };
            let len = from.len();
            let fetched = connection.fetch(offer, from, room, |piece| {
                taken = take(piece, len);
                taken.is_ok()
            })?;
            // The caller's own error takes the place of this one.
            fetched.ok_or(LinkError::Closed)?;
            Ok(Ok(offer.version))
        });
        taken?;
        Ok(streamed?)
    }

    /// The time of one checked round trip to the server, on the transport that syncs use.
    pub fn ping(&mut self) -> Result<Duration> {
        self.visit("ping", Self::time_round_trip)
    }

    /// Leaves the server, and prints the totals as a job does. The copy stays.
    pub fn disconnect(&mut self) {
        self.spare = None;
        if let Some(connection) = self.connection.take() {
            connection.say_goodbye();
        }
    }

    /// Connects to the same address again, after a [`disconnect`](Self::disconnect) if need be. A
    /// server that has been restarted there numbers its versions afresh.
    pub fn reconnect(&mut self) -> Result<()> {
        const ACTION: &str = "connect to";
        self.disconnect();
        let mut dialled = Connection::dial(&self.addresses[0], &self.options);
        for _ in 1..self.addresses.len() {
            if matches!(dialled, Err(Trouble::Link(LinkError::Io(_)))) {
                self.addresses.rotate_left(1);
                dialled = Connection::dial(&self.addresses[0], &self.options);
            }
        }
        self.connection = Some(dialled.map_err(|trouble| self.failure(ACTION, trouble))?);
        // This shows that the engines reach each other too.
        self.visit(ACTION, Self::time_round_trip).map(drop)
    }

    fn time_round_trip(&mut self, connection: &mut Connection, offer: &Offer) -> Visited<Duration> {
        // The first finds the server napping.
        connection.round_trip(offer)?;
        connection.round_trip(offer).map(Ok)
    }

    /// Runs `body` while the server holds its latest version. Trouble or a panic in it drops the
    /// connection, and with that the gets in flight.
    fn visit<T>(
        &mut self,
        action: &str,
        body: impl FnOnce(&mut Self, &mut Connection, &Offer) -> Visited<T>,
    ) -> Result<T> {
        let Some(mut connection) = self.connection.take() else {
            let error = Error::new(ErrorKind::InvalidInput, "this client is not connected");
            return Err(self.failure(action, error.into()));
        };
        let visited = (connection.open()).and_then(|offer| body(self, &mut connection, &offer));
        let node = connection.node();
        self.counters = Counters::of(node.lock().engine.counters(), node.settings().checksum);
        match visited {
            Ok(result) => {
                connection.close();
                self.connection = Some(connection);
                result.map_err(|error| self.failure(action, error.into()))
            }
            Err(trouble) => Err(self.failure(action, connection.best_account(trouble))),
        }
    }

    fn take_room(&mut self, len: usize, exactly: bool) -> Result<Buffer> {
        let fits = |spare: &Buffer| spare.len() == len || !exactly && spare.len() > len;
        (self.spare.take().filter(fits)).map_or_else(|| Buffer::private(len), Ok)
    }

    fn patch(&mut self, resized: Option<Buffer>, at: usize, bytes: &[u8]) {
        if let Some(mut resized) = resized {
            let kept = resized.len().min(self.size());
            resized.bytes_mut()[..kept].copy_from_slice(&self.memory()[..kept]);
            self.copy = resized;
        }
        self.copy.bytes_mut()[at..][..bytes.len()].copy_from_slice(bytes);
    }

    fn failure(&self, action: &str, trouble: Trouble) -> Error {
        let (kind, reason) = match trouble {
            Trouble::Engine(error) => (error.kind(), error.to_string()),
            Trouble::Dismissed(why, reason) => (why.kind(), reason),
            Trouble::Stalled(time) => (
                ErrorKind::TimedOut,
                format!("it has not answered for {time:?} (setting `peer_timeout`)"),
            ),
            Trouble::Link(LinkError::Closed) => (
                ErrorKind::PeerFailed,
                "the server died, or closed the connection".to_owned(),
            ),
            Trouble::Link(error) => (kind_of(&error), error.to_string()),
        };
        let address = self.addresses[0];
        let text = format!("cannot {action} the mirror at {address}: {reason}");
        Error::new(kind, text)
    }
}

fn kind_of(error: &LinkError) -> ErrorKind {
    match error {
        LinkError::Io(error) if error.kind() == io::ErrorKind::TimedOut => ErrorKind::TimedOut,
        LinkError::Io(_) => ErrorKind::Unreachable,
        LinkError::TimedOut => ErrorKind::TimedOut,
        LinkError::Damaged => ErrorKind::Damaged,
        LinkError::Closed | LinkError::Foreign | LinkError::Version(_) => ErrorKind::PeerFailed,
    }
}

fn within(offer: &Offer, offset: usize, size: Option<usize>) -> Result<Range<usize>> {
    let len = offer.len();
    let text = match size.map_or(Some(len), |size| offset.checked_add(size)) {
        Some(end) if offset <= end && end <= len => return Ok(offset..end),
        _ => match size {
            Some(size) => format!("{size} bytes at offset {offset} are"),
            None => format!("offset {offset} is"),
        },
    };
    let text = format!("{text} out of bounds: the region has {len} bytes");
    Err(Error::new(ErrorKind::OutOfBounds, text))
}

impl Drop for Client {
    fn drop(&mut self) {
        if !thread::panicking() {
            self.disconnect();
        }
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client")
            .field("address", &self.addresses[0])
            .field("connected", &self.connection.is_some())
            .field("size", &self.size())
            .finish_non_exhaustive()
    }
}
