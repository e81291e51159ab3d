//! When to ask a peer for an acknowledgement, and when its silence counts against it.
//!
//! The timer never resends. It only probes, and the answer shows what is lost. So a peer that
//! computes for hours costs no retries.

use std::time::Duration;

use intact_btl::Time;

const LONGEST_INTERVAL: Duration = Duration::from_millis(50);
/// After this long without progress, the rails that stand by are probed too.
const WIDEN_AFTER: Duration = Duration::from_millis(150);
/// Reviews of silence before a peer is asked whether it is there.
const QUIET_REVIEWS: u32 = 20;

/// A probe is due.
pub(crate) struct Overdue {
    pub on_every_rail: bool,
    /// Nothing that verified has come since the probe before.
    pub unanswered: bool,
}

#[derive(Debug)]
struct Wait {
    /// The lanes' oldest frames when it began.
    oldest: (u32, u32),
    since: Time,
    deadline: Time,
    interval: Duration,
    heard_at_probe: Option<u32>,
}

#[derive(Debug, Default)]
pub(crate) struct Timer {
    /// Counts frames that verified.
    heard: u32,
    heard_at_review: u32,
    quiet_reviews: u32,
    /// The value of `heard` when a keep-alive began.
    keep_alive: Option<u32>,
    wait: Option<Wait>,
    /// Probes in a row that the peer took, or answered with damage, to no avail.
    pub strikes: u32,
    /// Damaged frames since the last good one or the last probe.
    pub damage_run: u32,
    /// Whether the last STATUS that had a payload failed its CRC.
    pub gaps_were_damaged: bool,
}

impl Timer {
    #[inline]
    pub fn on_heard(&mut self) {
        self.heard = self.heard.wrapping_add(1);
        self.damage_run = 0;
    }

    /// Forgets the back-off.
    pub fn restart(&mut self) {
        self.wait = None;
    }

    pub fn is_keeping_alive(&self) -> bool {
        self.keep_alive == Some(self.heard)
    }

    /// `oldest` is `None` if nothing is unacknowledged.
    pub fn poll(
        &mut self,
        now: Time,
        oldest: Option<(u32, u32)>,
        patience: Duration,
    ) -> Option<Overdue> {
        if !self.is_keeping_alive() {
            self.keep_alive = None;
        }
        // Nobody waits for a keep-alive, so it is repeated at the slowest pace from the start.
        let interval = oldest.map_or(LONGEST_INTERVAL, |_| patience);
        let Some(oldest) = oldest.or(self.keep_alive.map(|heard| (heard, heard))) else {
            self.wait = None;
            return None;
        };
        let Some(wait) = self.wait.as_mut().filter(|wait| wait.oldest == oldest) else {
            self.wait = Some(Wait {
                oldest,
                since: now,
                deadline: now + patience,
                interval,
                heard_at_probe: None,
            });
            return None;
        };
        if now < wait.deadline {
            return None;
        }
        wait.interval = (wait.interval * 2).min(LONGEST_INTERVAL).max(patience);
        wait.deadline = now + wait.interval;
        Some(Overdue {
            on_every_rail: now - wait.since >= WIDEN_AFTER,
            unanswered: wait.heard_at_probe.replace(self.heard) == Some(self.heard),
        })
    }

    pub fn has_heard_since_review(&self) -> bool {
        self.heard != self.heard_at_review
    }

    /// Returns whether a keep-alive begins. Without one, a rank could wait for ever on a peer that
    /// has given up, or whose frames are all lost.
    pub fn review(&mut self) -> bool {
        if std::mem::replace(&mut self.heard_at_review, self.heard) != self.heard {
            self.quiet_reviews = 0;
            return false;
        }
        self.quiet_reviews = self.quiet_reviews.saturating_add(1);
        let begins = self.quiet_reviews == QUIET_REVIEWS;
        if begins {
            self.keep_alive = Some(self.heard);
        }
        begins
    }
}
