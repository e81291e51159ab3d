//! First-in, first-out queues by key, from whose middle an entry can leave.

use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;

use super::Key;

/// Beyond every entry, so that one bounds check also tests for it.
const NONE: u32 = u32::MAX;

#[derive(Clone, Copy, Debug)]
struct Ends {
    first: u32,
    last: u32,
}

const EMPTY: Ends = Ends {
    first: NONE,
    last: NONE,
};

#[derive(Clone, Copy, Debug)]
struct Neighbours {
    previous: u32,
    next: u32,
}

#[derive(Debug)]
pub(super) struct Queues {
    /// One queue lives outside the map, so a program that waits on one key at a time never hashes.
    near_key: Key,
    near: Ends,
    far: FxHashMap<Key, Ends>,
    neighbours: Vec<Neighbours>,
}

impl Default for Queues {
    fn default() -> Self {
        Self {
            near_key: Key::default(),
            near: EMPTY,
            far: FxHashMap::default(),
            neighbours: Vec::new(),
        }
    }
}

impl Queues {
    #[inline]
    pub fn first(&self, key: Key) -> Option<u32> {
        if key != self.near_key {
            return self.far.get(&key).map(|ends| ends.first);
        }
        (self.near.first != NONE).then_some(self.near.first)
    }

    #[inline(always)]
    pub fn push(&mut self, key: Key, index: u32) {
        if self.neighbours.len() <= index as usize {
            self.make_room(index);
        }
        if key != self.near_key {
            if self.near.first != NONE || !self.far.is_empty() {
                return self.push_far(key, index);
            }
            self.near_key = key;
        }
        link(&mut self.neighbours, &mut self.near, index);
    }

    #[inline(never)]
    fn push_far(&mut self, key: Key, index: u32) {
        let ends = match self.far.entry(key) {
            Entry::Vacant(_) if self.near.first == NONE => {
                self.near_key = key;
                &mut self.near
            }
            entry => entry.or_insert(EMPTY),
        };
        link(&mut self.neighbours, ends, index);
    }

    #[cold]
    fn make_room(&mut self, index: u32) {
        let unlinked = Neighbours {
            previous: NONE,
            next: NONE,
        };
        self.neighbours.resize(index as usize + 1, unlinked);
    }

    /// Removes and returns the first entry under `key`.
    #[inline(always)]
    pub fn pop(&mut self, key: Key) -> Option<u32> {
        self.take(key, None)
    }

    /// `index` must be queued under `key`.
    #[inline]
    pub fn remove(&mut self, key: Key, index: u32) {
        self.take(key, Some(index));
    }

    #[inline(always)]
    fn take(&mut self, key: Key, index: Option<u32>) -> Option<u32> {
        if key == self.near_key {
            return unlink(&mut self.neighbours, &mut self.near, index);
        }
        self.take_far(key, index)
    }

    fn take_far(&mut self, key: Key, index: Option<u32>) -> Option<u32> {
        if self.far.is_empty() {
            return None;
        }
        let Entry::Occupied(mut queue) = self.far.entry(key) else {
            return None;
        };
        // Among many keys, a look at a lone entry's neighbours would only miss the cache.
        if queue.get().first == queue.get().last {
            return Some(queue.remove().first);
        }
        unlink(&mut self.neighbours, queue.get_mut(), index)
    }

    /// The entry behind `index` in its queue.
    pub fn after(&self, index: u32) -> Option<u32> {
        Some(self.neighbours[index as usize].next).filter(|&next| next != NONE)
    }
}

#[inline(always)]
fn link(neighbours: &mut [Neighbours], ends: &mut Ends, index: u32) {
    let previous = std::mem::replace(&mut ends.last, index);
    neighbours[index as usize] = Neighbours {
        previous,
        next: NONE,
    };
    match neighbours.get_mut(previous as usize) {
        Some(before) => before.next = index,
        None => ends.first = index,
    }
}

#[inline(always)]
fn unlink(neighbours: &mut [Neighbours], ends: &mut Ends, index: Option<u32>) -> Option<u32> {
    let index = index.unwrap_or(ends.first);
    let &Neighbours { previous, next } = neighbours.get(index as usize)?;
    match neighbours.get_mut(previous as usize) {
        Some(before) => before.next = next,
        None => ends.first = next,
    }
    match neighbours.get_mut(next as usize) {
        Some(after) => after.previous = previous,
        None => ends.last = previous,
    }
    Some(index)
}
