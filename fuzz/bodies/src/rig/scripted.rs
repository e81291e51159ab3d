//! A transport whose far side is in the test's hands.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use intact_btl::{
    Backlog, Card, ConnectError, Event, Flow, Frame, Full, Link, LinkId, RailId, RawHeader, Time,
    Transport, Tuning,
};
use intact_mem::{Sink, Source};

pub const NAME: &str = "scripted";
/// Small, so that short messages take every path.
const TUNING: Tuning = Tuning {
    tier: 0,
    latency: Duration::from_micros(1),
    bandwidth: 1_000_000_000,
    patience: Duration::from_micros(200),
    max_payload: 512,
    eager_limit: 200,
    min_fragment: 64,
    max_fragment: 128,
    head_start: 128,
    window: 512,
    direct_from: 64,
};

/// A frame between transports.
#[derive(Clone, Debug)]
pub struct Packet {
    /// As the process that holds it names the rail.
    pub rail: RailId,
    /// The sealed header.
    pub header: RawHeader,
    /// The payload.
    pub payload: Vec<u8>,
}

/// The far side.
#[derive(Debug, Default)]
pub struct Port {
    pub inbox: VecDeque<Packet>,
    pub outbox: Vec<Packet>,
    pub events: VecDeque<Event>,
    /// Rails that take no frames.
    pub full: Vec<RailId>,
}

/// A card's address is the number of rails to its process.
#[derive(Debug, Default)]
pub struct Scripted {
    pub port: Rc<RefCell<Port>>,
    links: Vec<RailId>,
}

impl Transport for Scripted {
    fn name(&self) -> &'static str {
        NAME
    }

    fn address(&self) -> Vec<u8> {
        vec![1]
    }

    fn introduce(&mut self, _: &Card) {}

    fn connect(&mut self, peer: &Card, first: RailId) -> Result<Vec<Link>, ConnectError> {
        let rails = peer.address(NAME).map_or(0, |address| address[0]);
        let link = |index| {
            self.links.push(RailId { index, ..first });
            Link {
                id: LinkId(self.links.len() as u32 - 1),
                label: format!("{NAME} {index}"),
                tuning: Tuning {
                    tier: index / 2,
                    ..TUNING
                },
            }
        };
        Ok((0..rails).map(link).collect())
    }

    fn send(
        &mut self,
        link: LinkId,
        len: usize,
        fill: impl FnOnce(Sink<'_>) -> RawHeader,
    ) -> Result<(), Full> {
        assert!(len <= TUNING.max_payload);
        let (rail, mut port) = (self.links[link.0 as usize], self.port.borrow_mut());
        if port.full.contains(&rail) {
            return Err(Full);
        }
        let mut payload = vec![0; len];
        let header = fill((&mut payload[..]).into());
        port.outbox.push(Packet {
            rail,
            header,
            payload,
        });
        Ok(())
    }

    fn poll(&mut self, deliver: &mut impl FnMut(Frame<'_>) -> Flow) -> bool {
        let inbox = &mut self.port.borrow_mut().inbox;
        let any = !inbox.is_empty();
        while let Some(packet) = inbox.pop_front() {
            let frame = Frame {
                rail: packet.rail,
                header: packet.header,
                payload: Source::from(&packet.payload[..]).into(),
            };
            if deliver(frame) == Flow::Stop {
                break;
            }
        }
        any
    }

    fn tick(&mut self, _: Time) {}

    fn next_event(&mut self) -> Option<Event> {
        self.port.borrow_mut().events.pop_front()
    }

    fn backlog(&mut self, _: LinkId) -> Backlog {
        Backlog::Consumed
    }
}
