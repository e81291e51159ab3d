//! Sums records into a [`Cluster`].
//!
//! A process's counts only rise, so the greatest that any of its lines gives is its total. Lines
//! may thus come in any order and any number of times. A line for one fault stands for a count of
//! one, which matters only if the totals that went with it were cut off.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use intact_records::{Count, Kind, Record};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::cluster::{Class, Cluster, Counts, HostId, Moment, Path, Period, Port, PortId};

/// A fingerprint of a process's or a job's name, as there may be a million of them.
type Name = u64;

const FIRST_COMPACTION: usize = 1 << 18;

pub struct Tally {
    cluster: Cluster,
    blame_injected: bool,
    host_ids: FxHashMap<Box<str>, HostId>,
    port_ids: FxHashMap<Box<[u8]>, PortId>,
    port_key: Vec<u8>,
    jobs: FxHashSet<Name>,
    totals: Vec<(Name, Path)>,
    /// With running counts, until the end.
    moments: Vec<(Name, Moment)>,
    compact_at: usize,
}

impl Tally {
    pub fn new(blame_injected: bool) -> Self {
        Self {
            cluster: Cluster::default(),
            blame_injected,
            host_ids: FxHashMap::default(),
            port_ids: FxHashMap::default(),
            port_key: Vec::new(),
            jobs: FxHashSet::default(),
            totals: Vec::new(),
            moments: Vec::new(),
            compact_at: FIRST_COMPACTION,
        }
    }

    pub fn add(&mut self, record: &Record) {
        let single = record.fault.map(|fault| Count {
            kind: fault.kind,
            direction: fault.direction,
            injected: fault.injected,
            count: 1,
        });
        let (bytes, faults) = match &record.totals {
            Some(totals) => (totals.bytes_in, totals.faults.as_slice()),
            None if single.is_some() => (0, single.as_slice()),
            None => return,
        };
        self.cluster.records += 1;
        self.jobs.insert(fingerprint(&record.job));
        Period::widen(&mut self.cluster.period, record.time_ms);

        let mut counts = self.counts(faults);
        let to = self.port(&record.host, &record.transport, &record.interface);
        let from = self.port(&record.peer_host, &record.transport, &record.peer_interface);
        // Damage in the writer's memory says nothing of the route, so it gets a path of its own.
        let slot = Counts::<u32>::slot(Kind::DamagedMemory);
        if counts.0[slot] > 0 {
            let mut in_memory = Counts::default();
            in_memory.0[slot] = std::mem::take(&mut counts.0[slot]);
            let memory = self.port(&record.host, "memory", "");
            let path = Path {
                from: memory,
                to: memory,
                bytes: 0,
                counts: in_memory,
            };
            self.push(
                fingerprint((&record.process, from, to)),
                record.time_ms,
                path,
            );
        }
        let path = Path {
            from,
            to,
            bytes,
            counts,
        };
        self.push(fingerprint(&record.process), record.time_ms, path);
    }

    fn counts(&self, faults: &[Count]) -> Counts<u32> {
        let mut counts = Counts::<u32>::default();
        for fault in faults {
            let slot = if fault.injected && !self.blame_injected {
                if Class::of(fault.kind).is_none() {
                    continue;
                }
                Counts::<u32>::INJECTED
            } else if fault.direction == fault.kind.direction() {
                Counts::<u32>::slot(fault.kind)
            } else {
                // A later release means something else by it.
                Counts::<u32>::slot(Kind::Unknown)
            };
            counts.0[slot] = counts.0[slot].saturating_add(narrow(fault.count));
        }
        counts
    }

    fn push(&mut self, process: Name, time_ms: u64, path: Path) {
        let moment = Moment {
            from: path.from,
            to: path.to,
            time_ms,
            counts: Class::ALL.map(|class| narrow(path.counts.of(class))),
        };
        if moment.counts != [0; 3] {
            self.moments.push((process, moment));
        }
        self.totals.push((process, path));
        if self.totals.len() >= self.compact_at {
            self.compact();
            self.compact_at = FIRST_COMPACTION.max(4 * self.totals.len());
        }
    }

    fn port(&mut self, host: &str, transport: &str, interface: &str) -> PortId {
        self.port_key.clear();
        for name in [host, transport, interface] {
            self.port_key.extend_from_slice(name.as_bytes());
            // No UTF-8 text holds this byte.
            self.port_key.push(0xff);
        }
        if let Some(&port) = self.port_ids.get(self.port_key.as_slice()) {
            return port;
        }
        let Cluster { hosts, ports, .. } = &mut self.cluster;
        let host = *self.host_ids.entry(host.into()).or_insert_with(|| {
            hosts.push(host.into());
            (hosts.len() - 1) as HostId
        });
        let port = ports.len() as PortId;
        ports.push(Port {
            host,
            transport: transport.into(),
            interface: interface.into(),
        });
        self.port_ids.insert(self.port_key.as_slice().into(), port);
        port
    }

    /// Drops what later lines have outdated, so that memory follows paths and faults, not lines.
    fn compact(&mut self) {
        let key = |(process, path): &(Name, Path)| (path.from, path.to, *process);
        self.totals.sort_unstable_by_key(key);
        self.totals.dedup_by(|next, kept| {
            let same = key(next) == key(kept);
            if same {
                merge(&mut kept.1, &next.1, u64::max);
            }
            same
        });

        let key = |(process, moment): &(Name, Moment)| (moment.from, moment.to, *process);
        self.moments
            .sort_unstable_by_key(|entry| (key(entry), entry.1.time_ms));
        self.moments.dedup_by(|next, kept| {
            if key(next) != key(kept) {
                return false;
            }
            next.1.counts = std::array::from_fn(|i| next.1.counts[i].max(kept.1.counts[i]));
            next.1.counts == kept.1.counts
        });
    }

    pub fn into_cluster(mut self) -> Cluster {
        self.compact();
        let mut paths: Vec<Path> = self.totals.into_iter().map(|(_, path)| path).collect();
        paths.dedup_by(|next, kept| {
            let same = (next.from, next.to) == (kept.from, kept.to);
            if same {
                merge(kept, next, u64::saturating_add);
            }
            same
        });
        paths.shrink_to_fit();

        let mut previous = None;
        let increments = self.moments.into_iter().map(|(process, mut moment)| {
            let key = (process, moment.from, moment.to);
            if let Some((earlier_key, earlier)) = previous.replace((key, moment.counts))
                && earlier_key == key
            {
                moment.counts = std::array::from_fn(|i| moment.counts[i] - earlier[i]);
            }
            moment
        });
        Cluster {
            paths,
            moments: increments.collect(),
            jobs: self.jobs.len(),
            ..self.cluster
        }
    }
}

fn merge(kept: &mut Path, next: &Path, combine: impl Fn(u64, u64) -> u64) {
    kept.bytes = combine(kept.bytes, next.bytes);
    for (kept, next) in kept.counts.0.iter_mut().zip(next.counts.0) {
        *kept = narrow(combine((*kept).into(), next.into()));
    }
}

fn narrow(count: u64) -> u32 {
    count.try_into().unwrap_or(u32::MAX)
}

fn fingerprint(name: impl std::hash::Hash) -> Name {
    BuildHasherDefault::<DefaultHasher>::default().hash_one(name)
}
