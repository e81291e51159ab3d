//! The set of real transports, as one type, so that the hot path has no dynamic dispatch.

use intact_btl::{
    Backlog, Card, ConnectError, Event, Faulty, Flow, Frame, Full, Link, LinkId, Loopback, RailId,
    RawHeader, Time, Transport,
};
use intact_btl_sm::SharedMemory;
use intact_btl_tcp::{self as tcp, Tcp};
use intact_mem::{Sink, Source};

use crate::StartError;
use crate::settings::{Settings, TransportKind};

/// Any real transport.
#[derive(Debug)]
#[repr(u8)]
#[allow(
    clippy::large_enum_variant,
    reason = "there is one of each, and a box costs a load"
)]
pub enum AnyTransport {
    Loopback(Loopback),
    SharedMemory(SharedMemory),
    Tcp(Tcp),
}

/// The transports that `settings` allow, best first.
pub(crate) fn open(settings: &Settings) -> Result<Vec<Faulty<AnyTransport>>, StartError> {
    let mut transports = vec![AnyTransport::Loopback(Loopback::new())];
    if settings.btl.contains(TransportKind::SharedMemory) {
        transports.push(AnyTransport::SharedMemory(SharedMemory::new()?));
    }
    if settings.btl.contains(TransportKind::Tcp) {
        transports.extend(open_tcp(settings)?.map(AnyTransport::Tcp));
    }
    let faulty = |transport| Faulty::new(transport, settings.faults);
    Ok(transports.into_iter().map(faulty).collect())
}

/// A host with no network can still run a job, unless TCP was asked for.
fn open_tcp(settings: &Settings) -> Result<Option<Tcp>, tcp::SetupError> {
    let opened = Tcp::new(&tcp::Options {
        include: settings.tcp_if_include.clone(),
        exclude: settings.tcp_if_exclude.clone(),
        ports: settings.tcp_ports.clone(),
    });
    match opened {
        Err(tcp::SetupError::NoInterface(_)) if !settings.btl.named(TransportKind::Tcp) => Ok(None),
        opened => opened.map(Some),
    }
}

macro_rules! each {
    ($any:expr, $transport:ident => $call:expr) => {
        match $any {
            AnyTransport::Loopback($transport) => $call,
            AnyTransport::SharedMemory($transport) => $call,
            AnyTransport::Tcp($transport) => $call,
        }
    };
}

impl Transport for AnyTransport {
    fn name(&self) -> &'static str {
        each!(self, transport => transport.name())
    }

    fn address(&self) -> Vec<u8> {
        each!(self, transport => transport.address())
    }

    fn introduce(&mut self, own: &Card) {
        each!(self, transport => transport.introduce(own));
    }

    fn connect(&mut self, peer: &Card, first: RailId) -> Result<Vec<Link>, ConnectError> {
        each!(self, transport => transport.connect(peer, first))
    }

    #[inline(always)]
    fn send(
        &mut self,
        link: LinkId,
        len: usize,
        fill: impl FnOnce(Sink<'_>) -> RawHeader,
    ) -> Result<(), Full> {
        each!(self, transport => transport.send(link, len, fill))
    }

    fn send_from(
        &mut self,
        link: LinkId,
        payload: Source<'_>,
        seal: impl FnOnce() -> RawHeader,
    ) -> Result<(), Full> {
        each!(self, transport => transport.send_from(link, payload, seal))
    }

    #[inline(always)]
    fn poll(&mut self, deliver: &mut impl FnMut(Frame<'_>) -> Flow) -> bool {
        each!(self, transport => transport.poll(deliver))
    }

    fn tick(&mut self, now: Time) {
        each!(self, transport => transport.tick(now));
    }

    fn next_event(&mut self) -> Option<Event> {
        each!(self, transport => transport.next_event())
    }

    fn backlog(&mut self, link: LinkId) -> Backlog {
        each!(self, transport => transport.backlog(link))
    }
}
