/* Tells the engine of memory that goes back to the system, so that it may cache registrations. */
#include "shim.h"

#include <malloc.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "opal/mca/memory/base/base.h"
#include "opal/memoryhooks/memory.h"

enum {
    /* glibc takes a block of this size from the heap, and these many make the heap grow. */
    HEAP_BLOCK = 64 << 10,
    HEAP_BLOCKS = 64,
    /* It always gives a block of this size a mapping of its own. */
    MAPPED_BLOCK = 33 << 20,
};

static bool hooks_open;
static atomic_uintptr_t watched; /* 0 once the hook has seen this address go */

/* This runs inside free and munmap, on any thread. */
static void on_release(void *address, size_t length, void *unused, bool from_allocator)
{
    (void)unused;
    (void)from_allocator;
    intact_memory_released(address, length);
    uintptr_t target = atomic_load(&watched);
    if (target != 0 && target - (uintptr_t)address < length) {
        atomic_store(&watched, 0);
    }
}

static void watch(const void *address)
{
    atomic_store(&watched, (uintptr_t)address);
}

static bool watched_was_released(void)
{
    return atomic_exchange(&watched, 0) == 0;
}

static bool hook_sees_mappings_go(void)
{
    const int access = PROT_READ | PROT_WRITE, flags = MAP_PRIVATE | MAP_ANONYMOUS;
    void *mapping = mmap(NULL, HEAP_BLOCK, access, flags, -1, 0);
    if (mapping == MAP_FAILED) {
        return false;
    }
    watch(mapping);
    (void)mmap(mapping, HEAP_BLOCK, access, flags | MAP_FIXED, -1, 0);
    bool seen = watched_was_released();
    watch(mapping);
    (void)madvise(mapping, HEAP_BLOCK, MADV_DONTNEED);
    seen &= watched_was_released();
    watch(mapping);
    (void)munmap(mapping, HEAP_BLOCK);
    return watched_was_released() && seen;
}

/* The pointers are volatile, or the compiler would drop blocks that nothing uses. */
static bool hook_sees_blocks_go(size_t size, int count)
{
    char *volatile blocks[HEAP_BLOCKS];
    bool allocated = true;
    for (int index = 0; index < count; index++) {
        blocks[index] = malloc(size);
        allocated &= blocks[index] != NULL;
    }
    if (allocated) {
        watch(blocks[count - 1] + size / 2);
    }
    for (int index = 0; index < count; index++) {
        free(blocks[index]);
    }
    (void)malloc_trim(0);
    return watched_was_released() && allocated;
}

/* Hooks can claim support and still miss releases, as when UCX has patched the same functions. */
static bool hooks_work(void)
{
    return hook_sees_mappings_go() && hook_sees_blocks_go(MAPPED_BLOCK, 1) &&
           hook_sees_blocks_go(HEAP_BLOCK, HEAP_BLOCKS);
}

void memory_start(void)
{
    if (!intact_registers_memory()) {
        return;
    }
    hooks_open = mca_base_framework_open(&opal_memory_base_framework, 0) == OPAL_SUCCESS;
    if (hooks_open && opal_mem_hooks_register_release(on_release, NULL) == OPAL_SUCCESS &&
        hooks_work()) {
        intact_cache_registrations(true);
        return;
    }
    /* The framework stays open: once closed, it would be deaf for its other users too. */
    if (ompi_proc_local()->super.proc_name.vpid == 0) {
        report("warning: Open MPI's memory hooks miss some releases, so large messages register "
               "their buffers each time. If UCX is installed, set UCX_MEM_EVENTS=no");
    }
}

void memory_finish(void)
{
    if (hooks_open) {
        intact_cache_registrations(false);
        (void)opal_mem_hooks_unregister_release(on_release);
        (void)mca_base_framework_close(&opal_memory_base_framework);
        hooks_open = false;
    }
}
