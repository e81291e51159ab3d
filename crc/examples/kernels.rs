//! Times each kernel and operation on one core with warm caches, beside `memcpy` and the libraries.
//!
//! Run `cargo run --release -p intact-crc --example kernels`. Contenders take turns and each keeps
//! its best round, so a disturbance cannot favour one of them.
#![allow(unsafe_code)]

use std::hint::black_box;
use std::time::{Duration, Instant};

use intact_crc::{Algorithm, Checksum, Kernel};

const SIZES: [usize; 8] = [
    64,
    256,
    1 << 10,
    4 << 10,
    8 << 10,
    32 << 10,
    256 << 10,
    1 << 20,
];
const BYTES_PER_TURN: usize = 2 << 20;
const TIME_PER_SIZE: Duration = Duration::from_millis(600);
const PAGE: usize = 4096;

/// Three slices of one length.
struct Buffers<'a> {
    src: &'a [u8],
    dst: &'a mut [u8],
    second: &'a mut [u8],
}

struct Contender {
    name: String,
    /// Runs one turn and returns its speed in GB/s.
    turn: Box<dyn Fn(&mut Buffers) -> f64>,
}

fn contender(name: impl Into<String>, op: impl Fn(&mut Buffers) -> u32 + 'static) -> Contender {
    let turn = move |buffers: &mut Buffers| {
        let start = Instant::now();
        for _ in 0..BYTES_PER_TURN / buffers.src.len() {
            black_box(op(black_box(buffers)));
        }
        BYTES_PER_TURN as f64 / start.elapsed().as_secs_f64() / 1e9
    };
    Contender {
        name: name.into(),
        turn: Box::new(turn),
    }
}

fn baselines() -> [Contender; 5] {
    [
        contender("memcpy", |b| {
            b.dst.copy_from_slice(b.src);
            0
        }),
        contender("crc32c crate", |b| crc32c::crc32c(b.src)),
        contender("crc32fast crate", |b| crc32fast::hash(b.src)),
        contender("memcpy, then crc32c", |b| {
            b.dst.copy_from_slice(b.src);
            crc32c::crc32c(b.dst)
        }),
        contender("memcpy, then crc32fast", |b| {
            b.dst.copy_from_slice(b.src);
            crc32fast::hash(b.dst)
        }),
    ]
}

fn operations(checksum: Checksum) -> [Contender; 4] {
    let name = checksum.kernel_name();
    [
        contender(format!("{name} update"), move |b| checksum.update(0, b.src)),
        contender(format!("{name} copy_in"), move |b| {
            // SAFETY: the slices are disjoint and of one length.
            unsafe { checksum.copy_in(0, b.src.as_ptr(), b.dst.as_mut_ptr(), b.src.len()) }
        }),
        contender(format!("{name} copy_in_twice"), move |b| {
            let (dst, second) = (b.dst.as_mut_ptr(), b.second.as_mut_ptr());
            // SAFETY: the slices are disjoint and of one length.
            unsafe { checksum.copy_in_twice(0, b.src.as_ptr(), dst, second, b.src.len()) }
        }),
        contender(format!("{name} copy_out"), move |b| {
            // SAFETY: the slices are disjoint and of one length.
            unsafe { checksum.copy_out(0, b.src.as_ptr(), b.dst.as_mut_ptr(), b.src.len()) }
        }),
    ]
}

/// Each contender's best speed on `size` bytes, with destinations `skew` bytes past a cache line.
fn race(contenders: &[Contender], size: usize, skew: usize) -> Vec<f64> {
    let mut memory = [(); 3].map(|()| vec![0; size + 2 * PAGE]);
    fastrand::Rng::with_seed(1).fill(&mut memory[0]);
    let [src, dst, second] = memory.each_mut().map(|memory| {
        let start = memory.as_ptr().align_offset(PAGE);
        &mut memory[start..]
    });
    // Different offsets in the page keep loads from aliasing recent stores.
    let mut buffers = Buffers {
        src: &src[..size],
        dst: &mut dst[PAGE / 2 + skew..][..size],
        second: &mut second[PAGE * 3 / 4 + skew..][..size],
    };
    let mut best = vec![0.0_f64; contenders.len()];
    let start = Instant::now();
    while start.elapsed() < TIME_PER_SIZE {
        for (contender, best) in contenders.iter().zip(&mut best) {
            *best = best.max((contender.turn)(&mut buffers));
        }
    }
    best
}

fn main() {
    let kernels = Kernel::available().filter_map(Checksum::with_kernel);
    let checksums = kernels.chain([Checksum::new(Algorithm::Crc32)]);
    let contenders: Vec<_> = baselines()
        .into_iter()
        .chain(checksums.flat_map(operations))
        .collect();

    let aligned = SIZES.map(|size| (size.to_string(), race(&contenders, size, 0)));
    let skewed = ("8192 +16".to_owned(), race(&contenders, 8192, 16));
    let columns: Vec<_> = aligned.into_iter().chain([skewed]).collect();

    print!("{:26}", "GB/s by bytes");
    for (heading, _) in &columns {
        print!("{heading:>9}");
    }
    for (row, contender) in contenders.iter().enumerate() {
        print!("\n{:26}", contender.name);
        for (_, speeds) in &columns {
            print!("{:9.1}", speeds[row]);
        }
    }
    println!("\nIn the last column, destinations start 16 bytes into a cache line.");
}
