//! Internal to Intact, with no stable API: checksum kernels.
