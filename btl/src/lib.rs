//! Internal to Intact, with no stable API: the transport trait, loopback and fault injection.
