//! The matching queues against two lists that are searched from the front.

use intact_btl::PeerId;
use intact_pml::matching::{PostedReceives, UnexpectedMessages};
use intact_pml::{Envelope, Pattern};

use crate::Reached;
use crate::input::Input;

// Zeros are there because a wild field is keyed as zero.
const CONTEXTS: [u32; 2] = [0, u32::MAX];
const PEERS: [u32; 3] = [0, 1, u32::MAX];
const TAGS: [i32; 5] = [0, 1, i32::MAX, -1, i32::MIN];

/// MPI's rule, but for negative tags, which only their own number takes.
pub(crate) fn takes(pattern: &Pattern, message: &Envelope) -> bool {
    pattern.context == message.context
        && pattern.peer.is_none_or(|peer| peer == message.peer)
        && (pattern.tag).map_or(message.tag >= 0, |tag| tag == message.tag)
}

fn envelope(input: &mut Input<'_>) -> Envelope {
    Envelope {
        peer: PeerId(input.pick(&PEERS)),
        context: input.pick(&CONTEXTS),
        tag: input.pick(&TAGS),
        source: 0,
    }
}

fn pattern(input: &mut Input<'_>) -> Pattern {
    let exact = envelope(input);
    Pattern {
        context: exact.context,
        peer: (!input.one_in(3)).then_some(exact.peer),
        tag: (!input.one_in(3)).then_some(exact.tag),
    }
}

/// The lowest free index from a chosen one on, so indices are reused in any order.
fn free_index<T>(input: &mut Input<'_>, entries: &[(u32, T)]) -> u32 {
    (input.below(8) as u32..u32::MAX)
        .find(|&index| entries.iter().all(|entry| entry.0 != index))
        .expect("the list is short")
}

/// Takes a series of posts, arrivals, probes and withdrawals from `data`.
pub fn explore(data: &[u8]) -> Reached {
    let (input, mut reached) = (&mut Input(data), Reached::new());
    let mut posted = PostedReceives::default();
    let mut unexpected = UnexpectedMessages::default();
    let mut receives: Vec<(u32, Pattern)> = Vec::new();
    let mut messages: Vec<(u32, Envelope)> = Vec::new();
    while !input.is_empty() {
        match input.below(10) {
            0..4 => {
                let message = envelope(input);
                let mut takers = (0..receives.len()).filter(|&at| takes(&receives[at].1, &message));
                let first = takers.next();
                if takers.any(|at| first.is_some_and(|first| receives[first].1 != receives[at].1)) {
                    reached.insert("rival receives".into());
                }
                assert_eq!(posted.take(&message), first.map(|at| receives.remove(at).0));
                if first.is_none() {
                    let index = free_index(input, &messages);
                    unexpected.add(index, message);
                    messages.push((index, message));
                }
            }
            step @ 4..8 => {
                let (pattern, is_probe) = (pattern(input), step == 7);
                let first = messages.iter().position(|(_, it)| takes(&pattern, it));
                assert_eq!(unexpected.find(&pattern), first.map(|at| messages[at].0));
                match first {
                    _ if is_probe => {}
                    Some(at) => {
                        unexpected.remove(messages.remove(at).0);
                        reached.insert("unexpected message taken".into());
                    }
                    None => {
                        let index = free_index(input, &receives);
                        posted.post(index, &pattern);
                        receives.push((index, pattern));
                    }
                }
            }
            8 => {
                if let Some(at) = input.index(receives.len()) {
                    let (index, pattern) = receives.remove(at);
                    posted.withdraw(index, &pattern);
                    reached.insert("receive withdrawn".into());
                }
            }
            _ => {
                if let Some(at) = input.index(messages.len()) {
                    unexpected.remove(messages.remove(at).0);
                    reached.insert("message withdrawn".into());
                }
            }
        }
        assert_eq!(posted.is_empty(), receives.is_empty());
    }
    reached
}
