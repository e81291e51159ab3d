//! What every transport must do. To add a transport, add a `suite!` for it here.

mod faults;
mod frames;
mod harness;
mod peers;

use intact_btl::{FaultPlan, Faulty, Loopback};
use intact_btl_sm::SharedMemory;
use intact_btl_tcp::{Options, Tcp};

use harness::Pair;

/// Runs the checks of `frames` on a transport, and those of `peers` if it leaves the process.
macro_rules! suite {
    ($name:ident, loopback, $make:expr) => {
        mod $name {
            use super::*;
            suite!(@frames Pair::looped($make));
            suite!(@tests peers, || $make; a_stranger_gets_no_link garbage_addresses_do_not_panic);
        }
    };
    ($name:ident, between_processes, $make:expr) => {
        mod $name {
            use super::*;
            suite!(@frames Pair::connected(|| $make));
            suite!(@tests peers, || $make;
                a_stranger_gets_no_link
                garbage_addresses_do_not_panic
                first_contact_brings_a_hello
                both_may_connect_at_once
                each_peer_has_its_own_rail
                gone_comes_after_the_last_frame
            );
        }
    };
    (@frames $pair:expr) => {
        suite!(@tests frames, $pair;
            links_describe_themselves
            every_length_arrives_in_order
            send_from_carries_the_same_frames
            a_full_link_takes_nothing_and_clears
            stopping_a_poll_loses_nothing
            backlog_waits_until_the_peer_has_looked
        );
    };
    (@tests $module:ident, $argument:expr; $($check:ident)*) => {
        $(#[test]
        fn $check() {
            $module::$check($argument);
        })*
    };
}

/// Runs the checks of `faults` on the pairs that `$make` builds from a plan.
macro_rules! fault_suite {
    ($name:ident, $make:expr) => {
        mod $name {
            use super::*;
            suite!(@tests faults, $make;
                corruption_is_one_short_burst
                corruption_spares_the_callers_buffer
                dropped_frames_are_the_missing_ones
                duplicates_follow_their_originals
                reordered_frames_are_overtaken
                a_held_frame_is_backlog_until_a_tick
                a_full_link_bounds_the_held_frames
                a_seed_repeats_its_faults
            );
        }
    };
}

suite!(loopback, loopback, Loopback::new());
suite!(
    loopback_without_a_plan,
    loopback,
    Faulty::new(Loopback::new(), None)
);
suite!(
    loopback_with_a_harmless_plan,
    loopback,
    Faulty::new(Loopback::new(), Some(FaultPlan::default()))
);
fault_suite!(loopback_with_faults, |plan| Pair::looped(Faulty::new(
    Loopback::new(),
    Some(plan)
)));

suite!(
    shared_memory,
    between_processes,
    SharedMemory::new().unwrap()
);

/// A TCP transport that listens only in `subnet`.
fn tcp_on(subnet: &str) -> Tcp {
    let options = Options {
        include: vec![subnet.parse().unwrap()],
        ..Options::default()
    };
    Tcp::new(&options).unwrap()
}

suite!(tcp, between_processes, tcp_on("127.0.0.0/8"));
suite!(tcp_over_ipv6, between_processes, tcp_on("::1/128"));
