//! An engine's state in words, for whoever looks into a stuck job.

use std::fmt::{self, Write};

use intact_btl::{PeerId, Transport};

use super::Engine;
use crate::channel::Channel;
use crate::request::{ReceiveStage, SendStage};
use crate::{Datatype, Mode};

/// Of each list.
const MOST_SHOWN: usize = 100;

impl<T: Transport, D: Datatype> Engine<T, D> {
    /// Describes the first of its pending operations and of its peers, a line each.
    pub fn dump(&self, out: &mut impl Write) -> fmt::Result {
        let core = &self.core;
        writeln!(out, "state of {}", core.card.identity)?;
        let sends = core.sends.iter().map(|(_, send)| {
            let (to, len) = (send.envelope, send.buffer.len());
            let stage = match send.stage {
                SendStage::Waiting => "waiting for room or for the receiver's credit".into(),
                SendStage::Announced { .. } => "waiting for a matching receive".into(),
                SendStage::Cleared => format!(
                    "matched, {} bytes sent, {} fragments unacknowledged",
                    send.next, send.unacknowledged
                ),
            };
            let mode = match send.mode {
                Mode::Standard => "",
                Mode::Synchronous => ", synchronous",
            };
            let (peer, label) = (self.name(to.peer), label(to.context, Some(to.tag)));
            format!("{len} bytes to {peer}, {label}{mode}: {stage}")
        });
        list(out, "pending sends", core.sends.len(), sends)?;

        let receives = core.receives.iter().map(|(_, receive)| {
            let stage = match receive.stage {
                ReceiveStage::Posted(from) => format!(
                    " from {}, {}: no message has matched",
                    from.peer.map_or("any rank".into(), |peer| self.name(peer)),
                    label(from.context, from.tag)
                ),
                ReceiveStage::Matched(peer) => {
                    format!(" from {}: matched, waiting for data", self.name(peer))
                }
                ReceiveStage::Deferred => ": arrived, waiting for the program's next call".into(),
            };
            format!("up to {} bytes{stage}", receive.buffer.capacity())
        });
        list(out, "pending receives", core.receives.len(), receives)?;

        let messages = core.unexpected.iter().map(|(_, message)| {
            let (from, len) = (message.envelope, message.status().length);
            let label = label(from.context, Some(from.tag));
            format!("{len} bytes from {}, {label}", self.name(from.peer))
        });
        list(out, "unexpected messages", core.unexpected.len(), messages)?;

        let mut channels: Vec<_> = self.peers.channels().collect();
        channels.sort_by_key(|channel| (is_quiet(channel), channel.identity.rank));
        list(
            out,
            "peers",
            channels.len(),
            channels.into_iter().map(describe),
        )
    }

    fn name(&self, peer: PeerId) -> String {
        let channel = self.peers.channels().find(|channel| channel.peer == peer);
        channel.map_or("an unknown rank".into(), |it| it.identity.to_string())
    }
}

fn list(
    out: &mut impl Write,
    title: &str,
    count: usize,
    items: impl Iterator<Item = String>,
) -> fmt::Result {
    writeln!(out, "  {title}: {count}")?;
    for item in items.take(MOST_SHOWN) {
        writeln!(out, "    {item}")?;
    }
    if count > MOST_SHOWN {
        writeln!(out, "    and {} more", count - MOST_SHOWN)?;
    }
    Ok(())
}

fn label(context: u32, tag: Option<i32>) -> String {
    match tag {
        None => format!("communicator {context}, any tag"),
        Some(tag @ ..0) => format!("communicator {context}, tag {tag} (a collective)"),
        Some(tag) => format!("communicator {context}, tag {tag}"),
    }
}

fn is_quiet(channel: &Channel) -> bool {
    let mut rails = channel.endpoint.report();
    !channel.has_unacknowledged() && !channel.has_failed() && rails.all(|it| it.trouble.is_none())
}

fn describe(channel: &Channel) -> String {
    let mut text = match &channel.ended {
        Some(error) => format!("{}: ended: {}", channel.identity, error.cause),
        None => format!(
            "{}: {} messages and {} fragments unacknowledged",
            channel.identity,
            channel.messages_out.len(),
            channel.bulk_out.len()
        ),
    };
    let endpoint = &channel.endpoint;
    for ((index, rail), traffic) in (0..).zip(endpoint.report()).zip(endpoint.traffic()) {
        let state = match &rail.trouble {
            Some(trouble) => trouble,
            None if endpoint.preferred().contains(index) => "in use",
            None => "standing by",
        };
        let (bytes_out, bytes_in) = (traffic.bytes_out, traffic.bytes_in);
        _ = write!(
            text,
            "\n      rail {}: {state}, {bytes_out} bytes out, {bytes_in} in",
            rail.label
        );
    }
    text
}
