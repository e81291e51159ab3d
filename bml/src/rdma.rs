//! Put and get, by rail.

use intact_btl::{Access, Exposure, Fence, NotStarted, RdmaDone, Registration, Remote, Transport};
use intact_mem::{Sink, Source};

use crate::{Bml, Endpoint};

/// A registration, with the transport that made it. Give it to [`Bml::release`].
#[derive(Debug)]
pub struct Registered {
    transport: usize,
    registration: Registration,
}

impl Registered {
    /// What the peer needs to reach the registered byte at `address`.
    pub fn remote(&self, address: *const u8) -> Remote {
        Remote {
            address: (address as u64).wrapping_add(self.registration.shift),
            key: self.registration.key,
        }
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

    /// As [`Transport::expose`], on every transport or none. Returns their parts by name.
    pub fn expose(
        &mut self,
        segment: Source<'_>,
        how: Exposure,
    ) -> Result<Vec<(String, Vec<u8>)>, String> {
        let parts = self.transports.iter_mut().filter_map(|transport| {
            let part = transport.expose(segment, how).transpose()?;
            Some(part.map(|part| (transport.name().to_owned(), part)))
        });
        (parts.collect::<Result<_, _>>()).inspect_err(|_| self.conceal(segment))
    }

    /// As [`Transport::conceal`].
    pub fn conceal(&mut self, segment: Source<'_>) {
        for transport in &mut self.transports {
            transport.conceal(segment);
        }
    }

    /// As [`Transport::attach`], on each rail whose transport has a part.
    pub fn attach(&mut self, endpoint: &Endpoint, parts: &[(String, Vec<u8>)]) {
        for rail in endpoint.all() {
            let (transport, link, _) = endpoint.route(rail);
            let transport = &mut self.transports[transport];
            if let Some((_, part)) = parts.iter().find(|(name, _)| name == transport.name()) {
                transport.attach(link, part);
            }
        }
    }

    /// As [`Transport::is_shared`].
    #[inline]
    pub fn is_shared(&self, endpoint: &Endpoint, rail: u8, memory: Source<'_>) -> bool {
        let (transport, link, _) = endpoint.route(rail);
        self.transports[transport].is_shared(link, memory)
    }

    /// As [`Transport::fence`].
    pub fn fence(&mut self, endpoint: &Endpoint, rail: u8, fence: Fence) -> bool {
        let (transport, link, _) = endpoint.route(rail);
        self.transports[transport].fence(link, fence)
    }
}
