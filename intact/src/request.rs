//! Nonblocking operations, as their owners hold them.

use std::{fmt, mem};

use crate::Result;
use crate::operations::{Operations, Outcome, Ticket};

/// A message, as its receiver sees it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Status {
    /// The rank that sent it.
    pub source: usize,
    /// Its tag.
    pub tag: u32,
    /// Its length in bytes.
    pub len: usize,
}

pub(crate) fn matched(status: Option<Status>) -> Status {
    status.expect("only a cancelled receive has no status")
}

/// A send in flight, from [`Job::start_send`](crate::Job::start_send).
///
/// If it is dropped or leaked, the send goes on until it completes or the job finishes, and its
/// result is lost. The job holds the buffer, so no safe code can reach it meanwhile:
///
/// ```compile_fail,E0382
/// # fn f(job: &intact::Job) {
/// let mut buffer = vec![1; 1 << 20];
/// std::mem::forget(job.start_send(1, 0, buffer));
/// buffer[0] = 2;
/// # }
/// ```
#[derive(Debug)]
#[must_use = "only `wait` tells whether the send succeeded"]
pub struct SendRequest<'job>(pub(crate) Request<'job>);

impl SendRequest<'_> {
    /// Makes progress, and returns whether [`wait`](Self::wait) would now return at once.
    pub fn test(&mut self) -> bool {
        self.0.test()
    }

    /// Waits for the send to end. The buffer comes back even after an error.
    #[must_use = "the send may have failed"]
    pub fn wait(self) -> (Result<()>, Vec<u8>) {
        let (result, buffer) = self.0.wait();
        (result.map(drop), buffer)
    }
}

/// A receive in flight, from [`Job::start_receive`](crate::Job::start_receive).
///
/// Dropping it cancels the receive, or discards the message if one has matched. If it is leaked, it
/// stays posted, and the job holds its buffer to the end. It cannot outlive its job:
///
/// ```compile_fail,E0505
/// # fn f(job: intact::Job) {
/// let request = job.start_receive(0, 0, vec![0; 8]);
/// drop(job);
/// let _ = request.wait();
/// # }
/// ```
#[derive(Debug)]
#[must_use = "dropping a receive cancels it"]
pub struct ReceiveRequest<'job>(pub(crate) Request<'job>);

impl ReceiveRequest<'_> {
    /// Makes progress, and returns whether [`wait`](Self::wait) would now return at once.
    pub fn test(&mut self) -> bool {
        self.0.test()
    }

    /// Waits for the receive to end. The buffer comes back even after an error, at the length that
    /// it had: the message is its first [`Status::len`] bytes.
    #[must_use = "the receive may have failed"]
    pub fn wait(self) -> (Result<Status>, Vec<u8>) {
        let (result, buffer) = self.0.wait();
        (result.map(matched), buffer)
    }

    /// Cancels the receive and gives `None`. If a message has matched already, waits for it and
    /// gives its status, so that none is lost.
    #[must_use = "a message may have been received"]
    pub fn cancel(self) -> (Result<Option<Status>>, Vec<u8>) {
        self.0.operations.cancel(&self.0.ticket);
        self.0.wait()
    }
}

pub(crate) struct Request<'job> {
    operations: &'job Operations,
    ticket: Ticket,
}

impl<'job> Request<'job> {
    pub fn new(operations: &'job Operations, ticket: Ticket) -> Self {
        Self { operations, ticket }
    }

    pub fn test(&mut self) -> bool {
        self.operations.test(&mut self.ticket)
    }

    pub fn wait(mut self) -> Outcome {
        self.operations.wait(self.take_ticket())
    }

    fn take_ticket(&mut self) -> Ticket {
        mem::replace(&mut self.ticket, Ticket::Done((Ok(None), Vec::new())))
    }
}

impl Drop for Request<'_> {
    fn drop(&mut self) {
        self.operations.cancel(&self.ticket);
        self.operations.abandon(self.take_ticket());
    }
}

impl fmt::Debug for Request<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self.ticket {
            Ticket::Done(_) => "done",
            Ticket::Pending(_) => "pending",
        })
    }
}
