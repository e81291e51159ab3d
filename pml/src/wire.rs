//! The frame header and the control payloads. `docs/protocol.md` has the layout as tables.

use intact_bml::Stamp;
use intact_btl::{MAX_RAILS, PeerId, RawHeader, Remote};
use intact_crc::WordCrc;
use intact_mem::Handle;
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::Envelope;

/// The most frames in flight on one lane.
pub const WINDOW: usize = 256;

const MATCH: u64 = 1;
const RNDV: u64 = 2;
const CTS: u64 = 3;
const DEMAND: u64 = 4;
const CLOSE: u64 = 5;
const DATA: u64 = 6;
const STATUS: u64 = 7;
const FAIL: u64 = 8;
const OFFER: u64 = 9;
const PUT: u64 = 10;
const FIN: u64 = 11;
const KIND: u64 = 0xf;
const RAIL_SHIFT: u32 = 4;
const RESENT: u64 = 1 << 8;
const WANTS_ACK: u64 = 1 << 9;
/// Three flags whose meaning depends on the kind.
const FIRST: u64 = 1 << 10;
const SECOND: u64 = 1 << 11;
const THIRD: u64 = 1 << 12;
const CROWDED: u64 = 1 << 13;
const FIELD_SHIFT: u32 = 64 - Handle::BITS;

/// What a frame is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "the variants explain their fields")]
pub enum Body {
    /// An eager message, which is the payload.
    Match { context: u32, source: i32, tag: i32 },
    /// Announces a message. The payload is an [`Announcement`].
    Rndv { context: u32, source: i32, tag: i32 },
    /// Clears `send` to stream. If it was not `expected`, its head start was discarded. A
    /// receive that is `copy_only` has gaps or is too short, and takes no offers.
    Cts {
        send: Handle,
        expected: bool,
        copy_only: bool,
    },
    /// Asks for at least `credit`. The frame that acknowledges this carries the answer.
    Demand { credit: u32 },
    /// The sender has left, and all that it sent is acknowledged. It repeats the bulk lane's last
    /// acknowledgement, since nothing follows it to make up for a lost STATUS.
    Close { bulk_ack: u32 },
    /// A fragment of `send`. A head start names its RNDV's sequence number in `after`, and has an
    /// offset below 2^32. A `spoiled` one only takes up its place, and fails the message.
    Data {
        send: Handle,
        offset: u64,
        after: Option<u32>,
        spoiled: bool,
    },
    /// Acknowledges. The header's sequence number is the bulk lane's acknowledgement, and `seen`
    /// is the latest number on rail 0. The payload is empty or a [`Gaps`]. A `probe` asks for a
    /// STATUS back on the same rail. A `busy` peer wants no DATA resent for now, and one that is
    /// `copying` wants no offers.
    Status {
        seen: u32,
        probe: bool,
        busy: bool,
        copying: bool,
    },
    /// Stands for the DATA frame with this sequence number, to be moved by get or by `put`. The
    /// payload is an [`Offer`]. This is ob1's RGET, for one fragment.
    Offer {
        send: Handle,
        offset: u64,
        put: bool,
    },
    /// Asks for one write of the fragment offered as `sequence` on the offerer's `rail`. The
    /// payload is a [`Target`].
    Put { sequence: u32, rail: u8 },
    /// That write has ended.
    Fin { sequence: u32, outcome: PutOutcome },
    /// The sender has given up on the receiver.
    Fail { code: u8 },
}

/// How a write that a PUT asked for has ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PutOutcome {
    /// All of it has landed.
    Written = 0,
    /// None of it ever will.
    NotStarted = 1,
    /// Parts may land at any time, until the receiver fences the rail.
    Broken = 2,
}

/// A [`Body`] as the last two words of a header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PackedBody([u64; 2]);

#[inline(always)]
fn pair(low: u32, high: u32) -> u64 {
    u64::from(low) | u64::from(high) << 32
}

#[inline(always)]
fn halves(word: u64) -> (u32, u32) {
    (word as u32, (word >> 32) as u32)
}

#[inline(always)]
fn flag(bit: u64, set: bool) -> u64 {
    if set { bit } else { 0 }
}

