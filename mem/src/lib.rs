//! Internal to Intact, with no stable API: free lists and user buffers.

mod fragment;
mod free_list;
#[allow(unsafe_code)]
mod region;

pub use fragment::{Fragment, FragmentPool};
pub use free_list::{FreeList, Handle};
pub use region::{Sink, Source};
