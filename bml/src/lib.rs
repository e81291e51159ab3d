//! Internal to Intact, with no stable API: the rails to each peer.
