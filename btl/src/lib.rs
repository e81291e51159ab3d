//! Internal to Intact, with no stable API: the transport trait, loopback and fault injection.
#![forbid(unsafe_code)]

mod card;
mod frame;
mod transport;

pub use card::{Card, CardError, Identity};
pub use frame::{Flow, Frame, HEADER_BYTES, MAX_PAYLOAD, Payload, RawHeader};
pub use transport::{
    Backlog, ConnectError, Event, Full, Link, LinkId, MAX_RAILS, PeerId, RailId, Time, Transport,
    Tuning,
};
