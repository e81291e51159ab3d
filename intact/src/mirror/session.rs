//! The server's thread for one client. It shares only the published versions with the others.

use std::net::IpAddr;

use zerocopy::IntoBytes;

use super::Options;
use super::connection::{self, Connection, Dismissal, SERVER, Trouble, Word, dismiss};
use super::lobby::{House, Seat};
use crate::start::link::{self, Link};
use crate::{Error, ErrorKind, Node, Result, Rights};

pub fn start_node(options: &Options, own_end: IpAddr) -> Result<Node> {
    connection::start_node(options.settings.clone(), SERVER, own_end)
}

pub fn run(link: Link, own_end: IpAddr, card: &[u8], house: &House, seat: Seat<'_>) {
    let mut connection = match start_node(&house.options, own_end) {
        Ok(node) => Connection::new(node, link),
        Err(error) => return explain(&link, &error),
    };
    let ended = serve(&mut connection, card, house);
    // A client that has had its answer may connect again at once.
    drop(seat);
    match ended {
        Ok(()) => _ = connection.say(Word::Totals(connection.node().totals().as_bytes().to_vec())),
        Err(Trouble::Link(_)) => {}
        Err(Trouble::Engine(error)) => explain(&connection.link, &error),
        Err(Trouble::Dismissed(why, reason)) => dismiss(&connection.link, why, &reason),
        Err(Trouble::Stalled(time)) => {
            let reason = format!(
                "it dropped this client, whose sync stood still for {time:?} (its setting \
                 `peer_timeout`)"
            );
            dismiss(&connection.link, Dismissal::Stalled, &reason);
        }
    }
}

fn explain(link: &Link, error: &Error) {
    let why = match error.kind() {
        ErrorKind::Setting => Dismissal::Setting,
        _ => Dismissal::Failed,
    };
    dismiss(link, why, &error.to_string());
}

/// Returns when the client says goodbye.
fn serve(connection: &mut Connection, card: &[u8], house: &House) -> Result<(), Trouble> {
    connection.meet(card)?;
    let card = connection.node().card().to_vec();
    connection.say(Word::Welcome { card })?;
    let mut early = None;
    loop {
        match early.map_or_else(|| sleep_until_word(connection, house), Ok)? {
            Word::Open => early = lend_latest(connection, house)?,
            Word::Goodbye => return Ok(()),
            _ => return Err(Trouble::OUT_OF_TURN),
        }
    }
}

fn sleep_until_word(connection: &mut Connection, house: &House) -> Result<Word, Trouble> {
    loop {
        check_running(house)?;
        if let Some(word) = connection.try_hear()? {
            return Ok(word);
        }
        link::wait(&mut [connection.link.readable(), house.stop_bell()], None)?;
    }
}

/// Serves one sync, and gives the client's next word if that came before the engine had let go. So
/// a client never holds more than one version.
fn lend_latest(connection: &mut Connection, house: &House) -> Result<Option<Word>, Trouble> {
    let latest = house.latest.get();
    let backing = connection.lent.insert(latest.buffer).backing();
    // SAFETY: peers cannot write, and a buffer does not change while it has several holders.
    let (segment, key) =
        unsafe { (connection.operations).expose(backing, Rights::Read.for_engine()) }?;
    let (version, key) = (latest.number, key.encode());
    connection.say(Word::Offer { version, key })?;
    let word = connection.drive(|_| house.is_stopping())?;
    check_running(house)?;
    if word != Some(Word::Close) {
        return Err(Trouble::OUT_OF_TURN);
    }

    connection.operations.retire(segment);
    let mut early = None;
    while connection.operations.holds_segments() {
        let word = connection.drive(|engine| !engine.holds_segments() || house.is_stopping())?;
        check_running(house)?;
        if word.is_some_and(|word| early.replace(word).is_some()) {
            return Err(Trouble::OUT_OF_TURN);
        }
    }
    connection.lent = None;
    Ok(early)
}

fn check_running(house: &House) -> Result<(), Trouble> {
    if house.is_stopping() {
        let reason = "it has shut down".to_owned();
        return Err(Trouble::Dismissed(Dismissal::Stopping, reason));
    }
    Ok(())
}
