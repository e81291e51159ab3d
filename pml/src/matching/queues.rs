//! First-in, first-out queues by key, from whose middle an entry can leave.

use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;

use super::Key;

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
        let ends = if key == self.near_key {
            &mut self.near
        } else if self.near.first == NONE && !self.far.contains_key(&key) {
            self.near_key = key;
            &mut self.near
        } else {
            self.far.entry(key).or_insert(EMPTY)
        };
        let previous = std::mem::replace(&mut ends.last, index);
        match previous {
            NONE => ends.first = index,
            _ => self.neighbours[previous as usize].next = index,
        }
        self.neighbours[index as usize] = Neighbours {
            previous,
            next: NONE,
        };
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
        let taken = unlink(&mut self.neighbours, queue.get_mut(), index);
        if queue.get().first == NONE {
            queue.remove();
        }
        taken
    }

    /// The entry behind `index` in its queue.
    pub fn after(&self, index: u32) -> Option<u32> {
        Some(self.neighbours[index as usize].next).filter(|&next| next != NONE)
    }
}

#[inline(always)]
fn unlink(neighbours: &mut [Neighbours], ends: &mut Ends, index: Option<u32>) -> Option<u32> {
    let index = index.unwrap_or(ends.first);
    let &Neighbours { previous, next } = neighbours.get(index as usize)?;
    match previous {
        NONE => ends.first = next,
        _ => neighbours[previous as usize].next = next,
    }
    match next {
        NONE => ends.last = previous,
        _ => neighbours[next as usize].previous = previous,
    }
    Some(index)
}
