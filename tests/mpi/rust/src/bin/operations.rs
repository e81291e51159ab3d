//! MPI's operations through the `mpi` crate, round a ring of an even number of ranks.

use std::{ptr, thread};

use intact_mpi_programs::{assert_pattern, pattern};
use mpi::collective::SystemOperation;
use mpi::datatype::{MutView, UserDatatype, View};
use mpi::point_to_point::{Status, send_receive_into_with_tags};
use mpi::raw::FromRaw;
use mpi::request::scope;
use mpi::topology::{Color, InterCommunicator, Process, SimpleCommunicator};
use mpi::traits::*;
use mpi::{Threading, ffi};

const LENGTHS: [usize; 8] = [0, 1, 8, 255, 4096, 4097, 70_000, (1 << 20) + 1];
const GUARD: usize = 64;
const UNTOUCHED: u8 = 0xa5;

/// Room for one message, between guard zones.
struct Inbox(Vec<u8>);

impl Inbox {
    fn new(length: usize) -> Self {
        Self(vec![UNTOUCHED; length + 2 * GUARD])
    }

    fn room(&mut self) -> &mut [u8] {
        let end = self.0.len() - GUARD;
        &mut self.0[GUARD..end]
    }

    #[track_caller]
    fn assert_holds(&self, source: i32, number: usize, length: usize) {
        let (front, rest) = self.0.split_at(GUARD);
        let (data, back) = rest.split_at(length);
        assert_pattern(data, source, number, length);
        let untouched = front.iter().chain(back).all(|&byte| byte == UNTOUCHED);
        assert!(untouched, "stray write");
    }
}

struct Ring {
    world: SimpleCommunicator,
    rank: i32,
    next: i32,
    previous: i32,
}

impl Ring {
    fn new() -> Self {
        let world = SimpleCommunicator::world();
        let (rank, size) = (world.rank(), world.size());
        Self {
            world,
            rank,
            next: (rank + 1) % size,
            previous: (rank + size - 1) % size,
        }
    }

    fn to(&self) -> Process<'_> {
        self.world.process_at_rank(self.next)
    }

    fn from(&self) -> Process<'_> {
        self.world.process_at_rank(self.previous)
    }

    #[track_caller]
    fn assert_status(&self, status: Status, tag: i32, length: usize) {
        let count = status.count(u8::equivalent_datatype()) as usize;
        let found = (status.source_rank(), status.tag(), count);
        assert_eq!(found, (self.previous, tag, length));
    }

    fn exchange(&self, tag: i32, length: usize) {
        let out = pattern(self.rank, tag as usize, length);
        let mut inbox = Inbox::new(length);
        let (to, from) = (self.to(), self.from());
        let status = send_receive_into_with_tags(&out[..], &to, tag, inbox.room(), &from, tag);
        self.assert_status(status, tag, length);
        inbox.assert_holds(self.previous, tag as usize, length);
    }
}

fn sizes(ring: &Ring) {
    for power in 0..=22 {
        for length in [(1 << power) - 1, 1 << power, (1 << power) + 1] {
            ring.exchange(power, length);
        }
    }
    ring.exchange(0, 64 << 20);
}

fn send_modes(ring: &Ring) {
    for length in LENGTHS {
        for mode in 0..8 {
            let out = pattern(ring.rank, mode, length);
            let (out, to) = (&out[..], ring.to());
            let mut inbox = Inbox::new(length + 3);
            scope(|scope| {
                let receive = ring.from().immediate_receive_into(scope, inbox.room());
                ring.world.barrier();
                match mode {
                    0 => to.send(out),
                    1 => to.synchronous_send(out),
                    2 => to.buffered_send(out),
                    // SAFETY: the barrier shows that the receive is posted.
                    3 => unsafe { to.ready_send(out) },
                    4 => to.immediate_send(scope, out).wait_without_status(),
                    5 => to
                        .immediate_synchronous_send(scope, out)
                        .wait_without_status(),
                    6 => to.immediate_buffered_send(scope, out).wait_without_status(),
                    // SAFETY: as for the blocking ready send.
                    _ => unsafe { to.immediate_ready_send(scope, out) }.wait_without_status(),
                }
                ring.assert_status(receive.wait(), 0, length);
            });
            inbox.assert_holds(ring.previous, mode, length);
        }
    }
}

