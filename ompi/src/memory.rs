//! What the registration cache needs from Open MPI's memory-release hooks.

use std::ffi::c_void;

#[unsafe(no_mangle)]
extern "C" fn intact_registers_memory() -> bool {
    intact_mem::release_hooks_wanted()
}

#[unsafe(no_mangle)]
extern "C" fn intact_memory_released(address: *const c_void, length: usize) {
    intact_mem::note_released(address.addr(), length);
}

#[unsafe(no_mangle)]
extern "C" fn intact_cache_registrations(enable: bool) {
    if enable {
        intact_mem::enable_caching();
    } else {
        intact_mem::disable_caching();
    }
}
