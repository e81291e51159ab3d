//! Who may use which bytes of a segment: many readers, or one writer.
//!
//! Peers' claims are granted in the order that they came, so none starves. The program's own claim
//! waits only for those that are granted: one that is waiting may be waiting for the program.

use std::ops::Range;

/// What a claim is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Use {
    /// Others may read too.
    Read,
    /// Nobody else may read or write.
    Write,
}

/// Names a claim within its segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Claim(u64);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Holder {
    Program,
    Peer,
}

#[derive(Debug)]
struct Entry {
    claim: Claim,
    range: Range<usize>,
    purpose: Use,
    holder: Holder,
    granted: bool,
}

impl Entry {
    fn conflicts(&self, range: &Range<usize>, purpose: Use) -> bool {
        let overlap = self.range.start.max(range.start) < self.range.end.min(range.end);
        overlap && (self.purpose == Use::Write || purpose == Use::Write)
    }
}

/// Oldest first.
#[derive(Debug, Default)]
pub(crate) struct Claims {
    entries: Vec<Entry>,
    made: u64,
}

impl Claims {
    /// Joins the line. [`Claims::grant`] says when it is the claim's turn.
    pub fn request(&mut self, range: Range<usize>, purpose: Use, holder: Holder) -> Claim {
        self.made += 1;
        let claim = Claim(self.made);
        self.entries.push(Entry {
            claim,
            range,
            purpose,
            holder,
            granted: false,
        });
        claim
    }

    /// Grants `claim` if it can, and returns whether it is granted.
    pub fn grant(&mut self, claim: Claim) -> bool {
        let Some(index) = self.index_of(claim) else {
            return false;
        };
        let entry = &self.entries[index];
        let blocks = |(at, other): (usize, &Entry)| {
            let goes_first = other.granted || at < index && entry.holder == Holder::Peer;
            at != index && goes_first && other.conflicts(&entry.range, entry.purpose)
        };
        let granted = entry.granted || !self.entries.iter().enumerate().any(blocks);
        self.entries[index].granted = granted;
        granted
    }

    pub fn release(&mut self, claim: Claim) {
        if let Some(index) = self.index_of(claim) {
            self.entries.remove(index);
        }
    }

    /// Whether the program has a claim that rules this one out.
    pub fn program_conflicts(&self, range: &Range<usize>, purpose: Use) -> bool {
        (self.entries.iter())
            .any(|entry| entry.holder == Holder::Program && entry.conflicts(range, purpose))
    }

    /// Whether any peer's operation is using the segment.
    pub fn any_granted_to_peers(&self) -> bool {
        (self.entries.iter()).any(|entry| entry.holder == Holder::Peer && entry.granted)
    }

    fn index_of(&self, claim: Claim) -> Option<usize> {
        (self
            .entries
            .binary_search_by_key(&claim.0, |entry| entry.claim.0))
        .ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn readers_share_and_a_waiting_writer_is_not_overtaken() {
        let mut claims = Claims::default();
        let mut ask = |range, purpose| claims.request(range, purpose, Holder::Peer);
        let readers = [ask(0..10, Use::Read), ask(5..15, Use::Read)];
        let (writer, late) = (ask(9..12, Use::Write), ask(11..20, Use::Read));
        let (beside, empty) = (ask(20..30, Use::Write), ask(10..10, Use::Write));
        assert!(claims.grant(readers[0]) && claims.grant(readers[1]));
        assert!(claims.grant(beside) && claims.grant(empty));
        assert!(!claims.grant(writer) && !claims.grant(late));
        readers.into_iter().for_each(|claim| claims.release(claim));
        assert!(!claims.grant(late) && claims.grant(writer));
        claims.release(writer);
        assert!(claims.grant(late));
    }

    #[test]
    fn the_program_never_waits_for_a_peer_that_waits_for_it() {
        let mut claims = Claims::default();
        let first = claims.request(0..10, Use::Read, Holder::Program);
        assert!(claims.grant(first));
        let put = claims.request(0..20, Use::Write, Holder::Peer);
        let second = claims.request(10..20, Use::Write, Holder::Program);
        assert!(!claims.grant(put) && claims.grant(second));
        claims.release(first);
        assert!(!claims.grant(put));
        claims.release(second);
        assert!(claims.grant(put));
    }
}
