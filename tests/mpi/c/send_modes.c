/* The four send modes, each blocking, nonblocking and persistent, to a neighbour and to self.
 *
 * Usage: send_modes [ob1]
 *
 * "ob1" leaves out two things that ob1 gets wrong. It sends wrong bytes when a long persistent
 * buffered send is restarted, and later traffic hangs once a buffered send has found no room. */
#include "check.h"

#include <stdlib.h>
#include <string.h>

typedef enum { STANDARD, SYNCHRONOUS, READY, BUFFERED, MODES } send_mode;
typedef int (*blocking_send)(const void *, int, MPI_Datatype, int, int, MPI_Comm);
typedef int (*request_send)(const void *, int, MPI_Datatype, int, int, MPI_Comm, MPI_Request *);

static const blocking_send blocking[] = {MPI_Send, MPI_Ssend, MPI_Rsend, MPI_Bsend};
static const request_send nonblocking[] = {MPI_Isend, MPI_Issend, MPI_Irsend, MPI_Ibsend};
static const request_send persistent[] = {MPI_Send_init, MPI_Ssend_init, MPI_Rsend_init,
                                          MPI_Bsend_init};

static const int lengths[] = {0, 1, 8, 200, 4 * KIB, 4 * KIB + 1, 70 * KIB, MIB + 5};
enum { ATTACHED = 16 * MIB };
static bool spare_ob1;

/* Each send buffer is overwritten as soon as MPI allows, which a late resend from it would show. */
static void scribble(buffer out)
{
    memset(out.bytes, 0xee, (size_t)out.length);
}

static void blocking_once(send_mode mode, int to, int from, int length)
{
    MPI_Request receive;
    MPI_Status status;
    buffer out = filled(length, seed_of(rank, length)), in = blank(length);
    MPI_Irecv(in.bytes, length, MPI_BYTE, from, mode, WORLD, &receive);
    MPI_Barrier(WORLD);
    blocking[mode](out.bytes, length, MPI_BYTE, to, mode, WORLD);
    scribble(out);
    MPI_Wait(&receive, &status);
    expect_status(&status, from, mode, length);
    consume(in, length, seed_of(from, length));
    release(out);
}

/* The message arrives first, except in ready mode, where the receive must. */
static void nonblocking_once(send_mode mode, int to, int from, int length)
{
    MPI_Request send, receive;
    MPI_Status status;
    buffer out = filled(length, seed_of(rank, length)), in = blank(length + 100);
    if (mode == READY) {
        MPI_Irecv(in.bytes, in.length, MPI_BYTE, from, mode, WORLD, &receive);
        MPI_Barrier(WORLD);
        nonblocking[mode](out.bytes, length, MPI_BYTE, to, mode, WORLD, &send);
        MPI_Wait(&receive, &status);
    } else {
        nonblocking[mode](out.bytes, length, MPI_BYTE, to, mode, WORLD, &send);
        MPI_Barrier(WORLD);
        MPI_Recv(in.bytes, in.length, MPI_BYTE, from, mode, WORLD, &status);
    }
    for (int done = 0; !done;)
        MPI_Test(&send, &done, MPI_STATUS_IGNORE);
    CHECK(send == MPI_REQUEST_NULL);
    scribble(out);
    expect_status(&status, from, mode, length);
    consume(in, length, seed_of(from, length));
    release(out);
}

static void persistent_thrice(send_mode mode, int to, int from, int length)
{
    MPI_Request send, receive;
    MPI_Status status;
    buffer out = blank(length), in = blank(length);
    persistent[mode](out.bytes, length, MPI_BYTE, to, mode, WORLD, &send);
    MPI_Recv_init(in.bytes, length, MPI_BYTE, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &receive);
    MPI_Wait(&receive, &status);
    expect_status(&status, MPI_ANY_SOURCE, MPI_ANY_TAG, 0);
    int rounds = spare_ob1 && mode == BUFFERED && length > KIB ? 1 : 3;
    for (int round = 0; round < rounds; round++) {
        fill(out.bytes, (size_t)length, seed_of(rank, round));
        MPI_Start(&receive);
        MPI_Barrier(WORLD);
        MPI_Startall(1, &send);
        MPI_Wait(&send, MPI_STATUS_IGNORE);
        scribble(out);
        MPI_Wait(&receive, &status);
        expect_status(&status, from, mode, length);
        expect_pattern(in.bytes, (size_t)length, seed_of(from, round));
    }
    MPI_Request_free(&send);
    MPI_Request_free(&receive);
    release(in);
    release(out);
}

static void every_mode(int to, int from)
{
    for (send_mode mode = STANDARD; mode < MODES; mode++)
        for (int i = 0; i < COUNT_OF(lengths); i++) {
            blocking_once(mode, to, from, lengths[i]);
            nonblocking_once(mode, to, from, lengths[i]);
            persistent_thrice(mode, to, from, lengths[i]);
        }
}

static void to_a_neighbour(void)
{
    every_mode(next, previous);
}

static void to_self(void)
{
    every_mode(rank, rank);
    for (int i = 0; i < COUNT_OF(lengths); i++)
        exchange(MPI_COMM_SELF, 0, 0, lengths[i], i);
}

