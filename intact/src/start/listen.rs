//! Rank 0's wait for the others at an address that anyone may connect to.

use std::collections::{BTreeMap, VecDeque};
use std::io::ErrorKind::WouldBlock;
use std::net::{SocketAddr, TcpListener};
use std::time::Duration;
use std::{fmt, thread};

use rustix::event::{PollFd, PollFlags};

use super::exchange::{self, Member};
use super::link::{self, Hello, Link, LinkError, Message, Refusal};
use super::{Builder, Role};
use crate::{Error, ErrorKind, Job, Node, Result};

/// Connections that have not said hello. The oldest makes way, and a real rank then tries again.
const MAX_STRANGERS: usize = 64;
/// The pause after a failed `accept`, which would otherwise fail again at once.
const ACCEPT_PAUSE: Duration = Duration::from_millis(10);
const MISSING_RANKS_SHOWN: usize = 8;

/// Rank 0, bound to its address and not yet joined by the others. From [`Builder::listen`].
pub struct Listener {
    socket: TcpListener,
    address: SocketAddr,
    builder: Builder,
    node: Node,
}

impl Listener {
    pub(super) fn bind(builder: Builder, addresses: &[SocketAddr]) -> Result<Self> {
        let node = builder.start_node(0)?;
        let failed = |error| Error::system(format_args!("listen at {}", addresses[0]), error);
        let socket = TcpListener::bind(addresses).map_err(failed)?;
        socket.set_nonblocking(true).map_err(failed)?;
        Ok(Self {
            address: socket.local_addr().map_err(failed)?,
            socket,
            builder,
            node,
        })
    }

    /// The address that it is bound to.
    pub fn local_addr(&self) -> SocketAddr {
        self.address
    }

    /// Waits for every other rank, and stops listening. Connections that are silent, make no sense,
    /// lack the secret or ask for a rank that is taken are turned away, and the wait goes on.
    pub fn accept(self) -> Result<Job> {
        let mut lobby = Lobby {
            listener: &self,
            strangers: VecDeque::new(),
            members: BTreeMap::new(),
            last_trouble: None,
        };
        (lobby.fill()).inspect_err(|error| exchange::dismiss(lobby.members.values(), error))?;
        let members: Vec<_> = lobby.members.into_values().collect();
        exchange::introduce(&self.node, &members)?;
        let children = None;
        Ok(Job::new(self.node, Role::Leader { members, children }))
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Listener")
            .field("address", &self.address)
            .finish_non_exhaustive()
    }
}

struct Lobby<'a> {
    listener: &'a Listener,
    strangers: VecDeque<(Link, SocketAddr)>,
    members: BTreeMap<usize, Member>,
    /// It often explains a timeout.
    last_trouble: Option<String>,
}

impl Lobby<'_> {
    fn fill(&mut self) -> Result<()> {
        let Listener {
            socket, builder, ..
        } = self.listener;
        let deadline = builder.deadline();
        while self.members.len() + 1 < builder.size {
            let mut sockets: Vec<_> = (self.members.values().map(|member| member.link.readable()))
                .chain(self.strangers.iter().map(|(link, _)| link.readable()))
                .chain([PollFd::new(socket, PollFlags::IN)])
                .collect();
            link::wait(&mut sockets, Some(deadline)).map_err(|error| match error {
                LinkError::Io(error) => Error::system("wait for connections", error),
                _ => self.timed_out(),
            })?;
            let stirred: Vec<_> = sockets.iter().map(|fd| !fd.revents().is_empty()).collect();
            // A member has nothing to say before the start, so it has gone, and its rank is free.
            let mut stirred = stirred.into_iter();
            self.members.retain(|_, _| stirred.next() == Some(false));
            self.accept_one();
            for (link, from) in std::mem::take(&mut self.strangers) {
                self.hear(link, from);
            }
        }
        Ok(())
    }

    fn accept_one(&mut self) {
        let peer_timeout = self.listener.node.settings().peer_timeout;
        let accepted = (self.listener.socket.accept())
            .and_then(|(stream, from)| Ok((Link::over_tcp(stream, peer_timeout)?, from)));
        match accepted {
            Ok(stranger) => {
                if self.strangers.len() == MAX_STRANGERS {
                    self.strangers.pop_front();
                }
                self.strangers.push_back(stranger);
            }
            Err(error) if error.kind() == WouldBlock => {}
            Err(error) => {
                self.last_trouble = Some(format!("a connection could not be accepted: {error}"));
                // Descriptors may have run out.
                self.strangers.pop_front();
                thread::sleep(ACCEPT_PAUSE);
            }
        }
    }

    fn hear(&mut self, mut link: Link, from: SocketAddr) {
        let reason = match link.try_receive() {
            Ok(None) => return self.strangers.push_back((link, from)),
            Ok(Some(Message::Hello(hello))) => match self.admit(link, hello) {
                Ok(()) => return,
                Err((link, reason)) => {
                    exchange::refuse(&link, Refusal::Other, &reason);
                    reason
                }
            },
            Ok(Some(_)) => {
                exchange::refuse(&link, Refusal::Other, "a job listens there, not a mirror");
                LinkError::Foreign.to_string()
            }
            Err(error @ LinkError::Version(_)) => {
                // Any frame shows it this side's version.
                exchange::refuse(&link, Refusal::Other, "");
                error.to_string()
            }
            Err(error) => error.to_string(),
        };
        self.last_trouble = Some(format!("{from} was turned away: {reason}"));
    }

    fn admit(&mut self, link: Link, hello: Hello) -> Result<(), (Link, String)> {
        let Builder { size, secret, .. } = &self.listener.builder;
        let rank = hello.rank;
        if !is_same_secret(&hello.secret, secret) {
            return Err((link, "the secret is wrong".to_owned()));
        }
        let member = Member::admit(link, hello, *size)?;
        if !(1..*size).contains(&rank) || self.members.contains_key(&rank) {
            return Err((member.link, format!("rank {rank} is not free")));
        }
        self.members.insert(rank, member);
        Ok(())
    }

    fn timed_out(&self) -> Error {
        let Listener {
            address, builder, ..
        } = self.listener;
        let mut missing = (1..builder.size).filter(|rank| !self.members.contains_key(rank));
        let shown = missing.by_ref().take(MISSING_RANKS_SHOWN);
        let mut text = format!(
            "only {} of {} ranks joined at {address} within {:?}; missing: rank {}",
            self.members.len() + 1,
            builder.size,
            builder.timeout,
            Vec::from_iter(shown.map(|rank| rank.to_string())).join(", ")
        );
        if missing.next().is_some() {
            text += " and more";
        }
        if let Some(trouble) = &self.last_trouble {
            text += &format!(" ({trouble})");
        }
        Error::new(ErrorKind::TimedOut, text)
    }
}

/// Its time does not tell how much of a guess was right.
pub fn is_same_secret(guess: &[u8], secret: &[u8]) -> bool {
    let differences =
        (guess.iter().zip(secret)).fold(0, |seen, (a, b)| std::hint::black_box(seen | (a ^ b)));
    guess.len() == secret.len() && differences == 0
}
