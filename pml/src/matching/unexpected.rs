//! Messages that wait for a receive.

use super::queues::Queues;
use super::{Key, Pattern, SHAPES};
use crate::Envelope;

/// Finds the message that a receive takes.
#[derive(Debug, Default)]
pub struct UnexpectedMessages {
    envelopes: Vec<Envelope>,
    /// One queue of them all.
    arrivals: Queues,
    /// An index for each shape of pattern. One is built when a pattern first needs it, and kept up
    /// until no message is left, so a program pays only for the shapes that it uses.
    indexes: [Queues; SHAPES],
    indexed: [bool; SHAPES],
    len: usize,
}

impl UnexpectedMessages {
    /// Adds a message behind all others.
    pub fn add(&mut self, index: u32, envelope: Envelope) {
        if self.envelopes.len() <= index as usize {
            self.envelopes.resize(index as usize + 1, envelope);
        }
        self.envelopes[index as usize] = envelope;
        self.arrivals.push(Key::default(), index);
        self.len += 1;
        for shape in (0..SHAPES).filter(|&shape| self.indexed[shape]) {
            if let Some(key) = Key::of_message(shape, &envelope) {
                self.indexes[shape].push(key, index);
            }
        }
    }

    /// The message that `pattern` takes. Of several, it is the one that came first, so messages
    /// from one sender do not overtake each other (MPI 4.1, section 3.5, "Order").
    #[inline(always)]
    pub fn find(&mut self, pattern: &Pattern) -> Option<u32> {
        if self.len == 0 {
            return None;
        }
        self.look_up(*pattern)
    }

    #[inline(never)]
    fn look_up(&mut self, pattern: Pattern) -> Option<u32> {
        let shape = pattern.shape();
        if !self.indexed[shape] {
            self.build_index(shape);
        }
        self.indexes[shape].first(pattern.key())
    }

    fn build_index(&mut self, shape: usize) {
        self.indexed[shape] = true;
        let mut next = self.arrivals.first(Key::default());
        while let Some(index) = next {
            if let Some(key) = Key::of_message(shape, &self.envelopes[index as usize]) {
                self.indexes[shape].push(key, index);
            }
            next = self.arrivals.after(index);
        }
    }

    /// Removes a message that was added.
    pub fn remove(&mut self, index: u32) {
        self.arrivals.remove(Key::default(), index);
        for shape in (0..SHAPES).filter(|&shape| self.indexed[shape]) {
            if let Some(key) = Key::of_message(shape, &self.envelopes[index as usize]) {
                self.indexes[shape].remove(key, index);
            }
        }
        self.len -= 1;
        if self.len == 0 {
            self.indexed = [false; SHAPES];
        }
    }
}
