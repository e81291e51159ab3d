/* Cases that have broken other message layers. Needs two ranks. */
#include "check.h"

#include <malloc.h>
#include <pthread.h>
#include <stdatomic.h>

static int length_of(int number)
{
    static const int lengths[] = {8, 0, 700, 14, 5 * KIB, 33, 70 * KIB};
    return lengths[number % COUNT_OF(lengths)];
}

static void null_buffers_and_empty_types(void)
{
    MPI_Datatype empty, spaced;
    MPI_Type_contiguous(0, MPI_INT, &empty);
    MPI_Type_create_resized(empty, 0, 64, &spaced);
    MPI_Type_commit(&empty);
    MPI_Type_commit(&spaced);
    const struct {
        int count;
        MPI_Datatype type;
    } nothings[] = {{0, MPI_INT}, {0, MPI_DOUBLE_INT}, {5, empty}, {5, spaced}};
    for (int out = 0; out < COUNT_OF(nothings); out++)
        for (int in = 0; in < COUNT_OF(nothings); in++) {
            MPI_Request send;
            MPI_Status status;
            MPI_Issend(NULL, nothings[out].count, nothings[out].type, next, in, WORLD, &send);
            MPI_Recv(NULL, nothings[in].count, nothings[in].type, previous, in, WORLD, &status);
            expect_status(&status, previous, in, 0);
            MPI_Wait(&send, MPI_STATUS_IGNORE);
            MPI_Sendrecv(NULL, nothings[out].count, nothings[out].type, next, out, NULL,
                         nothings[in].count, nothings[in].type, previous, out, WORLD, &status);
            expect_status(&status, previous, out, 0);
        }
    MPI_Type_free(&spaced);
    MPI_Type_free(&empty);
}

static size_t heap_in_use(void)
{
    struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
}

/* The smallest allocation is 32 bytes, so one a round would add 3 MB. */
static void a_restarted_send_leaks_nothing(void)
{
    enum { WARM_UP = 5000, ROUNDS = 100000, BATCH = 250 };
    int out[6] = {0}, in[3];
    size_t before = 0;
    MPI_Datatype scattered;
    MPI_Request request;
    MPI_Type_indexed(2, (int[]){1, 2}, (int[]){0, 4}, MPI_INT, &scattered);
    MPI_Type_commit(&scattered);
    if (rank == 0)
        MPI_Send_init(out, 1, scattered, 1, 0, WORLD, &request);
    else
        MPI_Recv_init(in, 3, MPI_INT, 0, 0, WORLD, &request);
    MPI_Type_free(&scattered);
    for (int round = -WARM_UP; round < ROUNDS; round++) {
        /* A sender that ran far ahead would fill the heap with waiting messages. */
        if (round % BATCH == 0)
            MPI_Barrier(WORLD);
        if (round == 0)
            before = heap_in_use();
        out[0] = out[5] = round;
        MPI_Start(&request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        CHECK(rank == 0 || (in[0] == round && in[2] == round));
    }
    CHECK(heap_in_use() < before + 512 * KIB);
    MPI_Request_free(&request);
}

/* The message leaves only once the prober's long send is over, which nothing but probes drives. */
static void probes_alone_make_progress(void)
{
    for (int round = 0; round < 20; round++) {
        buffer held = rank == 0 ? filled(100 * KIB, seed_of(0, round)) : blank(100 * KIB);
        if (rank == 1) {
            MPI_Recv(held.bytes, held.length, MPI_BYTE, 0, 0, WORLD, MPI_STATUS_IGNORE);
            MPI_Send(NULL, 0, MPI_BYTE, 0, round, WORLD);
        } else {
            MPI_Request send;
            MPI_Message message;
            MPI_Status status;
            MPI_Issend(held.bytes, held.length, MPI_BYTE, 1, 0, WORLD, &send);
            for (int found = 0; !found;)
                if (round % 2)
                    MPI_Iprobe(1, round, WORLD, &found, &status);
                else
                    MPI_Improbe(1, round, WORLD, &found, &message, &status);
            expect_status(&status, 1, round, 0);
            if (round % 2)
                MPI_Recv(NULL, 0, MPI_BYTE, 1, round, WORLD, MPI_STATUS_IGNORE);
            else
                MPI_Mrecv(NULL, 0, MPI_BYTE, &message, MPI_STATUS_IGNORE);
            MPI_Wait(&send, MPI_STATUS_IGNORE);
        }
        consume(held, held.length, seed_of(0, round));
    }
}

static void a_cancelled_send_is_delivered(void)
{
    for (int i = 0; i < 14; i++) {
        MPI_Request send;
        MPI_Status status;
        int cancelled;
        buffer out = filled(length_of(i), seed_of(rank, i)), in = blank(length_of(i));
        (i % 2 ? MPI_Issend : MPI_Isend)(out.bytes, out.length, MPI_BYTE, next, i, WORLD, &send);
        MPI_Cancel(&send);
        MPI_Barrier(WORLD);
        MPI_Recv(in.bytes, in.length, MPI_BYTE, previous, i, WORLD, MPI_STATUS_IGNORE);
        MPI_Wait(&send, &status);
        MPI_Test_cancelled(&status, &cancelled);
        CHECK(!cancelled);
        consume(in, in.length, seed_of(previous, i));
        release(out);
    }
}

enum { THREADS = 8, EACH = 42 };
static atomic_int deliveries[THREADS * EACH];

static void receive_any(int how, buffer in, MPI_Status *status)
{
    MPI_Request receive;
    MPI_Message message;
    int done = 0;
    if (how % 2) {
        while (!done)
            MPI_Improbe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &done, &message, status);
        MPI_Imrecv(in.bytes, in.length, MPI_BYTE, &message, &receive);
    } else {
        MPI_Iprobe(previous, MPI_ANY_TAG, WORLD, &done, status);
        MPI_Irecv(in.bytes, in.length, MPI_BYTE, previous, MPI_ANY_TAG, WORLD, &receive);
    }
    if (how / 2 % 2)
        MPI_Wait(&receive, status);
    else
        for (done = 0; !done;)
            MPI_Test(&receive, &done, status);
}

