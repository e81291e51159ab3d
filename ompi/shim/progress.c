/* Drives the engine, and hands its completions to whoever awaits them. */
#include "shim.h"

#include "opal/runtime/opal_progress.h"

enum {
    COMPLETIONS_PER_POLL = 32,
    /* A blocked call still owes progress to the rest of Open MPI, such as nonblocking collectives. */
    SPINS_PER_FULL_PROGRESS = 64,
};

#define OWNER_OF(type, pointer) ((type *)((char *)(pointer) - offsetof(type, cookie)))

ALWAYS_INLINE void dispatch(intact_completion *completions, size_t count)
{
    /* Among many requests each misses the cache, and this way the misses overlap. */
    for (size_t i = 1; i < count; i++) {
        struct request *request = OWNER_OF(struct request, completions[i].cookie);
        __builtin_prefetch(&request->super.req_status, 1);
        __builtin_prefetch(&request->cookie, 1);
    }
    /* A callback may block in the PML, so all else in this batch completes before any runs. */
    size_t deferred = 0;
    for (size_t i = 0; i < count; i++) {
        enum awaiter *cookie = completions[i].cookie;
        if (*cookie == BLOCKING_CALL) {
            struct waiter *waiter = OWNER_OF(struct waiter, cookie);
            waiter->result = completions[i];
            __atomic_store_n(&waiter->done, true, __ATOMIC_RELEASE);
        } else if (*cookie == BUFFERED_SEND) {
            buffered_send_on_completion(cookie, completions[i].code);
        } else if (OWNER_OF(struct request, cookie)->super.req_complete_cb == NULL) {
            request_on_completion(OWNER_OF(struct request, cookie), &completions[i]);
        } else {
            completions[deferred++] = completions[i];
        }
    }
    for (size_t i = 0; i < deferred; i++) {
        request_on_completion(OWNER_OF(struct request, completions[i].cookie), &completions[i]);
    }
}

/* Returns a positive number if anything moved, which keeps Open MPI from yielding the core. */
int pml_progress(void)
{
    if (OPAL_UNLIKELY(engine == NULL)) {
        return 0;
    }
    intact_completion completions[COMPLETIONS_PER_POLL];
    bool busy = false;
    size_t count = intact_progress(engine, completions, COMPLETIONS_PER_POLL, &busy);
    dispatch(completions, count);
    return (int)count + busy;
}

void progress_while_blocked(void)
{
    /* It runs on from call to call, or many short waits would never reach it. Threads may lose
     * each other's counts, which does no harm. */
    static unsigned spins;
    unsigned count = __atomic_load_n(&spins, __ATOMIC_RELAXED) + 1;
    __atomic_store_n(&spins, count, __ATOMIC_RELAXED);
    if (OPAL_UNLIKELY(opal_progress_yield_when_idle || count % SPINS_PER_FULL_PROGRESS == 0)) {
        opal_progress();
    } else {
        pml_progress();
    }
}
