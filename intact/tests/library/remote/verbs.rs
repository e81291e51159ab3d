//! The same on Soft-RoCE.

use intact::{ErrorKind, Job, Memory, Rights};

use super::{BY_GET, BY_PUT, LARGE, Rdma, assert_fails, clean_and_faulty, meet, swap};
use super::{guards, operations, refusals};
use crate::harness::{as_job, pattern};

const VERBS: (&str, &str) = ("INTACT_BTL", "self,verbs");
const DEVICE: (&str, &str) = ("INTACT_VERBS_DEVICES", "rxe0");

#[test]
#[ignore = "needs a verbs device; scripts/test runs it in scripts/rxe-vm"]
fn every_operation_works_on_every_kind() {
    for direction in [BY_GET, BY_PUT] {
        let body = operations::every_operation_on_every_kind;
        let [clean, faulty] = clean_and_faulty(&[VERBS, DEVICE, direction], body);
        assert_eq!(Rdma::of(&clean).bytes, 64 * LARGE, "{clean:?}");
        assert!(Rdma::of(&faulty).damaged > 0, "{faulty:?}");
    }
}

#[test]
#[ignore = "needs a verbs device; scripts/test runs it in scripts/rxe-vm"]
fn refusals_order_and_guards_hold() {
    let outcome = as_job(2, &super::with_faults(&[VERBS, DEVICE, BY_PUT]), |job| {
        refusals::bad_keys(job);
        refusals::bad_ranges_and_rights(job);
        operations::overlapping_operations(job);
        guards::threads_contend(job, 3);
    });
    assert!(outcome.totals().1 > 0 && Rdma::of(&outcome).damaged > 0);
}

#[test]
#[ignore = "needs a verbs device; scripts/test runs it in scripts/rxe-vm"]
fn a_put_that_breaks_off_leaves_its_range_unverified() {
    guards::origin_dies_in_mid_put(&[VERBS, DEVICE, BY_PUT]);
}

#[test]
#[ignore = "needs a verbs device; scripts/test runs it in scripts/rxe-vm"]
fn a_registered_segment_is_registered_once() {
    const SEGMENTS: usize = 3;
    const PARTS: usize = 3;
    let limit = ("INTACT_VERBS_PINNED_LIMIT", "2m");
    let outcome = as_job(2, &[VERBS, DEVICE, BY_GET, limit], |job: &Job| {
        let refused = job.expose(Memory::registered(4 << 20), Rights::Read);
        let error = assert_fails(refused, ErrorKind::Limit);
        assert!(error.to_string().contains("verbs_pinned_limit"), "{error}");
        // Together they are over the limit, and each may get the addresses of the one before.
        for round in 0..SEGMENTS {
            let (own, remote) = swap(job, Memory::registered(2 * PARTS * LARGE));
            for part in 0..PARTS {
                let (here, there) = (part * LARGE, (PARTS + part) * LARGE);
                let mut bytes = own.write(here..here + LARGE).unwrap();
                bytes.copy_from_slice(&pattern(round + part, LARGE));
                remote.put(there, &bytes).unwrap();
                bytes.fill(0);
                remote.get(there, &mut bytes).unwrap();
                assert!(*bytes == pattern(round + part, LARGE));
            }
            meet(job);
        }
    });
    let rdma = Rdma::of(&outcome);
    assert_eq!(
        (rdma.bytes, rdma.damaged, rdma.registrations),
        (2 * SEGMENTS * 2 * PARTS * LARGE, 0, 2 * SEGMENTS)
    );
}