impl Body {
    /// The form for the wire.
    #[inline(always)]
    pub fn pack(self) -> PackedBody {
        let envelope = |kind, context: u32, source: i32, tag: i32| {
            (kind, u64::from(context), pair(source as u32, tag as u32))
        };
        let (kind, field, last) = match self {
            Self::Match {
                context,
                source,
                tag,
            } => envelope(MATCH, context, source, tag),
            Self::Rndv {
                context,
                source,
                tag,
            } => envelope(RNDV, context, source, tag),
            Self::Cts {
                send,
                expected,
                copy_only,
            } => (
                CTS | flag(FIRST, expected) | flag(SECOND, copy_only),
                send.to_bits(),
                0,
            ),
            Self::Demand { credit } => (DEMAND, credit.into(), 0),
            Self::Close { bulk_ack } => (CLOSE, bulk_ack.into(), 0),
            Self::Data {
                send,
                offset,
                after,
                spoiled,
            } => (
                DATA | flag(FIRST, after.is_some()) | flag(SECOND, spoiled),
                send.to_bits(),
                after.map_or(offset, |after| pair(offset as u32, after)),
            ),
            Self::Status {
                seen,
                probe,
                busy,
                copying,
            } => (
                STATUS | flag(FIRST, probe) | flag(SECOND, busy) | flag(THIRD, copying),
                seen.into(),
                0,
            ),
            Self::Offer { send, offset, put } => (OFFER | flag(THIRD, put), send.to_bits(), offset),
            Self::Put { sequence, rail } => (PUT, sequence.into(), rail.into()),
            Self::Fin { sequence, outcome } => (FIN, sequence.into(), outcome as u64),
            Self::Fail { code } => (FAIL, code.into(), 0),
        };
        PackedBody([kind | field << FIELD_SHIFT, last])
    }
}

impl PackedBody {
    /// Of no kind.
    pub(crate) const BLANK: Self = Self([0; 2]);

    /// The body, unless its kind is unknown.
    #[inline(always)]
    pub fn unpack(self) -> Option<Body> {
        let [word, last] = self.0;
        let field = word >> FIELD_SHIFT;
        let (first, second) = (word & FIRST != 0, word & SECOND != 0);
        let (low, high) = halves(last);
        let (context, source, tag) = (field as u32, low as i32, high as i32);
        let send = Handle::from_bits(field);
        Some(match word & KIND {
            MATCH => Body::Match {
                context,
                source,
                tag,
            },
            RNDV => Body::Rndv {
                context,
                source,
                tag,
            },
            CTS => Body::Cts {
                send,
                expected: first,
                copy_only: second,
            },
            DEMAND => Body::Demand {
                credit: field as u32,
            },
            CLOSE => Body::Close {
                bulk_ack: field as u32,
            },
            DATA => Body::Data {
                send,
                offset: self.place().0,
                after: self.place().1,
                spoiled: second,
            },
            STATUS => Body::Status {
                seen: field as u32,
                probe: first,
                busy: second,
                copying: word & THIRD != 0,
            },
            OFFER => Body::Offer {
                send,
                offset: last,
                put: word & THIRD != 0,
            },
            PUT => Body::Put {
                sequence: field as u32,
                rail: last as u8 % MAX_RAILS as u8,
            },
            FIN => Body::Fin {
                sequence: field as u32,
                outcome: match last {
                    0 => PutOutcome::Written,
                    1 => PutOutcome::NotStarted,
                    _ => PutOutcome::Broken,
                },
            },
            FAIL => Body::Fail { code: field as u8 },
            _ => return None,
        })
    }

    /// Whether it is a MATCH frame.
    #[inline(always)]
    pub(crate) fn is_match(self) -> bool {
        self.0[0] & KIND == MATCH
    }

    /// Whether it is a DATA frame that is neither spoiled nor a repair.
    #[inline(always)]
    pub(crate) fn is_plain_data(self) -> bool {
        self.0[0] & (KIND | SECOND | RESENT) == DATA
    }

    /// Whether its payload is a user's data, and not the protocol's.
    #[inline(always)]
    pub(crate) fn carries_data(self) -> bool {
        self.is_match() || self.0[0] & KIND == DATA
    }

    /// The envelope of a MATCH or RNDV frame from `peer`.
    #[inline(always)]
    pub(crate) fn envelope(self, peer: PeerId) -> Envelope {
        let (source, tag) = halves(self.0[1]);
        Envelope {
            peer,
            context: (self.0[0] >> FIELD_SHIFT) as u32,
            tag: tag as i32,
            source: source as i32,
        }
    }

    /// The send that a DATA frame belongs to.
    #[inline(always)]
    pub(crate) fn send(self) -> Handle {
        Handle::from_bits(self.0[0] >> FIELD_SHIFT)
    }

