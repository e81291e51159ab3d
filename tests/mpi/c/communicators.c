/* Duplicated, reordered, freed and inter-communicators. Needs an even number of ranks. */
#include "check.h"

static const int lengths[] = {0, 8, 4 * KIB, 70 * KIB, MIB};

static void contexts_keep_messages_apart(void)
{
    enum { COPIES = 8 };
    MPI_Comm copies[COPIES];
    MPI_Request sends[COPIES];
    buffer out[COPIES];
    for (int i = 0; i < COPIES; i++) {
        MPI_Comm_dup(WORLD, &copies[i]);
        out[i] = filled(lengths[i % COUNT_OF(lengths)], seed_of(rank, i));
        MPI_Isend(out[i].bytes, out[i].length, MPI_BYTE, next, 0, copies[i], &sends[i]);
    }
    for (int i = COPIES - 1; i >= 0; i--) {
        MPI_Status status;
        MPI_Request receive;
        buffer in = blank(MIB);
        MPI_Irecv(in.bytes, MIB, MPI_BYTE, MPI_ANY_SOURCE, MPI_ANY_TAG, copies[i], &receive);
        /* Operations in flight outlive their communicator. */
        MPI_Comm_free(&copies[i]);
        MPI_Wait(&receive, &status);
        expect_status(&status, previous, 0, out[i].length);
        consume(in, out[i].length, seed_of(previous, i));
    }
    MPI_Waitall(COPIES, sends, MPI_STATUSES_IGNORE);
    for (int i = 0; i < COPIES; i++)
        release(out[i]);
}

/* Each round reuses the last one's context id, with the ranks in another order. */
static void context_ids_are_reused(void)
{
    for (int round = 0; round < 200; round++) {
        MPI_Comm rotated;
        int self;
        MPI_Comm_split(WORLD, 0, (rank + round) % ranks, &rotated);
        MPI_Comm_rank(rotated, &self);
        CHECK(self == (rank + round) % ranks);
        exchange(rotated, (self + 1) % ranks, (self + ranks - 1) % ranks, round * 97, round);
        MPI_Comm_free(&rotated);
    }
}

static void inter_communicators(void)
{
    MPI_Comm half, inter, merged;
    int side = rank % 2, self = rank / 2, remotes, sum;
    MPI_Comm_split(WORLD, side, rank, &half);
    MPI_Intercomm_create(half, 0, WORLD, 1 - side, 99, &inter);
    MPI_Comm_remote_size(inter, &remotes);
    CHECK(remotes == ranks / 2);

    for (int i = 0; i < COUNT_OF(lengths); i++)
        for (int shift = 0; shift < remotes; shift++) {
            MPI_Status status;
            int from = (self + remotes - shift) % remotes, tag = i * remotes + shift;
            buffer out = filled(lengths[i], seed_of(rank, tag)), in = blank(lengths[i]);
            MPI_Sendrecv(out.bytes, out.length, MPI_BYTE, (self + shift) % remotes, tag, in.bytes,
                         in.length, MPI_BYTE, i % 2 ? MPI_ANY_SOURCE : from, tag, inter, &status);
            expect_status(&status, from, tag, in.length);
            consume(in, in.length, seed_of(2 * from + 1 - side, tag));
            release(out);
        }

    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, inter);
    CHECK(sum == remotes * (remotes - 1) + remotes * (1 - side));

    MPI_Intercomm_merge(inter, side, &merged);
    MPI_Comm_rank(merged, &self);
    CHECK(self == side * remotes + rank / 2);
    exchange(merged, (self + 1) % ranks, (self + ranks - 1) % ranks, MIB, 0);
    MPI_Comm_free(&merged);
    MPI_Comm_free(&inter);
    MPI_Comm_free(&half);
}

/* Strictly an error of the program, but a common one. */
static void an_unreceived_message_ends_with_its_communicator(void)
{
    for (int round = 0; round < 3; round++) {
        MPI_Comm copy;
        int found;
        MPI_Comm_dup(WORLD, &copy);
        MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, copy, &found, MPI_STATUS_IGNORE);
        CHECK(!found);
        MPI_Barrier(WORLD);
        MPI_Send(&round, 1, MPI_INT, next, 0, copy);
        MPI_Probe(previous, 0, copy, MPI_STATUS_IGNORE);
        MPI_Comm_free(&copy);
    }
}

int main(void)
{
    start(MPI_THREAD_SINGLE);
    CHECK(ranks % 2 == 0);
    RUN(contexts_keep_messages_apart);
    RUN(context_ids_are_reused);
    RUN(an_unreceived_message_ends_with_its_communicator);
    RUN(inter_communicators);
    return finish();
}
