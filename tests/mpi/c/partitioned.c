/* Partitioned communication, which needs Open MPI 5. Each rank receives over 64 MiB this way and
 * next to nothing otherwise, so Intact's totals show whether it went through the checks. */
#include "check.h"

enum { MOST_PARTITIONS = 64, TAG = 5 };

/* Partitions become ready in a new order each round, and are checked as they arrive. */
static void pass_round_ring(int partitions, int size, int rounds)
{
    buffer out = blank(partitions * size), in = blank(partitions * size);
    MPI_Request requests[2];
    MPI_Psend_init(out.bytes, partitions, size, MPI_BYTE, next, TAG, WORLD, MPI_INFO_NULL,
                   &requests[0]);
    MPI_Precv_init(in.bytes, partitions, size, MPI_BYTE, previous, TAG, WORLD, MPI_INFO_NULL,
                   &requests[1]);
    for (int round = 0; round < rounds; round++) {
        int order[MOST_PARTITIONS];
        shuffle(order, partitions, seed_of(rank, round));
        MPI_Startall(2, requests);
        for (int i = 0; i < partitions; i++) {
            int part = order[i];
            fill(out.bytes + part * size, (size_t)size, seed_of(rank, round * partitions + part));
            MPI_Pready(part, requests[0]);
        }
        for (int part = 0; part < partitions; part++) {
            for (int arrived = 0; !arrived;)
                MPI_Parrived(requests[1], part, &arrived);
            expect_pattern(in.bytes + part * size, (size_t)size,
                           seed_of(previous, round * partitions + part));
        }
        MPI_Waitall(2, requests, MPI_STATUSES_IGNORE);
    }
    MPI_Request_free(&requests[0]);
    MPI_Request_free(&requests[1]);
    release(out);
    release(in);
}

static void small_partitions(void)
{
    pass_round_ring(MOST_PARTITIONS, 13, 20);
}

static void large_partitions(void)
{
    pass_round_ring(8, MIB + 1, 8);
}

static void one_partition(void)
{
    pass_round_ring(1, 70 * KIB, 3);
}

int main(void)
{
    start(MPI_THREAD_SINGLE);
    RUN(small_partitions);
    RUN(large_partitions);
    RUN(one_partition);
    return finish();
}
