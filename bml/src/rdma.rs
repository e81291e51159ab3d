//! Put and get, by rail.

use intact_btl::{Access, Fence, NotStarted, RdmaDone, Registration, Remote, Transport};
use intact_mem::{Sink, Source};

use crate::{Bml, Endpoint};

/// A registration, with the transport that made it. Give it to [`Bml::release`].
#[derive(Debug)]
pub struct Registered {
    transport: usize,
    registration: Registration,
}

impl Registered {
    /// What the peer needs to reach the memory.
    pub fn key(&self) -> u64 {
        self.registration.key
    }
}

impl<T: Transport> Bml<T> {
    /// As [`Transport::register`].
    pub fn register(
        &mut self,
        endpoint: &Endpoint,
        rail: u8,
        memory: Source<'_>,
        access: Access,
    ) -> Option<Registered> {
        let (transport, link, _) = endpoint.route(rail);
        let registration = self.transports[transport].register(link, memory, access)?;
        Some(Registered {
            transport,
            registration,
        })
    }

    /// As [`Transport::release`].
    pub fn release(&mut self, registered: Registered) {
        self.transports[registered.transport].release(registered.registration);
    }

    /// As [`Transport::get`].
    pub fn get(
        &mut self,
        endpoint: &Endpoint,
        rail: u8,
        local: Sink<'_>,
        registered: &Registered,
        remote: Remote,
        token: u64,
    ) -> Result<(), NotStarted> {
        let (transport, link, _) = endpoint.route(rail);
        self.transports[transport].get(link, local, &registered.registration, remote, token)
    }

    /// As [`Transport::put`].
    pub fn put(
        &mut self,
        endpoint: &Endpoint,
        rail: u8,
        local: Source<'_>,
        registered: &Registered,
        remote: Remote,
        token: u64,
    ) -> Result<(), NotStarted> {
        let (transport, link, _) = endpoint.route(rail);
        self.transports[transport].put(link, local, &registered.registration, remote, token)
    }

    /// The next put or get that has ended, on any transport.
    pub fn next_rdma_done(&mut self) -> Option<RdmaDone> {
        self.transports
            .iter_mut()
            .find_map(Transport::next_rdma_done)
    }

    /// As [`Transport::fence`].
    pub fn fence(&mut self, endpoint: &Endpoint, rail: u8, fence: Fence) -> bool {
        let (transport, link, _) = endpoint.route(rail);
        self.transports[transport].fence(link, fence)
    }
}
