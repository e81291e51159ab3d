//! Internal to Intact, with no stable API: the transport for InfiniBand and RoCE.
//!
//! Each active port is a rail. A link to a peer gets a reliable-connected queue pair on first use
//! (`dialling`), agreed over the port's datagram queue pair (`mailbox`). Frames go out through
//! `sending`, and come in through the port's shared receive queue (`receiving`).
#![cfg(feature = "verbs")]

mod budget;
mod dialling;
mod discovery;
#[allow(unsafe_code)]
mod ibv;
mod link;
mod mailbox;
mod port;
mod receiving;
mod residents;
mod sending;
mod strangers;
mod transport;
mod wire;

pub use discovery::{Options, SetupError};
pub use transport::Verbs;
