//! Tests on Soft-RoCE. Run this program with `--include-ignored` under `scripts/rxe-vm`.
#![cfg(feature = "verbs")]

mod failures;
mod frames;
mod harness;
#[allow(unsafe_code)]
mod memory;
mod rdma;
mod setup;
