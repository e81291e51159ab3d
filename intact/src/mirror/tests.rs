//! Ends that break the rules in ways that the public API cannot.

use std::net::TcpListener;
use std::thread;
use std::time::Duration;

use super::connection::{Connection, SERVER, Word, start_node};
use super::*;
use crate::Key;
use crate::start::link::{Link, Message};

fn dial(server: &Server) -> Connection {
    Connection::dial(&server.local_addr(), &Builder::new().options().unwrap()).unwrap()
}

#[test]
fn a_client_cannot_write_even_with_a_key_that_says_so() {
    let server = Server::bind("127.0.0.1:0", b"as published").unwrap();
    let mut client = dial(&server);
    client.say(Word::Open).unwrap();
    let Some(Word::Offer { key, .. }) = client.drive(|_| false).unwrap() else {
        panic!("there was no offer");
    };
    let mut key = Key::from_bytes(&key).unwrap().0;
    for (write, kind) in [(false, ErrorKind::Forbidden), (true, ErrorKind::BadKey)] {
        key.rights.write |= write;
        let segment = client.operations.attach(&key).unwrap();
        let put = client.operations.put(&segment, 0, b"changed", None);
        assert_eq!(put.unwrap_err().kind(), kind);
    }
    assert_eq!(server.memory(), b"as published");
}

#[test]
fn a_word_out_of_turn_ends_only_that_session() {
    let server = Server::bind("127.0.0.1:0", b"steady").unwrap();
    let mut good = Client::connect(server.local_addr()).unwrap();
    for words in [vec![Word::Close], vec![Word::Open, Word::Open]] {
        let mut bad = dial(&server);
        words.into_iter().for_each(|word| bad.say(word).unwrap());
        while let Ok(heard) = bad.link.receive(None) {
            assert!(matches!(heard, Message::Mirror(Word::Offer { .. })));
        }
        good.sync().unwrap();
        assert_eq!(good.memory(), b"steady");
    }
}

#[test]
fn a_region_too_large_for_this_host_is_an_error() {
    let socket = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = socket.local_addr().unwrap();
    let boaster = thread::spawn(move || {
        let link = Link::over_tcp(socket.accept().unwrap().0, Duration::from_secs(60)).unwrap();
        let node = start_node(Settings::default(), SERVER, address.ip()).unwrap();
        let segment = crate::Memory::anonymous(1);
        let mut server = Connection::new(node, link);
        let Ok(Message::Mirror(Word::Hello { card, .. })) = server.link.receive(None) else {
            panic!("there was no hello");
        };
        server.meet(&card).unwrap();
        let card = server.node().card().to_vec();
        server.say(Word::Welcome { card }).unwrap();
        let segment = crate::Segment::new(&server.operations, segment, crate::Rights::Read);
        let mut key = segment.as_ref().unwrap().key().0.clone();
        // The first offer, which the client pings, has to be real.
        std::mem::forget(segment);
        while let Ok(Some(word @ (Word::Open | Word::Close))) = server.drive(|_| false) {
            if word == Word::Open {
                let (version, bytes) = (1, key.encode());
                server
                    .say(Word::Offer {
                        version,
                        key: bytes,
                    })
                    .unwrap();
                key.len = 1 << 60;
            }
        }
    });
    let mut client = Client::connect(address).unwrap();
    for error in [client.sync(), client.sync_partial(0, 1, 0)].map(Result::unwrap_err) {
        assert_eq!(error.kind(), ErrorKind::Limit, "{error}");
        assert!(error.to_string().contains("does not fit"), "{error}");
    }
    drop(client);
    boaster.join().unwrap();
}
