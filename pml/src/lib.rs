//! Internal to Intact, with no stable API: the reliable channel, matching and message protocols.
//!
//! The [`Engine`] makes no system call and reads no clock. Its owner hands it transports, calls
//! [`Engine::progress`] and [`Engine::tick`], and collects [`Completion`]s.
#![forbid(unsafe_code)]

mod buffer;
mod channel;
mod config;
mod counters;
mod credit;
mod engine;
mod error;
mod journal;
pub mod matching;
mod request;
mod warmth;
pub mod wire;

pub use buffer::{Datatype, ReceiveBuffer, SendBuffer};
pub use config::{Config, Rendezvous};
pub use counters::{Counters, Recovery};
pub use engine::{Engine, RailTraffic, Usage};
pub use error::{CardRefused, Cause, Error, Limit, PeerError, Violation};
pub use journal::{Incident, Journal};
pub use matching::Pattern;
pub use request::{Completion, Envelope, Mode, Started, Status};
