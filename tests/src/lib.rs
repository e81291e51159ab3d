//! Internal to Intact, with no stable API: test suites and benchmarks.
