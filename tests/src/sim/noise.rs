//! Faults that strike single frames.

use intact_btl::{HEADER_BYTES, RawHeader};

use super::dice::Dice;

/// The chance of each fault, in percent of frames.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Noise {
    /// A bit or a burst of the header changes.
    pub header: usize,
    /// A bit or a burst of the payload changes.
    pub payload: usize,
    /// The payload loses its end.
    pub cut: usize,
    /// The frame vanishes.
    pub lose: usize,
    /// It goes to the wrong rank, or by the wrong rail.
    pub stray: usize,
    /// A second copy comes later.
    pub repeat: usize,
    /// It is late, and so are the frames behind it.
    pub delay: usize,
    /// The frames behind it overtake it.
    pub reorder: usize,
    /// The queue is full.
    pub full: usize,
    /// A put or get changes a bit or a burst.
    pub rdma_damage: usize,
    /// It ends part-way. The rest of a put lands later.
    pub rdma_broken: usize,
    /// It does not start, because the link is down or the system forbids it.
    pub rdma_refused: usize,
    /// It goes with a wrong key.
    pub wrong_key: usize,
    /// Memory cannot be registered.
    pub unregistered: usize,
}

impl Noise {
    /// Leaves most kinds out, since one kind of fault can hide the bugs that another would show.
    /// Under a fifth of the frames are ruined, which the default retry limit outlasts.
    pub(super) fn draw(dice: &mut Dice) -> Self {
        let mut chance = |most| usize::from(dice.percent(45)) * dice.scale(1..=most);
        Self {
            header: chance(4),
            payload: chance(7),
            cut: chance(2),
            lose: chance(5),
            stray: chance(2),
            repeat: chance(20),
            delay: chance(5),
            reorder: chance(20),
            full: chance(30),
            rdma_damage: chance(60),
            rdma_broken: chance(60),
            rdma_refused: chance(10),
            wrong_key: chance(10),
            unregistered: chance(10),
        }
    }
}

fn flip_burst(bytes: &mut [u8], dice: &mut Dice) {
    let first = dice.below(bytes.len() * 8);
    let len = if dice.percent(50) {
        1
    } else {
        dice.scale(2..=256)
    };
    for bit in first..(first + len).min(bytes.len() * 8) {
        if bit == first || dice.percent(50) {
            bytes[bit / 8] ^= 1 << (bit % 8);
        }
    }
}

pub(super) fn damage_header(header: &mut RawHeader, dice: &mut Dice) {
    let mut bytes = [0; HEADER_BYTES];
    flip_burst(&mut bytes, dice);
    for (word, flips) in header.iter_mut().zip(bytes.as_chunks().0) {
        *word ^= u64::from_le_bytes(*flips);
    }
}

pub(super) fn damage_payload(payload: &mut [u8], dice: &mut Dice) {
    flip_burst(payload, dice);
}
