//! Internal to Intact, with no stable API: free lists and user buffers.
