//! One rank's end of the simulated network.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use intact_btl::{
    Access, Backlog, Card, ConnectError, Event, Fence, Flow, Frame, Full, Link, LinkId, NotStarted,
    RailId, RawHeader, RdmaDone, RdmaTuning, Registration, Remote, Time, Transport,
};
use intact_mem::{Sink, Source};

use super::Rank;
use super::network::{Condition, Network};

const FRAMES_PER_POLL: usize = 16;

pub(super) struct Adapter {
    rank: Rank,
    network: Rc<RefCell<Network>>,
    /// The pipe to read next, so that none is starved.
    turn: usize,
}

impl Adapter {
    pub fn new(rank: Rank, network: Rc<RefCell<Network>>) -> Self {
        Self {
            rank,
            network,
            turn: 0,
        }
    }
}

fn addresses(memory: Source<'_>) -> Range<usize> {
    let start = memory.as_ptr() as usize;
    start..start + memory.len()
}

impl Transport for Adapter {
    fn name(&self) -> &'static str {
        "sim"
    }

    fn address(&self) -> Vec<u8> {
        Vec::new()
    }

    fn introduce(&mut self, own: &Card) {
        self.network.borrow_mut().ports[self.rank].card = own.clone();
    }

    fn connect(&mut self, peer: &Card, first: RailId) -> Result<Vec<Link>, ConnectError> {
        let network = &mut *self.network.borrow_mut();
        let (rank, peer) = (self.rank, peer.identity.rank as Rank);
        assert!(!network.has_connected(rank, peer), "connected twice");
        if network.ports[peer].gone {
            return Err(ConnectError::Gone);
        }
        network.notify(peer, Event::Hello(network.ports[rank].card.encode()));
        let mut rails: Vec<_> = (0..network.rails.len()).collect();
        if network.mirrored && rank > peer {
            rails.reverse();
        }
        let links = (first.index..).zip(rails).map(|(index, rail)| {
            let name = RailId { index, ..first };
            let (out, back) = (
                network.pipe(rank, peer, rail),
                network.pipe(peer, rank, rail),
            );
            network.pipes[out].name = Some(name);
            network.ports[rank].incoming.push(back);
            if network.pipes[out].condition == Condition::Down {
                network.notify(rank, Event::Down(name, "refused".into()));
            }
            Link {
                id: LinkId(out as u32),
                label: format!("sim{rail}"),
                interfaces: None,
                tuning: network.rails[rail].tuning,
            }
        });
        Ok(links.collect())
    }

    fn send(
        &mut self,
        link: LinkId,
        len: usize,
        fill: impl FnOnce(Sink<'_>) -> RawHeader,
    ) -> Result<(), Full> {
        let network = &mut *self.network.borrow_mut();
        let pipe = link.0 as usize;
        let most = network.rails[network.pipes[pipe].rail].tuning.max_payload;
        assert!(len <= most, "a payload of {len} bytes on a rail for {most}");
        if !network.has_room(pipe) {
            return Err(Full);
        }
        let mut payload = vec![0; len];
        let header = fill(Sink::from(&mut payload[..]));
        network.launch(pipe, header, payload);
        Ok(())
    }

    fn poll(&mut self, deliver: &mut impl FnMut(Frame<'_>) -> Flow) -> bool {
        let network = &mut *self.network.borrow_mut();
        let pipes = network.ports[self.rank].incoming.len();
        let (mut frames, mut empty) = (0, 0);
        while empty < pipes && frames < FRAMES_PER_POLL {
            self.turn = if self.turn + 1 < pipes {
                self.turn + 1
            } else {
                0
            };
            let Some((rail, packet)) = network.take(network.ports[self.rank].incoming[self.turn])
            else {
                empty += 1;
                continue;
            };
            (frames, empty) = (frames + 1, 0);
            let payload = Source::from(&packet.payload[..]).into();
            if deliver(Frame {
                rail,
                header: packet.header,
                payload,
            }) == Flow::Stop
            {
                break;
            }
        }
        frames > 0
    }

    fn tick(&mut self, _: Time) {
        self.network.borrow_mut().report_deaths(self.rank);
    }

    fn next_event(&mut self) -> Option<Event> {
        self.network.borrow_mut().ports[self.rank]
            .events
            .pop_front()
    }

    fn backlog(&mut self, link: LinkId) -> Backlog {
        self.network.borrow().backlog(link.0 as usize)
    }

    fn rdma_tuning(&self, link: LinkId) -> Option<RdmaTuning> {
        let network = self.network.borrow();
        let device = network.rails[network.pipes[link.0 as usize].rail].device;
        device.map(|device| device.tuning)
    }

    fn register(
        &mut self,
        link: LinkId,
        memory: Source<'_>,
        access: Access,
    ) -> Option<Registration> {
        (self.network.borrow_mut()).register(link.0 as usize, addresses(memory), access)
    }

    fn release(&mut self, registration: Registration) {
        self.network.borrow_mut().release(registration);
    }

    fn get(
        &mut self,
        link: LinkId,
        local: Sink<'_>,
        registration: &Registration,
        remote: Remote,
        token: u64,
    ) -> Result<(), NotStarted> {
        let local = (addresses(local.as_source()), Access::LocalWrite);
        let network = &mut *self.network.borrow_mut();
        network.start_transfer(link.0 as usize, local, registration, remote, token)
    }

    fn put(
        &mut self,
        link: LinkId,
        local: Source<'_>,
        registration: &Registration,
        remote: Remote,
        token: u64,
    ) -> Result<(), NotStarted> {
        let local = (addresses(local), Access::LocalRead);
        let network = &mut *self.network.borrow_mut();
        network.start_transfer(link.0 as usize, local, registration, remote, token)
    }

    fn next_rdma_done(&mut self) -> Option<RdmaDone> {
        let port = &mut self.network.borrow_mut().ports[self.rank];
        assert!(!port.away, "the repair thread collected RDMA");
        port.ended.pop_front()
    }

    fn fence(&mut self, link: LinkId, fence: Fence) -> bool {
        self.network.borrow_mut().fence(link.0 as usize, fence)
    }
}