fn probes_and_wildcards_keep_order(ring: &Ring) {
    let lengths = LENGTHS.repeat(3);
    let numbered = || lengths.iter().copied().enumerate();
    let messages: Vec<_> = numbered().map(|(i, n)| pattern(ring.rank, i, n)).collect();
    scope(|scope| {
        let send = |(out, tag)| ring.to().immediate_send_with_tag(scope, out, tag);
        let sends: Vec<_> = messages
            .iter()
            .map(Vec::as_slice)
            .zip(0..)
            .map(send)
            .collect();
        let anyone = ring.world.any_process();
        for (number, length) in numbered() {
            let mut inbox = Inbox::new(length);
            ring.assert_status(anyone.probe(), number as i32, length);
            let status = match number % 3 {
                0 => anyone.receive_into(inbox.room()),
                1 => anyone.receive_into_with_tag(inbox.room(), number as i32),
                _ => anyone.matched_probe().0.matched_receive_into(inbox.room()),
            };
            ring.assert_status(status, number as i32, length);
            inbox.assert_holds(ring.previous, number, length);
        }
        assert!(anyone.immediate_probe().is_none());
        for send in sends {
            send.wait();
        }
    });
}

fn a_cancelled_receive_matches_nothing(ring: &Ring) {
    let mut inbox = Inbox::new(100);
    scope(|scope| {
        let receive = ring.from().immediate_receive_into(scope, inbox.room());
        receive.cancel();
        receive.wait();
    });
    ring.world.barrier();
    ring.exchange(0, 100);
    inbox.assert_holds(0, 0, 0);
}

fn differing_layouts(ring: &Ring) {
    let byte = u8::equivalent_datatype();
    for blocks in [0, 1, 1000, 100_000] {
        let three_in_five = UserDatatype::vector(blocks as i32, 3, 5, &byte);
        let three_in_four = UserDatatype::vector(blocks as i32, 3, 4, &byte);
        let out = pattern(ring.rank, 0, blocks * 5);
        let mut memory = vec![UNTOUCHED; blocks * 4 + GUARD];
        // SAFETY: each buffer spans all the blocks of its type.
        let (sent, mut received) = unsafe {
            (
                View::with_count_and_datatype(&out[..], 1, &three_in_five),
                MutView::with_count_and_datatype(&mut memory[..], 1, &three_in_four),
            )
        };
        let status =
            send_receive_into_with_tags(&sent, &ring.to(), 0, &mut received, &ring.from(), 0);
        ring.assert_status(status, 0, blocks * 3);
        let wanted: Vec<_> = pattern(ring.previous, 0, blocks * 5)
            .chunks(5)
            .flat_map(|block| [block[0], block[1], block[2], UNTOUCHED])
            .chain([UNTOUCHED; GUARD])
            .collect();
        assert!(memory == wanted, "wrong data or gaps in {blocks} blocks");
    }
}

/// The crate wraps no persistent requests, so this uses its raw bindings.
fn persistent_requests(ring: &Ring) {
    let (world, byte) = (ring.world.as_raw(), u8::equivalent_datatype().as_raw());
    for length in LENGTHS {
        let mut out = vec![0_u8; length];
        let mut inbox = Inbox::new(length);
        let (source, room) = (out.as_mut_ptr(), inbox.room().as_mut_ptr().cast());
        let count = length as i32;
        // SAFETY: both buffers hold `count` bytes, outlive the requests, and are touched only
        // while the requests are inactive.
        unsafe {
            let mut both = [ffi::RSMPI_REQUEST_NULL; 2];
            ffi::MPI_Send_init(
                source.cast(),
                count,
                byte,
                ring.next,
                0,
                world,
                &mut both[0],
            );
            ffi::MPI_Recv_init(room, count, byte, ring.previous, 0, world, &mut both[1]);
            for round in 0..3 {
                ptr::copy(pattern(ring.rank, round, length).as_ptr(), source, length);
                ffi::MPI_Startall(2, both.as_mut_ptr());
                ffi::MPI_Waitall(2, both.as_mut_ptr(), ffi::RSMPI_STATUSES_IGNORE);
                inbox.assert_holds(ring.previous, round, length);
            }
            for request in &mut both {
                ffi::MPI_Request_free(request);
            }
        }
    }
}

