//! The processes that this one knows, and the channels to those it talks to.

use intact_bml::{Bml, RouteError};
use intact_btl::{Card, PeerId, Transport};
use rustc_hash::FxHashMap;

use super::{Core, Engine};
use crate::channel::Channel;
use crate::{CardRefused, Cause, Datatype, Error, Limit};

/// A peer that is never spoken to costs only this, its encoded card and an entry in a map.
#[derive(Debug)]
struct Peer {
    channel: Option<Box<Channel>>,
    /// Where its card starts in [`Peers::cards`].
    card_at: usize,
}

#[derive(Debug, Default)]
pub(super) struct Peers {
    known: Vec<Peer>,
    /// End to end, which spares each an allocation's overhead.
    cards: Vec<u8>,
    /// As bytes, a token needs no padding.
    by_token: FxHashMap<[u8; 8], PeerId>,
    /// Those with a channel.
    pub opened: Vec<PeerId>,
}

impl Peers {
    #[inline]
    pub fn channel(&mut self, peer: PeerId) -> Option<&mut Channel> {
        self.known.get_mut(peer.0 as usize)?.channel.as_deref_mut()
    }

    pub fn channels(&self) -> impl Iterator<Item = &Channel> {
        (self.opened.iter()).filter_map(|peer| self.known[peer.0 as usize].channel.as_deref())
    }

    pub fn for_each_channel(&mut self, mut visit: impl FnMut(&mut Channel)) {
        for peer in &self.opened {
            if let Some(channel) = &mut self.known[peer.0 as usize].channel {
                visit(channel);
            }
        }
    }

    /// The channel to `peer`, which is made on first use. It may have ended.
    #[inline(always)]
    pub fn open<T: Transport, D: Datatype>(
        &mut self,
        peer: PeerId,
        bml: &mut Bml<T>,
        core: &mut Core<D>,
    ) -> Result<&mut Channel, Error> {
        let Some([known, later @ ..]) = self.known.get_mut(peer.0 as usize..) else {
            return Err(Error::Unknown);
        };
        match &mut known.channel {
            Some(channel) => Ok(channel),
            absent => {
                self.opened.push(peer);
                let end = later.first().map_or(self.cards.len(), |next| next.card_at);
                let card = &self.cards[known.card_at..end];
                Ok(absent.insert(connect(peer, card, bml, core)))
            }
        }
    }

    fn add(&mut self, token: u64, card: &[u8]) -> PeerId {
        let peer = PeerId(self.known.len() as u32);
        self.by_token.insert(token.to_le_bytes(), peer);
        reserve_sparingly(&mut self.known, 1);
        self.known.push(Peer {
            channel: None,
            card_at: self.cards.len(),
        });
        reserve_sparingly(&mut self.cards, card.len());
        self.cards.extend_from_slice(card);
        peer
    }
}

/// Doubling could leave as much unused as is used.
fn reserve_sparingly<T>(list: &mut Vec<T>, more: usize) {
    if list.capacity() - list.len() < more {
        list.reserve_exact(more + list.len() / 32);
    }
}

#[cold]
#[inline(never)]
fn connect<T: Transport, D: Datatype>(
    peer: PeerId,
    card: &[u8],
    bml: &mut Bml<T>,
    core: &mut Core<D>,
) -> Box<Channel> {
    // It decoded when it was added.
    let decoded = Card::decode(card);
    let damaged = decoded.is_err();
    let card = decoded.unwrap_or_default();
    let mut channel = Box::new(Channel::new(peer, &core.card, &card, &mut core.budget));
    if damaged {
        core.end(&mut channel, Cause::LocalMemory);
        return channel;
    }
    match bml.connect(&mut channel.endpoint, peer, &card) {
        Ok(()) if core.closing => core.schedule_flush(&mut channel),
        Ok(()) => channel.on_connected(&core.config),
        Err(RouteError::Gone(transport)) => {
            channel.last_transport_tried = transport;
            core.end(&mut channel, Cause::Gone);
        }
        Err(error) => core.end(&mut channel, Cause::NoRoute(error.to_string())),
    }
    channel
}

impl<T: Transport, D: Datatype> Engine<T, D> {
    /// This process's card.
    pub fn card(&self) -> &Card {
        &self.core.card
    }

    /// Makes a process known by its encoded card, or finds it again. Nothing is connected yet.
    pub fn add_peer(&mut self, encoded: &[u8]) -> Result<PeerId, CardRefused> {
        let peer = self.learn(encoded)?;
        if let Some(channel) = self.peers.channel(peer) {
            channel.released = false;
        }
        Ok(peer)
    }

    pub(super) fn learn(&mut self, encoded: &[u8]) -> Result<PeerId, CardRefused> {
        let card = Card::decode(encoded)?;
        let own = &self.core.card;
        if card.checksum != own.checksum {
            return Err(CardRefused::Checksum(format!(
                "{} has {}, and {} has {}",
                own.identity,
                own.checksum,
                card.identity,
                card.checksum.escape_debug()
            )));
        }
        if let Some(&peer) = self.peers.by_token.get(&card.token.to_le_bytes()) {
            return Ok(peer);
        }
        let limit = self.core.config.max_peers;
        if self.peers.known.len() >= limit {
            return Err(CardRefused::Limit(Limit::Peers(limit)));
        }
        Ok(self.peers.add(card.token, encoded))
    }

    /// Opens the channel to `peer` ahead of its first use, so that its end is noticed.
    #[inline(always)]
    pub fn connect(&mut self, peer: PeerId) -> Result<(), Error> {
        let channel = self.peers.open(peer, &mut self.bml, &mut self.core)?;
        channel.end_error().map_or(Ok(()), Err)
    }

    /// The program has disconnected from `peer`, so its failure no longer ends wildcard receives.
    pub fn release_peer(&mut self, peer: PeerId) {
        if let Some(channel) = self.peers.channel(peer) {
            channel.released = true;
        }
        self.core.failures.retain(|&(failed, _)| failed != peer);
    }
}