static void *send_and_receive(void *argument)
{
    int thread = (int)(intptr_t)argument;
    MPI_Request sends[EACH];
    buffer out[EACH];
    for (int i = 0; i < EACH; i++) {
        MPI_Status status;
        int tag = thread * EACH + i;
        out[i] = filled(length_of(tag), seed_of(rank, tag));
        MPI_Isend(out[i].bytes, out[i].length, MPI_BYTE, next, tag, WORLD, &sends[i]);
        buffer in = blank(70 * KIB);
        receive_any(thread + i, in, &status);
        tag = status.MPI_TAG;
        CHECK(tag >= 0 && tag < THREADS * EACH);
        expect_status(&status, previous, tag, length_of(tag));
        consume(in, length_of(tag), seed_of(previous, tag));
        deliveries[tag]++;
    }
    MPI_Waitall(EACH, sends, MPI_STATUSES_IGNORE);
    for (int i = 0; i < EACH; i++)
        release(out[i]);
    return NULL;
}

static void eight_threads_get_each_message_once(void)
{
    pthread_t threads[THREADS];
    for (intptr_t i = 0; i < THREADS; i++)
        CHECK(pthread_create(&threads[i], NULL, send_and_receive, (void *)i) == 0);
    for (int i = 0; i < THREADS; i++)
        CHECK(pthread_join(threads[i], NULL) == 0);
    for (int tag = 0; tag < THREADS * EACH; tag++)
        CHECK(deliveries[tag] == 1);
}

int main(void)
{
    start(MPI_THREAD_MULTIPLE);
    CHECK(ranks == 2);
    RUN(null_buffers_and_empty_types);
    RUN(a_restarted_send_leaks_nothing);
    RUN(probes_alone_make_progress);
    RUN(a_cancelled_send_is_delivered);
    RUN(eight_threads_get_each_message_once);
    return finish();
}
