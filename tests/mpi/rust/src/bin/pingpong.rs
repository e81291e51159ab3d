//! A checked ping-pong between two ranks. Prints each size, a tab, and microseconds one way.

use std::time::Instant;

use intact_mpi_programs::{assert_pattern, pattern};
use mpi::traits::*;

/// Name, bytes and round trips.
const SIZES: [(&str, usize, u32); 6] = [
    ("8 B", 8, 10_000),
    ("256 B", 256, 10_000),
    ("4 KiB", 4 << 10, 5_000),
    ("64 KiB", 64 << 10, 2_000),
    ("1 MiB", 1 << 20, 200),
    ("16 MiB", 16 << 20, 20),
];

fn main() {
    let universe = mpi::initialize().expect("MPI starts once");
    let world = universe.world();
    assert_eq!(world.size(), 2, "run this on two ranks");
    let serves = world.rank() == 0;
    let peer = world.process_at_rank(1 - world.rank());

    for (name, length, trips) in SIZES {
        let mut ball = if serves {
            pattern(0, length, length)
        } else {
            vec![0; length]
        };
        // The same bytes go to and fro, so damage on any trip is still there at the end.
        let mut rally = |trips| {
            let started = Instant::now();
            for _ in 0..trips {
                if serves {
                    peer.send(&ball[..]);
                }
                peer.receive_into(&mut ball[..]);
                if !serves {
                    peer.send(&ball[..]);
                }
            }
            started.elapsed()
        };
        rally(trips / 10);
        let microseconds = rally(trips).as_secs_f64() * 1e6 / f64::from(2 * trips);
        assert_pattern(&ball, 0, length, length);
        if serves {
            println!("{name}\t{microseconds:.2}");
        }
    }
}
