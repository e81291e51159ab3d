//! Segments' keys, with and without a right CRC.

use intact_crc::crc32c;
use intact_rma::{Key, KeyError, Rights};

use crate::Reached;
use crate::input::Input;

/// Whatever opens has that one encoding, so that its CRC stands for its fields.
fn open(bytes: &[u8]) -> &'static str {
    match Key::decode(bytes) {
        Ok(key) => {
            assert!(bytes.len() <= Key::MAX_BYTES && key.encode() == bytes);
            assert!(bytes.ends_with(&key.crc().to_le_bytes()));
            "key"
        }
        Err(KeyError::Damaged) => "senseless key",
        Err(KeyError::Version(_)) => "key of another version",
    }
}

fn sealed(covered: &[u8]) -> Vec<u8> {
    [covered, &crc32c(0, covered).to_le_bytes()].concat()
}

/// Runs one input.
pub fn explore(data: &[u8]) -> Reached {
    let input = &mut Input(data);
    let key = Key {
        owner: input.u32(),
        segment: input.u64(),
        secret: input.u64(),
        len: input.u64(),
        rights: Rights {
            read: input.one_in(2),
            write: input.one_in(2),
        },
        parts: (0..input.below(3))
            .map(|_| (input.below(40), input.pick(&["", "sm", "verbs"])))
            .map(|(len, name)| (name.into(), data[..len.min(data.len())].to_vec()))
            .collect(),
    };
    let mut bytes = key.encode();
    assert_eq!(Key::decode(&bytes), Ok(key));
    let at = input.below(bytes.len());
    bytes[at] ^= input.u8().max(1);
    assert_eq!(Key::decode(&bytes), Err(KeyError::Damaged));

    let candidates = [
        data.to_vec(),
        sealed(data),
        sealed(&bytes[..bytes.len() - 4]),
    ];
    candidates.iter().map(|bytes| open(bytes).into()).collect()
}
