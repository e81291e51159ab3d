//! Messages cost no allocation in steady state.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use crate::harness::as_job;

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: the system's allocator does all the work.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promise is the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise is the same.
        unsafe { System.dealloc(block, layout) }
    }
}

#[test]
fn a_steady_exchange_does_not_allocate_for_each_message() {
    const ROUNDS: usize = 1000;
    as_job(2, &[], |job| {
        let peer = 1 - job.rank();
        for len in [8, 1000, 100_000] {
            let (mut out, mut back) = (vec![1; len], vec![0; len]);
            let mut before = 0;
            for round in 0..2 * ROUNDS {
                if round == ROUNDS {
                    before = ALLOCATIONS.get();
                }
                let receive = job.start_receive(peer, 0, back);
                job.send(peer, 0, &out).unwrap();
                let (status, buffer) = receive.wait();
                status.unwrap();
                let send = job.start_send(peer, 1, buffer);
                job.receive(peer, 1, &mut out).unwrap();
                back = send.wait().1;
            }
            // A pool may still reach a new peak now and then.
            let allocations = ALLOCATIONS.get() - before;
            assert!(allocations < ROUNDS / 20, "{allocations} at {len} bytes");
        }
    });
}