    /// A DATA frame's `offset` and `after`.
    #[inline(always)]
    pub(crate) fn place(self) -> (u64, Option<u32>) {
        let (low, high) = halves(self.0[1]);
        match self.0[0] & FIRST {
            0 => (self.0[1], None),
            _ => (low.into(), Some(high)),
        }
    }

    /// The offer that stands for this DATA frame, which is no head start.
    pub(crate) fn as_offer(self, put: bool) -> Self {
        Self([
            self.0[0] & !(KIND | WANTS_ACK) | OFFER | flag(THIRD, put),
            self.0[1],
        ])
    }

    /// The DATA frame that this offer stands for.
    pub(crate) fn as_data(self) -> Self {
        Self([
            self.0[0] & !(KIND | FIRST | SECOND | THIRD) | DATA,
            self.0[1],
        ])
    }

    pub(crate) fn is_offer(self) -> bool {
        self.0[0] & KIND == OFFER
    }

    /// Marks a DATA frame as spoiled.
    pub(crate) fn spoiled(self) -> Self {
        Self([self.0[0] | SECOND, self.0[1]])
    }

    /// Marks the frame as making up for damage or loss. One that was only turned away is no repair.
    #[inline(always)]
    pub fn resent(self, resent: bool) -> Self {
        Self([self.0[0] | flag(RESENT, resent), self.0[1]])
    }

    /// Whether the frame is so marked.
    #[inline(always)]
    pub fn is_resent(self) -> bool {
        self.0[0] & RESENT != 0
    }

    /// Marks a STATUS whose sender has lately turned away early frames for lack of room.
    #[inline(always)]
    pub fn crowded(self, crowded: bool) -> Self {
        Self([self.0[0] | flag(CROWDED, crowded), self.0[1]])
    }

    /// Whether a STATUS is so marked.
    #[inline(always)]
    pub fn is_crowded(self) -> bool {
        self.0[0] & CROWDED != 0
    }

    /// Asks for an acknowledgement at once.
    #[inline(always)]
    pub fn wanting_ack(self, wanted: bool) -> Self {
        Self([self.0[0] | flag(WANTS_ACK, wanted), self.0[1]])
    }

    /// Whether it asks for an acknowledgement at once.
    #[inline(always)]
    pub fn wants_ack(self) -> bool {
        self.0[0] & WANTS_ACK != 0
    }
}

/// A header whose CRC is right.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// The CRC of the payload.
    pub payload_crc: u32,
    /// The frame's place in its lane.
    pub sequence: u32,
    /// The next frame that the sender expects on the message lane.
    pub ack: u32,
    /// How much credit the sender has granted in all.
    pub credit: u32,
    /// The frame's place on its rail.
    pub stamp: Stamp,
    /// The rest.
    pub body: PackedBody,
}

/// Seals or opens the headers that go from one process to another.
#[derive(Clone, Copy, Debug)]
pub struct Seal {
    crc: WordCrc,
    seed: u32,
}

const RAIL: u64 = (MAX_RAILS as u64 - 1) << RAIL_SHIFT;

impl Seal {
    /// For frames between the processes with these tokens, so that a stray frame fails.
    pub fn new(sender: u64, receiver: u64) -> Self {
        let crc = WordCrc::new();
        let seed = crc.of(0, [sender, receiver]);
        Self { crc, seed }
    }

    /// The payload's length stands in for the CRC's own field, so a frame cut short fails too.
    #[inline(always)]
    fn crc(self, mut words: RawHeader, payload_len: usize) -> u32 {
        words[0] = pair(payload_len as u32, halves(words[0]).1);
        self.crc.of(self.seed, words)
    }

    /// The header as it goes on the wire.
    #[inline(always)]
    pub fn close(self, header: Header, payload_len: usize) -> RawHeader {
        let mut words = [
            pair(0, header.payload_crc),
            pair(header.sequence, header.ack),
            pair(header.stamp.number, header.credit),
            header.body.0[0] | (u64::from(header.stamp.rail) << RAIL_SHIFT) & RAIL,
            header.body.0[1],
        ];
        words[0] |= u64::from(self.crc(words, payload_len));
        words
    }

    /// The header, if it is undamaged and meant for us.
    #[inline(always)]
    pub fn open(self, words: RawHeader, payload_len: usize) -> Option<Header> {
        let (header_crc, payload_crc) = halves(words[0]);
        if self.crc(words, payload_len) != header_crc {
            return None;
        }
        let (sequence, ack) = halves(words[1]);
        let (number, credit) = halves(words[2]);
        let rail = ((words[3] & RAIL) >> RAIL_SHIFT) as u8;
        Some(Header {
            payload_crc,
            sequence,
            ack,
            credit,
            stamp: Stamp { rail, number },
            body: PackedBody([words[3] & !RAIL, words[4]]),
        })
    }
}

