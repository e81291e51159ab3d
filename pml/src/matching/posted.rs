//! Receives that wait for a message.

use super::queues::Queues;
use super::{EXACT, Key, Pattern, SHAPES};
use crate::Envelope;

/// Finds the receive that takes a message.
#[derive(Debug, Default)]
pub struct PostedReceives {
    queues: Queues,
    /// When each index was posted.
    turns: Vec<u64>,
    next_turn: u64,
    by_shape: [usize; SHAPES],
    len: usize,
}

impl PostedReceives {
    /// Whether none waits.
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Adds a receive behind all others.
    #[inline(always)]
    pub fn post(&mut self, index: u32, pattern: &Pattern) {
        if self.turns.len() <= index as usize {
            self.make_room(index);
        }
        self.turns[index as usize] = self.next_turn;
        self.next_turn += 1;
        self.by_shape[pattern.shape()] += 1;
        self.len += 1;
        self.queues.push(pattern.key(), index);
    }

    #[cold]
    fn make_room(&mut self, index: u32) {
        self.turns.resize(index as usize + 1, 0);
    }

    /// Withdraws a receive that was posted with `pattern`.
    pub fn withdraw(&mut self, index: u32, pattern: &Pattern) {
        self.by_shape[pattern.shape()] -= 1;
        self.len -= 1;
        self.queues.remove(pattern.key(), index);
    }

    /// Removes the receive that takes `message`. Of several, it is the one posted first
    /// (MPI 4.1, section 3.5, "Order").
    #[inline(always)]
    pub fn take(&mut self, message: &Envelope) -> Option<u32> {
        if self.by_shape[EXACT] != self.len {
            return self.take_among_wildcards(*message);
        }
        let index = self.queues.pop(Key::of_message(EXACT, message)?)?;
        self.by_shape[EXACT] -= 1;
        self.len -= 1;
        Some(index)
    }

    #[inline(never)]
    fn take_among_wildcards(&mut self, message: Envelope) -> Option<u32> {
        let (index, shape, key) = (0..SHAPES)
            .filter(|&shape| self.by_shape[shape] > 0)
            .filter_map(|shape| {
                let key = Key::of_message(shape, &message)?;
                Some((self.queues.first(key)?, shape, key))
            })
            .min_by_key(|&(index, ..)| self.turns[index as usize])?;
        self.queues.remove(key, index);
        self.by_shape[shape] -= 1;
        self.len -= 1;
        Some(index)
    }
}
