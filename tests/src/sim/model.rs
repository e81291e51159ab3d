//! MPI's matching and ordering rules as plain lists. It shares no code with the PML.
//!
//! Only the race between senders is left to chance. So, going through a rank's receives in the
//! order of their posting and knowing whom each heard from, the model says which message each must
//! have got: the first from that sender that fits and that no earlier receive took (MPI 4.1,
//! section 3.5, "Order").

use super::{Letter, Rank};

/// A place in the order of all that the programs did and saw.
pub(super) type Moment = u64;

/// Which messages a receive or a probe wants.
#[derive(Clone, Copy, Debug, Default)]
pub struct Filter {
    /// The communicator.
    pub context: u32,
    /// `None` is any rank.
    pub from: Option<Rank>,
    /// `None` is any tag that is not negative.
    pub tag: Option<i32>,
}

impl Filter {
    /// The filter that names all of `letter`'s envelope.
    pub fn naming(letter: &Letter) -> Self {
        Self {
            context: letter.context,
            from: Some(letter.from),
            tag: Some(letter.tag),
        }
    }

    fn fits(&self, letter: &Letter) -> bool {
        self.context == letter.context
            && self.from.is_none_or(|from| from == letter.from)
            && self.tag.map_or(letter.tag >= 0, |tag| tag == letter.tag)
    }
}

#[derive(Debug)]
pub(super) struct Message {
    pub letter: Letter,
    /// The send was refused, so there is no such message.
    pub refused: bool,
    /// Where the program inverted a byte while the send was in progress.
    pub changed_at: Option<usize>,
    pub sent_at: Option<Moment>,
    pub received: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Outcome {
    /// It has not ended, or ended with its process. It may have matched anything.
    Unknown,
    Took(usize, Moment),
    /// A probe found this message.
    Saw(usize, Moment),
    /// It was cancelled or refused.
    Withdrawn(Moment),
    /// The channel from this rank ended. If the receive had not matched that rank's next fitting
    /// message, then that never arrives, so it counts as taken either way.
    Cut(Rank),
    /// This rank's message was changed in flight.
    Spoiled(Rank),
}

/// A receive or a probe.
#[derive(Debug)]
pub(super) struct Request {
    pub rank: Rank,
    pub filter: Filter,
    pub posted_at: Moment,
    pub outcome: Outcome,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Claim {
    Free,
    /// By a request that was posted then or later.
    Perhaps(Moment),
    Taken(Moment),
}

#[derive(Debug, Default)]
pub(super) struct Model {
    pub messages: Vec<Message>,
    pub requests: Vec<Request>,
    clock: Moment,
}

impl Model {
    pub fn moment(&mut self) -> Moment {
        self.clock += 1;
        self.clock
    }

    pub fn post(&mut self, rank: Rank, filter: Filter) -> usize {
        let posted_at = self.moment();
        self.requests.push(Request {
            rank,
            filter,
            posted_at,
            outcome: Outcome::Unknown,
        });
        self.requests.len() - 1
    }

    /// The messages from `sender` that may have been the first in line for `request`.
    fn candidates(&self, request: &Request, sender: Rank, claims: &[Claim]) -> Vec<usize> {
        let mut candidates = Vec::new();
        for (
            id,
            Message {
                letter, refused, ..
            },
        ) in self.messages.iter().enumerate()
        {
            if (letter.from, letter.to) != (sender, request.rank)
                || *refused
                || !request.filter.fits(letter)
            {
                continue;
            }
            match claims[id] {
                Claim::Taken(_) => {}
                Claim::Perhaps(_) => candidates.push(id),
                Claim::Free => {
                    candidates.push(id);
                    break;
                }
            }
        }
        candidates
    }