/// Where the counters of the process with this token start. Starting anywhere makes their wrap an
/// everyday event.
pub fn first_number(token: u64) -> u32 {
    token as u32
}

/// The payload of RNDV.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Announcement {
    /// The message's length.
    pub length: U64,
    /// The bits of the sender's [`Handle`].
    pub send: U64,
}

/// Registered memory at the frame's sender.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Target {
    address: U64,
    key: U64,
}

impl Target {
    /// The bytes at `address`, which `key` opens.
    pub fn new(address: u64, key: u64) -> Self {
        Self {
            address: address.into(),
            key: key.into(),
        }
    }

    /// What a transport takes.
    pub fn remote(self) -> Remote {
        Remote {
            address: self.address.get(),
            key: self.key.get(),
        }
    }
}

impl From<Remote> for Target {
    fn from(remote: Remote) -> Self {
        Self::new(remote.address, remote.key)
    }
}

/// The payload of OFFER.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Offer {
    /// The fragment's length.
    pub length: U32,
    /// Its CRC.
    pub crc: U32,
    /// Where to get it. Zero for a put.
    pub source: Target,
}

/// Which frames from a lane's acknowledgement on have arrived.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(transparent)]
pub struct Bitmap([u8; WINDOW / 8]);

impl Bitmap {
    pub(crate) fn set(&mut self, index: usize) {
        self.0[index / 8] |= 1 << (index % 8);
    }

    pub(crate) fn get(&self, index: usize) -> bool {
        (self.0.get(index / 8)).is_some_and(|byte| byte & (1 << (index % 8)) != 0)
    }
}

/// The payload of STATUS, when frames wait behind a gap or several rails are in use.
#[derive(Clone, Copy, Debug, Default, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct Gaps {
    /// For the message lane.
    pub messages: Bitmap,
    /// For the bulk lane.
    pub bulk: Bitmap,
    /// Offers that have arrived, and whose bytes are not yet verified.
    pub fetching: Bitmap,
    /// The latest number seen on each rail.
    pub seen: [U32; MAX_RAILS],
}

const _: () = assert!(size_of::<Announcement>() == 16 && size_of::<Gaps>() == 128);
const _: () = assert!(size_of::<Target>() == 16 && size_of::<Offer>() == 24);

#[cfg(test)]
mod tests {
    use super::*;

    fn header(body: Body) -> Header {
        Header {
            payload_crc: 0x0102_0304,
            sequence: 5,
            ack: 6,
            credit: 7,
            stamp: Stamp { rail: 3, number: 8 },
            body: body.pack(),
        }
    }

    const EAGER: Body = Body::Match {
        context: 9,
        source: 10,
        tag: -11,
    };

    #[test]
    fn the_layout_is_the_documented_one() {
        let words = Seal::new(1, 2).close(header(EAGER), 12);
        assert_eq!(words[0] >> 32, 0x0102_0304);
        let rest = [6 << 32 | 5, 7 << 32 | 8, 0x9_0031, 0xffff_fff5_0000_000a];
        assert_eq!(words[1..], rest);
        let covered = [
            1,
            2,
            0x0102_0304_0000_000c,
            rest[0],
            rest[1],
            rest[2],
            rest[3],
        ];
        let bytes: Vec<u8> = covered.iter().flat_map(|word| word.to_le_bytes()).collect();
        assert_eq!(words[0] as u32, intact_crc::crc32c(0, &bytes));
    }

    #[test]
    fn any_flipped_bit_wrong_length_or_wrong_process_fails() {
        let seal = Seal::new(1, 2);
        let words = seal.close(header(EAGER), 12);
        assert_eq!(seal.open(words, 12), Some(header(EAGER)));
        for bit in 0..320 {
            let mut damaged = words;
            damaged[bit / 64] ^= 1 << (bit % 64);
            assert_eq!(seal.open(damaged, 12), None);
        }
        assert_eq!(seal.open(words, 11), None);
        assert_eq!(Seal::new(2, 1).open(words, 12), None);
        assert_eq!(Seal::new(1, 3).open(words, 12), None);
    }

    #[test]
    fn offsets_keep_all_64_bits() {
        let body = Body::Data {
            send: Handle::from_bits(u64::MAX),
            offset: u64::MAX - 1,
            after: None,
            spoiled: true,
        };
        assert_eq!(body.pack().unpack(), Some(body));
    }
}
