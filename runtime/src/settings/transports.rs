//! The value of the `btl` setting.

/// A transport that the `btl` setting can name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransportKind {
    /// `self`, from a process to itself.
    Loopback,
    /// `sm`, between processes on one host. Open MPI 4 calls its own `vader`.
    SharedMemory,
    /// `tcp`.
    Tcp,
    /// `verbs`, for InfiniBand and RoCE.
    Verbs,
}

impl TransportKind {
    fn parse(name: &str) -> Result<Self, String> {
        match name {
            "self" => Ok(Self::Loopback),
            "sm" | "vader" => Ok(Self::SharedMemory),
            "tcp" => Ok(Self::Tcp),
            "verbs" => Ok(Self::Verbs),
            _ if name.starts_with('^') => Err("^ goes only before the whole list".into()),
            _ => Err(format!("there is no transport called {name:?}")),
        }
    }
}

/// The transports that a process may use.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Transports {
    listed: Vec<TransportKind>,
    /// Whether the list says what to leave out. `auto` leaves out nothing.
    excludes: bool,
}

impl Transports {
    /// Whether `kind` may be used. Loopback always may.
    pub fn contains(&self, kind: TransportKind) -> bool {
        kind == TransportKind::Loopback || self.listed.contains(&kind) != self.excludes
    }

    /// Whether `kind` was asked for by name.
    pub fn named(&self, kind: TransportKind) -> bool {
        !self.excludes && self.listed.contains(&kind)
    }

    pub(super) fn parse(text: &str) -> Result<Self, String> {
        if text == "auto" {
            return Ok(Self {
                listed: Vec::new(),
                excludes: true,
            });
        }
        let excluded = text.strip_prefix('^');
        let listed = excluded
            .unwrap_or(text)
            .split(',')
            .map(str::trim)
            .filter(|name| !name.is_empty())
            .map(TransportKind::parse)
            .collect::<Result<Vec<_>, _>>()?;
        if listed.is_empty() {
            return Err("it names no transport".into());
        }
        Ok(Self {
            listed,
            excludes: excluded.is_some(),
        })
    }
}
