//! Message contents that a receiver can work out for itself.

/// The bytes of message `number` from rank `source`.
pub fn pattern(source: i32, number: usize, length: usize) -> Vec<u8> {
    let mut state = ((source as u64) << 32 | number as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) | 1;
    let mut bytes = vec![0; length.next_multiple_of(8)];
    for word in bytes.chunks_exact_mut(8) {
        state ^= state << 13;
        state ^= state >> 7;
        state ^= state << 17;
        word.copy_from_slice(&state.to_le_bytes());
    }
    bytes.truncate(length);
    bytes
}

/// Panics, naming the first wrong byte, unless `bytes` is that message.
#[track_caller]
pub fn assert_pattern(bytes: &[u8], source: i32, number: usize, length: usize) {
    assert_eq!(bytes.len(), length, "wrong length");
    let wanted = pattern(source, number, length);
    if bytes != wanted {
        let at = bytes
            .iter()
            .zip(&wanted)
            .take_while(|(a, b)| a == b)
            .count();
        panic!("wrong data: byte {at} of {length}, in message {number} from {source}");
    }
}
