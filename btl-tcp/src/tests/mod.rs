//! What the conformance suite cannot show, over loopback: broken paths, strangers and set-up.

mod recovery;
mod rig;
mod strangers;
