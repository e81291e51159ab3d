//! A set of the rails to one peer.

use std::ops::BitOrAssign;

use intact_btl::MAX_RAILS;

const _: () = assert!(MAX_RAILS == u8::BITS as usize);

/// A set of rail indices. Iterating gives them in order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Rails(u8);

impl Rails {
    /// The set of `rail` alone.
    #[inline]
    pub fn only(rail: u8) -> Self {
        Self(1 << rail)
    }

    /// Whether it has no rail.
    #[inline]
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// How many rails it has.
    #[inline]
    pub fn len(self) -> usize {
        self.0.count_ones() as usize
    }

    /// Whether it has `rail`.
    #[inline]
    pub fn contains(self, rail: u8) -> bool {
        self.0 & (1 << rail) != 0
    }

    /// The same set, but for `rail`.
    #[inline]
    pub fn without(self, rail: u8) -> Self {
        Self(self.0 & !(1 << rail))
    }

    /// The member that follows `rail`, going round. It is `rail` if there is none.
    pub fn after(self, rail: u8) -> u8 {
        let later = self.into_iter().find(|&other| other > rail);
        later.or(self.into_iter().next()).unwrap_or(rail)
    }

    /// This set, or `other` if this is empty.
    #[inline]
    pub fn or(self, other: Self) -> Self {
        if self.is_empty() { other } else { self }
    }
}

impl BitOrAssign for Rails {
    #[inline]
    fn bitor_assign(&mut self, other: Self) {
        self.0 |= other.0;
    }
}

impl FromIterator<u8> for Rails {
    fn from_iter<I: IntoIterator<Item = u8>>(rails: I) -> Self {
        Self(rails.into_iter().fold(0, |set, rail| set | 1 << rail))
    }
}

/// The indices in a [`Rails`].
#[derive(Debug)]
pub struct Indices(Rails);

impl Iterator for Indices {
    type Item = u8;

    #[inline]
    fn next(&mut self) -> Option<u8> {
        let rail = (!self.0.is_empty()).then(|| self.0.0.trailing_zeros() as u8)?;
        self.0 = self.0.without(rail);
        Some(rail)
    }
}

impl IntoIterator for Rails {
    type Item = u8;
    type IntoIter = Indices;

    #[inline]
    fn into_iter(self) -> Indices {
        Indices(self)
    }
}
