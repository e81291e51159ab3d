//! Internal to Intact, with no stable API: the reliable channel, matching and message protocols.
