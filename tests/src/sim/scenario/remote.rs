//! One random run of puts, gets, notifications and guards, in the same storms as messages.

use intact_pml::Config;
use intact_rma::wire::Request;
use intact_rma::{Rights, Use};

use super::Scenario;
use crate::sim::dice::Dice;
use crate::sim::remote::{Credential, Order, Verb};
use crate::sim::{Cluster, Rank, Setup};

/// Runs one seed to its end, and panics if a check fails.
pub(in crate::sim) fn run(seed: u64, trace: bool) -> Cluster {
    let mut dice = Dice::new(seed);
    let mut setup = Setup {
        trace,
        ..Setup::draw(&mut dice)
    };
    // Running out of requests ends a channel, which the judge would take for a fault of the code.
    let (config, usual) = (&mut setup.config, Config::default());
    (config.max_requests, config.max_announcements) = (usual.max_requests, usual.max_announcements);
    // The simulated devices reach only users' buffers, so requests must be eager.
    let limits = (setup.rails.iter_mut()).map(|rail| &mut rail.tuning.eager_limit);
    for limit in limits.chain(&mut config.eager_limit) {
        *limit = size_of::<Request>().max(*limit);
    }
    if trace {
        eprintln!("{setup:#?}");
    }
    let mut scenario = Scenario::new(setup, dice);
    for (_, owner) in scenario.routes.clone() {
        scenario.expose(owner);
    }
    scenario.storm(Scenario::remote_call);
    if scenario.dice.percent(90) {
        scenario.cluster.run_out_agenda();
        scenario.cluster.settle_remote_memory();
    }
    scenario.close_all(&[]);
    scenario.cluster
}

impl Scenario {
    fn expose(&mut self, owner: Rank) {
        let threshold = self.dice.pick(&self.thresholds).clamp(1, 2048);
        let lane_len = threshold * self.dice.within(1..=6) + self.dice.below(2);
        let rights = Rights {
            read: self.dice.percent(93),
            write: self.dice.percent(93),
        };
        let places = self.dice.scale(1..=64);
        self.cluster.expose(owner, lane_len, rights, places);
        let last = self.cluster.remote.segments.len() - 1;
        self.cluster.remote.segments[last].attentive = self.dice.percent(60);
    }

    fn remote_call(&mut self) {
        let (from, owner) = self.dice.pick(&self.routes);
        let segments = self.cluster.remote.segments.iter().enumerate();
        let owned: Vec<_> = (segments.filter(|(_, it)| it.owner == owner))
            .map(|(index, _)| index)
            .collect();
        let segment = self.dice.pick(&owned);
        let lane = self
            .dice
            .pick(&[from, from, from, self.cluster.setup.ranks]);
        match self.dice.below(200) {
            0..150 if self.can_call(from) => self.transfer(from, segment, lane),
            0..150 => {}
            _ if !self.can_call(owner) => {}
            150..175 => self.cluster.look_for_notification(segment),
            175..198 => {
                let purpose = self.dice.pick(&[Use::Read, Use::Write]);
                self.cluster.toggle_guard(segment, lane, purpose);
            }
            _ => {
                self.cluster.retire(segment);
                self.expose(owner);
            }
        }
    }

    fn transfer(&mut self, from: Rank, segment: usize, lane: usize) {
        use Credential::{Altered, Foreign, Genuine, Inflated};
        let lane_len = self.cluster.remote.segments[segment].lane_len;
        let (short, any) = (
            self.dice.scale(1..=lane_len),
            self.dice.within(0..=lane_len),
        );
        let len = match lane == from {
            true => self.dice.pick(&[0, short, short, any, any, lane_len]),
            false => lane_len,
        };
        let mut start = lane * lane_len + self.dice.within(0..=lane_len - len);
        let mut credential = Genuine;
        if self.dice.percent(12) {
            credential = self
                .dice
                .pick(&[Genuine, Inflated, Inflated, Foreign, Altered]);
            let size = (self.cluster.setup.ranks + 1) * lane_len;
            start = self
                .dice
                .pick(&[start, start, size + 1 - len, usize::MAX - len]);
        }
        let verb = self.dice.pick(&[Verb::Get, Verb::Put, Verb::PutNotify]);
        self.cluster.transfer(Order {
            from,
            segment,
            verb,
            credential,
            range: start..start + len,
        });
    }
}
