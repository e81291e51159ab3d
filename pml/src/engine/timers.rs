//! What happens with time: late acknowledgements, probes, transports' events and rails' reviews.

use std::time::Duration;

use intact_bml::Bml;
use intact_btl::{Event, RailId, Time, Transport};

use super::{Core, Engine};
use crate::channel::Channel;
use crate::{Cause, Datatype, Recovery};

/// How often every open channel is looked at. Only busy ones are in between.
const REVIEW: Duration = Duration::from_millis(50);
/// A longer time between reviews means that this process was stopped, which no rail is to blame for.
const LONGEST_REVIEW: Duration = Duration::from_millis(250);
/// Unanswered probes allowed beyond `max_retries`. A probe needs two frames to get through.
const SPARE_PROBES: u32 = 32;

impl<T: Transport, D: Datatype> Engine<T, D> {
    /// Does what is due by `now`. Call it about every 100 µs while waiting.
    pub fn tick(&mut self, now: Time) {
        self.core.now = now;
        self.bml.tick(now);
        while let Some(event) = self.bml.next_event() {
            self.on_event(event);
        }
        let Self { bml, peers, core } = self;
        let since_review = now.saturating_sub(core.last_review);
        if since_review >= REVIEW {
            core.last_review = now;
            peers
                .for_each_channel(|channel| core.review(channel, since_review.min(LONGEST_REVIEW)));
        }
        let mut index = 0;
        while let Some(channel) = core.to_tick.get(index).and_then(|&id| peers.channel(id)) {
            if channel.ended.is_none() && core.tick(bml, channel) {
                index += 1;
            } else {
                channel.timed = false;
                core.to_tick.swap_remove(index);
            }
        }
    }

    fn on_event(&mut self, event: Event) {
        let (Event::Down(rail, _) | Event::Up(rail) | Event::Gone(rail)) = event else {
            // One that disagrees on a setting has refused our card itself, and said so.
            if let Event::Hello(card) = event
                && let Ok(peer) = self.learn(&card)
            {
                _ = self.connect(peer);
            }
            return;
        };
        let RailId { peer, index } = rail;
        let Self { peers, core, .. } = self;
        let Some(channel) = (peers.channel(peer))
            .filter(|channel| channel.ended.is_none() && channel.endpoint.all().contains(index))
        else {
            return;
        };
        match event {
            Event::Down(_, reason) => {
                core.counters.mark(Recovery::RailDown);
                core.journal.on_down(peer, index, &reason);
                channel.endpoint.on_down(index, reason, core.now);
                core.recall(channel, index);
            }
            Event::Up(_) => {
                channel.endpoint.on_up(index);
                channel.timer.restart();
            }
            Event::Gone(_) => core.on_gone(channel),
            Event::Hello(_) => {}
        }
    }
}

impl<D: Datatype> Core<D> {
    /// Returns whether the channel needs more ticks.
    fn tick<T: Transport>(&mut self, bml: &mut Bml<T>, channel: &mut Channel) -> bool {
        let owed = channel.replies.message_owed || channel.replies.bulk_owed;
        if owed && (channel.replies.aged || self.away) {
            self.schedule_status(channel);
        }
        channel.replies.aged = owed;
        channel.endpoint.tick(self.now);

        let oldest = (channel.has_unacknowledged())
            .then(|| (channel.messages_out.first(), channel.bulk_out.first()));
        let patience = channel
            .endpoint
            .tuning(channel.endpoint.quickest())
            .patience;
        if let Some(overdue) = channel.timer.poll(self.now, oldest, patience) {
            self.counters.mark(Recovery::Timeout);
            let heard_damage = std::mem::take(&mut channel.timer.damage_run) > 0;
            let consumed = bml.is_consumed(&channel.endpoint);
            if !overdue.unanswered {
                channel.timer.strikes = 0;
            } else if heard_damage || consumed {
                channel.timer.strikes += 1;
            }
            if channel.timer.strikes > self.config.max_retries.saturating_add(SPARE_PROBES) {
                self.counters.mark(Recovery::Unanswered);
                self.end(channel, Cause::Unanswered(channel.timer.strikes));
                return false;
            }
            let mut rails = channel.rails_in_use();
            // A receiver that has it all and is merely late is no reason to wake other rails.
            let in_doubt = overdue.unanswered || !rails.is_empty();
            rails |= channel.endpoint.preferred();
            if overdue.on_every_rail && in_doubt {
                rails = channel.endpoint.carrying();
            }
            self.schedule_probes(channel, rails);
        }
        owed || oldest.is_some() || channel.timer.is_keeping_alive()
    }

    fn review(&mut self, channel: &mut Channel, elapsed: Duration) {
        if channel.ended.is_some() {
            return;
        }
        if channel.rdma.paused_reviews == 1 {
            self.schedule_status(channel);
        }
        channel.rdma.paused_reviews = channel.rdma.paused_reviews.saturating_sub(1);
        let review = channel.endpoint.review(self.now);
        self.schedule_probes(channel, review.probe);
        for rail in review.silent {
            if self.recall(channel, rail) {
                self.counters.mark(Recovery::RailSilent);
                self.journal.on_silent(channel.peer, rail);
            }
        }
        // While the program computes, nobody waits on a peer that is owed nothing.
        let needed = !self.away || channel.has_unacknowledged();
        let heard = channel.timer.has_heard_since_review();
        if needed && channel.timer.review() {
            self.counters.mark(Recovery::KeepAlive);
            self.schedule_ticks(channel);
        }
        // Only a frame shows that a path works: a link may connect and break without end.
        if heard || !needed {
            channel.dark_for = Duration::ZERO;
        } else if channel.endpoint.carrying().is_empty() {
            channel.dark_for += elapsed;
        }
        if channel.dark_for > self.config.peer_timeout {
            self.counters.mark(Recovery::Unreachable);
            self.end(channel, Cause::Unreachable(self.config.peer_timeout));
        }
    }
}
