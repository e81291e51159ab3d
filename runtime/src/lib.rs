//! Internal to Intact, with no stable API: settings, the live engine and its repair thread.

pub mod settings;