static void to_nobody(void)
{
    MPI_Status status;
    buffer in = blank(8);
    MPI_Send(in.bytes, 8, MPI_BYTE, MPI_PROC_NULL, 0, WORLD);
    MPI_Recv(in.bytes, 8, MPI_BYTE, MPI_PROC_NULL, 0, WORLD, &status);
    expect_status(&status, MPI_PROC_NULL, MPI_ANY_TAG, 0);
    consume(in, 0, 0);
}

static void synchronous_waits_for_its_receive(void)
{
    for (int i = 0; i < COUNT_OF(lengths); i++) {
        MPI_Request send;
        buffer out = filled(lengths[i], seed_of(rank, i)), in = blank(lengths[i]);
        MPI_Issend(out.bytes, out.length, MPI_BYTE, next, i, WORLD, &send);
        MPI_Probe(previous, i, WORLD, MPI_STATUS_IGNORE);
        MPI_Barrier(WORLD);
        for (int poll = 0, done; poll < 100; poll++) {
            MPI_Test(&send, &done, MPI_STATUS_IGNORE);
            CHECK(!done);
        }
        MPI_Barrier(WORLD);
        MPI_Recv(in.bytes, in.length, MPI_BYTE, previous, i, WORLD, MPI_STATUS_IGNORE);
        MPI_Wait(&send, MPI_STATUS_IGNORE);
        consume(in, in.length, seed_of(previous, i));
        release(out);
    }
}

static void buffered_needs_no_receive(void)
{
    for (int i = 0; i < COUNT_OF(lengths); i++) {
        buffer out = filled(lengths[i], seed_of(rank, i));
        MPI_Bsend(out.bytes, out.length, MPI_BYTE, next, i, WORLD);
        scribble(out);
        release(out);
    }
    MPI_Barrier(WORLD);
    for (int i = COUNT_OF(lengths) - 1; i >= 0; i--) {
        buffer in = blank(lengths[i]);
        MPI_Recv(in.bytes, in.length, MPI_BYTE, previous, i, WORLD, MPI_STATUS_IGNORE);
        consume(in, in.length, seed_of(previous, i));
    }
}

static void buffered_without_room_fails(void)
{
    int class;
    buffer out = blank(ATTACHED + 1);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    MPI_Error_class(MPI_Bsend(out.bytes, out.length, MPI_BYTE, next, 0, WORLD), &class);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_ARE_FATAL);
    CHECK(class == MPI_ERR_BUFFER);
    release(out);
}

static void freed_while_active(void)
{
    for (int i = 0; i < 2 * COUNT_OF(lengths); i++) {
        MPI_Request send, receive;
        int length = lengths[i / 2];
        buffer out = filled(length, seed_of(rank, i)), in = blank(length);
        if (i % 2) {
            MPI_Send_init(out.bytes, length, MPI_BYTE, next, 1, WORLD, &send);
            MPI_Start(&send);
        } else {
            MPI_Isend(out.bytes, length, MPI_BYTE, next, 1, WORLD, &send);
        }
        MPI_Request_free(&send);
        MPI_Recv(in.bytes, length, MPI_BYTE, previous, 1, WORLD, MPI_STATUS_IGNORE);
        consume(in, length, seed_of(previous, i));
        MPI_Barrier(WORLD);

        /* Nothing tells when a freed receive is over, so watch its bytes. */
        buffer wanted = filled(length, seed_of(previous, i));
        in = blank(length);
        MPI_Irecv(in.bytes, length, MPI_BYTE, previous, 2, WORLD, &receive);
        MPI_Request_free(&receive);
        MPI_Ssend(out.bytes, length, MPI_BYTE, next, 2, WORLD);
        for (int found; memcmp(in.bytes, wanted.bytes, (size_t)length) != 0;)
            MPI_Iprobe(previous, 3, WORLD, &found, MPI_STATUS_IGNORE);
        MPI_Barrier(WORLD);
        consume(in, length, seed_of(previous, i));
        release(wanted);
        release(out);
    }
}

/* The standard does not promise this, but real programs rely on it. */
static void leaning_on_eager_buffering(void)
{
    enum { MESSAGES = 5000 };
    uint8_t bytes[KIB];
    for (int i = 0; i < MESSAGES; i++) {
        fill(bytes, sizeof bytes, seed_of(rank, i));
        MPI_Send(bytes, KIB, MPI_BYTE, next, 0, WORLD);
    }
    for (int i = 0; i < MESSAGES; i++) {
        MPI_Status status;
        buffer in = blank(KIB);
        MPI_Recv(in.bytes, KIB, MPI_BYTE, previous, 0, WORLD, &status);
        expect_status(&status, previous, 0, KIB);
        consume(in, KIB, seed_of(previous, i));
    }
}

int main(int argc, char **argv)
{
    spare_ob1 = argc > 1 && strcmp(argv[1], "ob1") == 0;
    start(MPI_THREAD_SINGLE);
    void *attached = allocate(ATTACHED), *detached;
    int detached_length;
    MPI_Buffer_attach(attached, ATTACHED);
    RUN(to_a_neighbour);
    RUN(to_self);
    RUN(to_nobody);
    RUN(synchronous_waits_for_its_receive);
    RUN(buffered_needs_no_receive);
    if (!spare_ob1)
        RUN(buffered_without_room_fails);
    RUN(freed_while_active);
    RUN(leaning_on_eager_buffering);
    MPI_Buffer_detach(&detached, &detached_length);
    CHECK(detached == attached && detached_length == ATTACHED);
    free(attached);
    return finish();
}
