//! The mirror, as a library and as commands.

mod api;
mod busy;
#[cfg(feature = "cli")]
mod commands;
#[cfg(feature = "cli")]
mod failures;
#[cfg(feature = "cli")]
mod served;

use std::fmt::Debug;

use intact::ErrorKind;
use intact::mirror::Builder;

use crate::harness::settings;

const ANY_PORT: &str = "127.0.0.1:0";
const SHARED_MEMORY: (&str, &str) = ("btl", "self,sm");
const TCP: (&str, &str) = ("btl", "self,tcp");
const FAULTS: &str = "corrupt=0.02,drop=0.005,duplicate=0.01,reorder=0.01,seed=7";

fn builder(values: &[(&str, &str)]) -> Builder {
    Builder::new().settings(settings(&[&[("summary", "off")], values].concat()))
}

#[track_caller]
fn assert_fails<T: Debug>(result: intact::Result<T>, kind: ErrorKind, text: &str) {
    let error = result.unwrap_err();
    assert_eq!(error.kind(), kind, "{error}");
    assert!(error.to_string().contains(text), "{error}");
}
