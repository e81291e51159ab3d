/* MPI_THREAD_MULTIPLE. */
#include "check.h"

#include <pthread.h>
#include <stdatomic.h>

enum { THREADS = 4, ROUNDS = 100 };

static int length_of(int number)
{
    static const int lengths[] = {8, 0, 700, 4 * KIB, 20 * KIB, 33, 150 * KIB};
    return lengths[number % COUNT_OF(lengths)];
}

static void in_threads(void *(*body)(void *))
{
    pthread_t threads[THREADS];
    for (intptr_t i = 0; i < THREADS; i++)
        CHECK(pthread_create(&threads[i], NULL, body, (void *)i) == 0);
    for (int i = 0; i < THREADS; i++)
        CHECK(pthread_join(threads[i], NULL) == 0);
}

static void *exchange_on_own_tags(void *argument)
{
    int thread = (int)(intptr_t)argument;
    for (int i = 0; i < ROUNDS; i++)
        exchange(WORLD, next, previous, length_of(i + thread), i * THREADS + thread);
    return NULL;
}

static void threads_share_a_communicator(void)
{
    in_threads(exchange_on_own_tags);
}

static atomic_int deliveries[THREADS * ROUNDS];

static void *take_any_message(void *argument)
{
    for (int i = 0; i < ROUNDS; i++) {
        MPI_Request send;
        MPI_Message message;
        MPI_Status status;
        int tag = i * THREADS + (int)(intptr_t)argument;
        buffer out = filled(length_of(tag), seed_of(rank, tag));
        MPI_Isend(out.bytes, out.length, MPI_BYTE, next, tag, WORLD, &send);

        MPI_Mprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &message, &status);
        tag = status.MPI_TAG;
        CHECK(tag >= 0 && tag < THREADS * ROUNDS);
        buffer in = blank(length_of(tag));
        MPI_Mrecv(in.bytes, in.length, MPI_BYTE, &message, &status);
        expect_status(&status, previous, tag, in.length);
        consume(in, in.length, seed_of(previous, tag));
        deliveries[tag]++;

        MPI_Wait(&send, MPI_STATUS_IGNORE);
        release(out);
    }
    return NULL;
}

static void each_message_goes_to_one_thread(void)
{
    in_threads(take_any_message);
    for (int tag = 0; tag < THREADS * ROUNDS; tag++)
        CHECK(deliveries[tag] == 1);
}

/* Both calls block, so each completes only if the other thread can enter MPI meanwhile. */
static void *send_to_or_receive_from_self(void *argument)
{
    int thread = (int)(intptr_t)argument, pair = thread / 2;
    for (int i = 0; i < 14; i++) {
        int length = length_of(i);
        buffer held = thread % 2 ? filled(length, seed_of(pair, i)) : blank(length);
        if (thread % 2)
            MPI_Ssend(held.bytes, length, MPI_BYTE, rank, pair, WORLD);
        else
            MPI_Recv(held.bytes, length, MPI_BYTE, rank, pair, WORLD, MPI_STATUS_IGNORE);
        consume(held, length, seed_of(pair, i));
    }
    return NULL;
}

static void a_blocked_thread_blocks_no_other(void)
{
    in_threads(send_to_or_receive_from_self);
}

static MPI_Comm own_comms[THREADS];

static void *reduce_on_own_communicator(void *argument)
{
    int thread = (int)(intptr_t)argument;
    for (int i = 0; i < 20; i++) {
        int value = rank + i * thread, sum;
        MPI_Allreduce(&value, &sum, 1, MPI_INT, MPI_SUM, own_comms[thread]);
        CHECK(sum == ranks * (ranks - 1) / 2 + ranks * i * thread);
    }
    return NULL;
}

static void concurrent_collectives(void)
{
    for (int i = 0; i < THREADS; i++)
        MPI_Comm_dup(WORLD, &own_comms[i]);
    in_threads(reduce_on_own_communicator);
    for (int i = 0; i < THREADS; i++)
        MPI_Comm_free(&own_comms[i]);
}

int main(void)
{
    start(MPI_THREAD_MULTIPLE);
    RUN(threads_share_a_communicator);
    RUN(each_message_goes_to_one_thread);
    RUN(a_blocked_thread_blocks_no_other);
    RUN(concurrent_collectives);
    return finish();
}