/// The crate drops error codes, so this receives through its raw bindings.
fn truncation(ring: &Ring) {
    let comm = ring.world.duplicate();
    let (out, mut inbox) = (pattern(ring.rank, 0, 200), Inbox::new(77));
    comm.process_at_rank(ring.next).buffered_send(&out[..]);
    let (raw, byte) = (comm.as_raw(), u8::equivalent_datatype().as_raw());
    let room = inbox.room().as_mut_ptr().cast();
    // SAFETY: the communicator is live, and the inbox has room for 77 bytes.
    let code = unsafe {
        ffi::MPI_Comm_set_errhandler(raw, ffi::RSMPI_ERRORS_RETURN);
        ffi::MPI_Recv(
            room,
            77,
            byte,
            ring.previous,
            0,
            raw,
            ffi::RSMPI_STATUS_IGNORE,
        )
    };
    assert_eq!(code, ffi::MPI_ERR_TRUNCATE as i32);
    inbox.assert_holds(ring.previous, 0, 77);
    ring.exchange(0, 200);
}

fn inter_communicators(ring: &Ring) {
    let (side, world) = (ring.rank % 2, ring.world.as_raw());
    let half = ring.world.split_by_color(Color::with_value(side));
    let half = half.expect("every rank has a colour");
    // SAFETY: both communicators are live, and the new one is handed over to its only owner.
    let inter = unsafe {
        let mut raw = ffi::RSMPI_COMM_NULL;
        ffi::MPI_Intercomm_create(half.as_raw(), 0, world, 1 - side, 9, &mut raw);
        InterCommunicator::from_raw(raw)
    };
    let twin = inter.process_at_rank(half.rank());
    for length in LENGTHS {
        let (out, mut inbox) = (pattern(ring.rank, 0, length), Inbox::new(length));
        let status = send_receive_into_with_tags(&out[..], &twin, 0, inbox.room(), &twin, 0);
        assert_eq!(status.source_rank(), half.rank());
        inbox.assert_holds(ring.rank ^ 1, 0, length);
    }
}

fn threads(_: &Ring) {
    thread::scope(|scope| {
        for tag in 0..3 {
            scope.spawn(move || LENGTHS.map(|length| Ring::new().exchange(tag, length)));
        }
    });
}

fn collectives(ring: &Ring) {
    let (world, size) = (&ring.world, ring.world.size());
    // An empty vector's address is 1, which Open MPI takes for MPI_IN_PLACE.
    for length in LENGTHS.into_iter().filter(|&length| length > 0) {
        let mut bytes = pattern(ring.rank, 0, length);
        let mut all = vec![0; length * size as usize];
        world.all_gather_into(&bytes[..], &mut all[..]);
        for source in 0..size {
            let part = &all[source as usize * length..][..length];
            assert_pattern(part, source, 0, length);
        }
        world.process_at_rank(1).broadcast_into(&mut bytes[..]);
        assert_pattern(&bytes, 1, 0, length);
    }
    let mut sum = 0;
    world.all_reduce_into(&ring.rank, &mut sum, SystemOperation::sum());
    assert_eq!(sum, size * (size - 1) / 2);
}

fn main() {
    let (mut universe, threading) =
        mpi::initialize_with_threading(Threading::Multiple).expect("MPI starts once");
    assert_eq!(threading, Threading::Multiple);
    universe.set_buffer_size(16 << 20);
    let ring = Ring::new();
    for case in [
        sizes,
        send_modes,
        probes_and_wildcards_keep_order,
        a_cancelled_receive_matches_nothing,
        differing_layouts,
        persistent_requests,
        truncation,
        inter_communicators,
        threads,
        collectives,
    ] {
        case(&ring);
        ring.world.barrier();
    }
    if ring.rank == 0 {
        println!("passed");
    }
}
