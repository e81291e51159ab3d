//! The server's door: one thread that hears out whoever connects, and gives each client a session.

use std::collections::VecDeque;
use std::io::{self, ErrorKind::WouldBlock, PipeReader, PipeWriter, Write};
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::thread::{self, JoinHandle, Scope};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};

use super::connection::{Dismissal, Word, dismiss};
use super::region::Latest;
use super::{Options, session};
use crate::start::is_same_secret;
use crate::start::link::{self, Link, LinkError, Message, Refusal};
use crate::{Error, Result};

/// Connections that have not said hello. The oldest makes way.
const MAX_STRANGERS: usize = 128;
/// The pause after a failed `accept`, which would otherwise fail again at once.
const ACCEPT_PAUSE: Duration = Duration::from_millis(10);

/// Ends every session when it is dropped.
pub struct Lobby {
    address: SocketAddr,
    house: Arc<House>,
    bell: PipeWriter,
    thread: Option<JoinHandle<()>>,
}

/// What the server's threads share.
pub struct House {
    pub options: Options,
    pub latest: Latest,
    clients: AtomicUsize,
    stopping: AtomicBool,
    /// Readable once `stopping` is set.
    bell: PipeReader,
}

impl House {
    pub fn is_stopping(&self) -> bool {
        self.stopping.load(Relaxed)
    }

    pub fn stop_bell(&self) -> PollFd<'_> {
        PollFd::new(&self.bell, PollFlags::IN)
    }
}

impl Lobby {
    pub fn open(mut options: Options, addresses: &[SocketAddr], latest: Latest) -> Result<Self> {
        let failed = |error| Error::system(format_args!("listen at {}", addresses[0]), error);
        let socket = TcpListener::bind(addresses).map_err(failed)?;
        socket.set_nonblocking(true).map_err(failed)?;
        let address = socket.local_addr().map_err(failed)?;
        // The engines listen no more widely than the server, unless the settings say so.
        if !address.ip().is_unspecified() && options.settings.0.tcp_if_include.is_empty() {
            let only = address.ip().to_canonical().to_string();
            options.settings.set("tcp_if_include", &only)?;
        }
        // Settings that no engine can start with are the server's error, not each client's.
        session::start_node(&options, address.ip())?;
        let (heard, bell) = io::pipe().map_err(failed)?;
        let house = Arc::new(House {
            options,
            latest,
            clients: AtomicUsize::new(0),
            stopping: AtomicBool::new(false),
            bell: heard,
        });
        let theirs = house.clone();
        let body = move || thread::scope(|scope| keep_door(socket, &theirs, scope));
        let thread = thread::Builder::new().name("intact-mirror".into());
        Ok(Self {
            address,
            house,
            bell,
            thread: Some(thread.spawn(body).map_err(failed)?),
        })
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }
}

impl Drop for Lobby {
    fn drop(&mut self) {
        self.house.stopping.store(true, Relaxed);
        _ = self.bell.write(&[0]);
        _ = self.thread.take().map(JoinHandle::join);
    }
}

struct Stranger {
    link: Link,
    own_end: IpAddr,
    deadline: Instant,
}

fn keep_door<'house>(socket: TcpListener, house: &'house House, scope: &'house Scope<'house, '_>) {
    let mut strangers = VecDeque::<Stranger>::new();
    while !house.is_stopping() {
        let mut sockets: Vec<_> = (strangers.iter().map(|stranger| stranger.link.readable()))
            .chain([PollFd::new(&socket, PollFlags::IN), house.stop_bell()])
            .collect();
        _ = link::wait(&mut sockets, strangers.front().map(|first| first.deadline));
        strangers = (strangers.into_iter())
            .filter_map(|stranger| hear(stranger, house, scope))
            .collect();
        match accept(&socket, house.options.settings.0.peer_timeout) {
            Ok(stranger) => strangers.push_back(stranger),
            Err(error) if error.kind() == WouldBlock => {}
            Err(_) => {
                // Descriptors may have run out.
                strangers.pop_front();
                thread::sleep(ACCEPT_PAUSE);
            }
        }
        if strangers.len() > MAX_STRANGERS
            && let Some(oldest) = strangers.pop_front()
        {
            let reason = "too many connections are waiting to say hello";
            dismiss(&oldest.link, Dismissal::Full, reason);
        }
    }
}

fn accept(socket: &TcpListener, timeout: Duration) -> io::Result<Stranger> {
    let (stream, _) = socket.accept()?;
    Ok(Stranger {
        own_end: stream.local_addr()?.ip(),
        link: Link::over_tcp(stream, timeout)?,
        deadline: Instant::now() + timeout,
    })
}

/// Gives back a stranger who may still speak.
fn hear<'house>(
    mut stranger: Stranger,
    house: &'house House,
    scope: &'house Scope<'house, '_>,
) -> Option<Stranger> {
    match stranger.link.try_receive() {
        Ok(None) if Instant::now() < stranger.deadline => return Some(stranger),
        Ok(Some(Message::Mirror(Word::Hello { token, card }))) => {
            admit(stranger, &token, card, house, scope);
        }
        // Any frame shows another release this side's version.
        Ok(Some(_)) | Err(LinkError::Version(_)) => {
            let reason = "a mirror listens there, not a job".to_owned();
            _ = (stranger.link).send(&Message::Refused(Refusal::Other, reason), Instant::now());
        }
        Ok(None) | Err(_) => {}
    }
    None
}

fn admit<'house>(
    Stranger { link, own_end, .. }: Stranger,
    token: &[u8],
    card: Vec<u8>,
    house: &'house House,
    scope: &'house Scope<'house, '_>,
) {
    let options = &house.options;
    if !is_same_secret(token, &options.token) {
        let reason = match (token.is_empty(), options.token.is_empty()) {
            (true, _) => "it requires a token",
            (_, true) => "it has no token, and this client gave one",
            _ => "the token is wrong",
        };
        return dismiss(&link, Dismissal::Token, reason);
    }
    if house.clients.load(Relaxed) >= options.max_clients {
        let reason = format!(
            "it has reached its limit of {} clients",
            options.max_clients
        );
        return dismiss(&link, Dismissal::Full, &reason);
    }
    let seat = Seat::take(&house.clients);
    let body = move || session::run(link, own_end, &card, house, seat);
    // If there is no thread to be had, the client sees its connection close.
    _ = (thread::Builder::new().name("intact-session".into())).spawn_scoped(scope, body);
}

/// One client's place in the count.
pub struct Seat<'house>(&'house AtomicUsize);

impl<'house> Seat<'house> {
    fn take(clients: &'house AtomicUsize) -> Self {
        clients.fetch_add(1, Relaxed);
        Self(clients)
    }
}

impl Drop for Seat<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
