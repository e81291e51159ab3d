//! Internal to Intact, with no stable API: the shared-memory transport.
