//! A wrapper that injects faults into any transport.

use intact_mem::{Sink, Source};

use crate::injector::Injector;
use crate::{
    Backlog, Card, ConnectError, Event, FaultPlan, Flow, Frame, Full, Injected, Link, LinkId,
    RailId, RawHeader, Time, Transport,
};

/// Damages, loses, repeats and reorders the frames that it sends, after they are sealed.
///
/// Without a plan it costs one branch on a send, and nothing on a poll.
#[derive(Debug)]
pub struct Faulty<T> {
    inner: T,
    injector: Option<Box<Injector>>,
}

impl<T> Faulty<T> {
    /// Wraps `inner`.
    pub fn new(inner: T, plan: Option<FaultPlan>) -> Self {
        Self {
            inner,
            injector: plan.map(|plan| Box::new(Injector::new(plan, 0))),
        }
    }

    /// The transport inside.
    pub fn inner(&self) -> &T {
        &self.inner
    }

    /// The faults so far.
    pub fn injected(&self) -> Injected {
        self.injector
            .as_ref()
            .map_or_else(Injected::default, |injector| injector.injected())
    }
}

impl<T: Transport> Transport for Faulty<T> {
    fn name(&self) -> &'static str {
        self.inner.name()
    }

    fn address(&self) -> Vec<u8> {
        self.inner.address()
    }

    fn introduce(&mut self, own: &Card) {
        if let Some(injector) = &mut self.injector {
            // The token differs from run to run, and the rank does not.
            **injector = Injector::new(injector.plan(), own.identity.rank);
        }
        self.inner.introduce(own);
    }

    fn connect(&mut self, peer: &Card, first: RailId) -> Result<Vec<Link>, ConnectError> {
        self.inner.connect(peer, first)
    }

    #[inline(always)]
    fn send(
        &mut self,
        link: LinkId,
        len: usize,
        fill: impl FnOnce(Sink<'_>) -> RawHeader,
    ) -> Result<(), Full> {
        match &mut self.injector {
            None => self.inner.send(link, len, fill),
            Some(injector) => injector.send(&mut self.inner, link, len, fill),
        }
    }

    #[inline(always)]
    fn send_from(
        &mut self,
        link: LinkId,
        payload: Source<'_>,
        seal: impl FnOnce() -> RawHeader,
    ) -> Result<(), Full> {
        match &mut self.injector {
            None => self.inner.send_from(link, payload, seal),
            Some(injector) => injector.send_from(&mut self.inner, link, payload, seal),
        }
    }

    #[inline(always)]
    fn poll(&mut self, deliver: &mut impl FnMut(Frame<'_>) -> Flow) -> bool {
        self.inner.poll(deliver)
    }

    #[inline]
    fn tick(&mut self, now: Time) {
        if let Some(injector) = &mut self.injector {
            injector.release_all(&mut self.inner);
        }
        self.inner.tick(now);
    }

    #[inline]
    fn next_event(&mut self) -> Option<Event> {
        self.inner.next_event()
    }

    fn backlog(&mut self, link: LinkId) -> Backlog {
        match &self.injector {
            Some(injector) if injector.holds(link) => Backlog::Waiting,
            _ => self.inner.backlog(link),
        }
    }
}
