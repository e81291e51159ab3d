/* How far apart two ranks' cores are, by a cache line that they pass back and forth without MPI. */
#ifndef DISTANCE_H
#define DISTANCE_H

#include "check.h"

#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

static MPI_Comm distance_pair;
static long *distance_line; /* NULL if the ranks are on different hosts */

/* `pair` holds the first two ranks of the world. */
static inline void distance_start(MPI_Comm pair)
{
    distance_pair = pair;
    MPI_Comm host;
    int neighbours, owner[2] = {getpid(), (int)syscall(SYS_memfd_create, "distance", 0)};
    MPI_Comm_split_type(distance_pair, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &host);
    MPI_Comm_size(host, &neighbours);
    MPI_Comm_free(&host);
    if (neighbours != 2)
        return;
    CHECK(ftruncate(owner[1], sizeof(long)) == 0);
    MPI_Bcast(owner, 2, MPI_INT, 0, distance_pair);
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/fd/%d", owner[0], owner[1]);
    int file = open(path, O_RDWR);
    distance_line = mmap(NULL, sizeof(long), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    CHECK(distance_line != MAP_FAILED);
}

/* Seconds one way. Both ranks call it. */
static inline double distance_measure(void)
{
    enum { WARM_UP = 4, PASSES = 64, SPINS = 100000 };
    static long turn;
    double started = 0;
    if (!distance_line)
        return 0;
    MPI_Barrier(distance_pair);
    for (int pass = -WARM_UP; pass < PASSES; pass++, turn++) {
        if (pass == 0)
            started = MPI_Wtime();
        if (turn % 2 != rank)
            continue;
        for (int spin = 1; __atomic_load_n(distance_line, __ATOMIC_ACQUIRE) != turn; spin++)
            if (spin % SPINS == 0)
                sched_yield();
        __atomic_store_n(distance_line, turn + 1, __ATOMIC_RELEASE);
    }
    return (MPI_Wtime() - started) / PASSES;
}

#endif