    /// Panics unless MPI allows all that happened.
    pub fn check(&self, ranks: usize) {
        let mut claims = vec![Claim::Free; self.messages.len()];
        for (index, request) in self.requests.iter().enumerate() {
            let senders = match request.outcome {
                Outcome::Withdrawn(_) => continue,
                Outcome::Took(id, at) | Outcome::Saw(id, at) => {
                    self.check_match(index, id, at, &claims);
                    if matches!(request.outcome, Outcome::Took(..)) {
                        claims[id] = Claim::Taken(request.posted_at);
                    }
                    continue;
                }
                Outcome::Cut(sender) | Outcome::Spoiled(sender) => sender..sender + 1,
                Outcome::Unknown => 0..ranks,
            };
            for sender in senders {
                let candidates = self.candidates(request, sender, &claims);
                if request.outcome == Outcome::Spoiled(sender) {
                    let mut messages = candidates.iter().map(|&id| &self.messages[id]);
                    assert!(
                        messages.any(
                            |message| message.changed_at.is_some() && message.sent_at.is_none()
                        ),
                        "{request:?} blamed a buffer that was not changed, or whose send succeeded"
                    );
                }
                match candidates[..] {
                    [id] if request.outcome != Outcome::Unknown && claims[id] == Claim::Free => {
                        claims[id] = Claim::Taken(request.posted_at);
                    }
                    [.., id] if claims[id] == Claim::Free => {
                        claims[id] = Claim::Perhaps(request.posted_at);
                    }
                    _ => {}
                }
            }
        }
        for (message, claim) in self.messages.iter().zip(claims) {
            if let Some(sent_at) = message.sent_at.filter(|_| message.letter.synchronous) {
                assert!(
                    matches!(claim, Claim::Taken(at) | Claim::Perhaps(at) if at < sent_at),
                    "a synchronous send completed before its match: {message:?}"
                );
            }
        }
    }

    fn check_match(&self, index: usize, id: usize, at: Moment, claims: &[Claim]) {
        let (request, letter) = (&self.requests[index], &self.messages[id].letter);
        let candidates = self.candidates(request, letter.from, claims);
        assert!(
            candidates.contains(&id),
            "{request:?} matched {letter:?}, where MPI's order gives message {candidates:?}"
        );
        let passed_over = self.requests[..index].iter().find(|earlier| {
            matches!(earlier.outcome, Outcome::Withdrawn(withdrawn) if withdrawn > at)
                && earlier.rank == request.rank
                && earlier.filter.fits(letter)
        });
        assert!(
            passed_over.is_none(),
            "{request:?} overtook {passed_over:?}"
        );
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Two like messages, and a receive for each outcome.
    fn check(synchronous: bool, outcomes: &[Outcome]) {
        let letter = Letter {
            synchronous,
            ..Letter::new(0, 1, 8)
        };
        let mut model = Model::default();
        for _ in 0..2 {
            let sent_at = Some(model.moment());
            model.messages.push(Message {
                letter,
                refused: false,
                changed_at: None,
                sent_at,
                received: true,
            });
        }
        for &outcome in outcomes {
            let index = model.post(1, Filter::default());
            model.requests[index].outcome = outcome;
        }
        model.check(2);
    }

    #[test]
    #[should_panic(expected = "MPI's order gives")]
    fn a_message_may_not_overtake() {
        check(false, &[Outcome::Took(1, 9), Outcome::Took(0, 9)]);
    }

    #[test]
    #[should_panic(expected = "MPI's order gives")]
    fn a_message_may_not_come_twice() {
        check(false, &[Outcome::Took(0, 9), Outcome::Took(0, 9)]);
    }

    #[test]
    #[should_panic(expected = "overtook")]
    fn a_receive_may_not_overtake() {
        check(false, &[Outcome::Withdrawn(10), Outcome::Took(0, 9)]);
    }

    #[test]
    #[should_panic(expected = "before its match")]
    fn a_synchronous_send_waits_for_its_receive() {
        check(true, &[Outcome::Took(0, 9), Outcome::Took(1, 9)]);
    }
}
