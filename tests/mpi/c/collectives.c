/* Collectives, blocking and not, at sizes that make Open MPI choose different algorithms. */
#include "check.h"

#include <stdlib.h>

static const int lengths[] = {0, 1, 100, 5000, 70 * KIB, MIB + 3};
static int length;
static bool nonblocking;
static MPI_Request request;

/* Calls a collective, or its nonblocking twin followed by a wait. */
#define EITHER(blocking_call, nonblocking_call, ...)                                               \
    (nonblocking ? (nonblocking_call(__VA_ARGS__, &request), MPI_Wait(&request, MPI_STATUS_IGNORE)) \
                 : blocking_call(__VA_ARGS__))

static uint8_t *part(buffer whole, int index)
{
    return whole.bytes + (size_t)index * (size_t)length;
}

static void broadcast(void)
{
    for (int root = 0; root < ranks; root++) {
        buffer held = rank == root ? filled(length, seed_of(root, 0)) : blank(length);
        EITHER(MPI_Bcast, MPI_Ibcast, held.bytes, length, MPI_BYTE, root, WORLD);
        consume(held, length, seed_of(root, 0));
    }
}

static void gather_then_scatter(void)
{
    int root = ranks - 1;
    buffer out = filled(length, seed_of(rank, 1)), all = blank(length * ranks), in = blank(length);
    EITHER(MPI_Gather, MPI_Igather, out.bytes, length, MPI_BYTE, all.bytes, length, MPI_BYTE, root,
           WORLD);
    for (int source = 0; rank == root && source < ranks; source++)
        expect_pattern(part(all, source), (size_t)length, seed_of(source, 1));
    EITHER(MPI_Scatter, MPI_Iscatter, all.bytes, length, MPI_BYTE, in.bytes, length, MPI_BYTE, root,
           WORLD);
    consume(in, length, seed_of(rank, 1));
    release(all);
    release(out);
}

static void gather_to_all(void)
{
    buffer out = filled(length, seed_of(rank, 2)), all = blank(length * ranks);
    EITHER(MPI_Allgather, MPI_Iallgather, out.bytes, length, MPI_BYTE, all.bytes, length, MPI_BYTE,
           WORLD);
    for (int source = 0; source < ranks; source++)
        expect_pattern(part(all, source), (size_t)length, seed_of(source, 2));
    release(all);
    release(out);
}

static void all_to_all(void)
{
    buffer out = blank(length * ranks), in = blank(length * ranks);
    for (int target = 0; target < ranks; target++)
        fill(part(out, target), (size_t)length, seed_of(rank, target));
    EITHER(MPI_Alltoall, MPI_Ialltoall, out.bytes, length, MPI_BYTE, in.bytes, length, MPI_BYTE,
           WORLD);
    for (int source = 0; source < ranks; source++)
        expect_pattern(part(in, source), (size_t)length, seed_of(source, rank));
    release(in);
    release(out);
}

/* Rank r contributes (r + 1) * (i + 1) at index i. */
static void expect_sums(int *sums, int count, int first, int contributors)
{
    for (int i = 0; i < count; i++) {
        CHECK(sums[i] == contributors * (contributors + 1) / 2 * (first + i + 1));
        sums[i] = -1;
    }
}

static void reductions(void)
{
    int share = (length + 15) / 16, count = share * ranks;
    int *values = allocate((size_t)count * sizeof(int));
    int *sums = allocate((size_t)count * sizeof(int));
    for (int i = 0; i < count; i++)
        values[i] = (rank + 1) * (i + 1);
    EITHER(MPI_Allreduce, MPI_Iallreduce, values, sums, count, MPI_INT, MPI_SUM, WORLD);
    expect_sums(sums, count, 0, ranks);
    EITHER(MPI_Reduce, MPI_Ireduce, values, sums, count, MPI_INT, MPI_SUM, 0, WORLD);
    expect_sums(sums, rank == 0 ? count : 0, 0, ranks);
    EITHER(MPI_Scan, MPI_Iscan, values, sums, count, MPI_INT, MPI_SUM, WORLD);
    expect_sums(sums, count, 0, rank + 1);
    EITHER(MPI_Reduce_scatter_block, MPI_Ireduce_scatter_block, values, sums, share, MPI_INT,
           MPI_SUM, WORLD);
    expect_sums(sums, share, rank * share, ranks);
    free(sums);
    free(values);
}

static void at_every_length(void)
{
    for (int i = 0; i < COUNT_OF(lengths); i++) {
        length = lengths[i];
        broadcast();
        gather_then_scatter();
        gather_to_all();
        all_to_all();
        reductions();
        EITHER(MPI_Barrier, MPI_Ibarrier, WORLD);
    }
}

static void blocking_collectives(void)
{
    nonblocking = false;
    at_every_length();
}

static void nonblocking_collectives(void)
{
    nonblocking = true;
    at_every_length();
}

static void many_small_reductions(void)
{
    for (int i = 0; i < 500; i++) {
        int value = (rank + 1) * (i + 1);
        MPI_Allreduce(MPI_IN_PLACE, &value, 1, MPI_INT, MPI_SUM, WORLD);
        expect_sums(&value, 1, i, ranks);
    }
}

int main(void)
{
    start(MPI_THREAD_SINGLE);
    RUN(blocking_collectives);
    RUN(nonblocking_collectives);
    RUN(many_small_reductions);
    return finish();
}
