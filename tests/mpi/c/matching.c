/* Which message meets which receive: order, wildcards, probes and cancelling. */
#include "check.h"

#include <stdlib.h>

enum { MESSAGES = 300, LONGEST = 100 * KIB };

/* Eager and rendezvous messages are mixed, since order must hold across protocols. */
static int length_of(int number)
{
    static const int lengths[] = {8, LONGEST, 0, 3000, 40, 9000, 1};
    return lengths[number % COUNT_OF(lengths)];
}

typedef struct {
    buffer out[MESSAGES];
    MPI_Request requests[MESSAGES];
} burst;

/* Message i has tag i % tags. */
static void start_burst(burst *sends, int to, int tags)
{
    for (int i = 0; i < MESSAGES; i++) {
        sends->out[i] = filled(length_of(i), seed_of(rank, i));
        MPI_Isend(sends->out[i].bytes, length_of(i), MPI_BYTE, to, i % tags, WORLD,
                  &sends->requests[i]);
    }
}

static void end_burst(burst *sends)
{
    MPI_Waitall(MESSAGES, sends->requests, MPI_STATUSES_IGNORE);
    for (int i = 0; i < MESSAGES; i++)
        consume(sends->out[i], length_of(i), seed_of(rank, i));
}

static void expect_message(buffer in, const MPI_Status *status, int source, int tag, int number)
{
    expect_status(status, source, tag, length_of(number));
    consume(in, length_of(number), seed_of(source, number));
}

/* Cycles through exact, any source, any tag and both. */
static int source_pattern(int i)
{
    return i & 1 ? MPI_ANY_SOURCE : previous;
}

static int tag_pattern(int i, int tag)
{
    return i & 2 ? MPI_ANY_TAG : tag;
}

static void receives_match_in_posting_order(void)
{
    burst sends;
    buffer in[MESSAGES];
    MPI_Request receives[MESSAGES];
    MPI_Status statuses[MESSAGES];
    int kinds[MESSAGES];
    shuffle(kinds, MESSAGES, 1);
    for (int i = 0; i < MESSAGES; i++) {
        in[i] = blank(LONGEST);
        MPI_Irecv(in[i].bytes, LONGEST, MPI_BYTE, source_pattern(kinds[i]),
                  tag_pattern(kinds[i], i % 3), WORLD, &receives[i]);
    }
    /* The barrier's own messages must pass the MPI_ANY_TAG receives by. */
    MPI_Barrier(WORLD);
    start_burst(&sends, next, 3);
    MPI_Waitall(MESSAGES, receives, statuses);
    for (int i = 0; i < MESSAGES; i++)
        expect_message(in[i], &statuses[i], previous, i % 3, i);
    end_burst(&sends);
}

static void early_messages_match_in_sending_order(void)
{
    burst sends;
    start_burst(&sends, next, 3);
    MPI_Barrier(WORLD);
    for (int i = 0; i < MESSAGES; i++) {
        MPI_Status status;
        buffer in = blank(LONGEST);
        MPI_Recv(in.bytes, LONGEST, MPI_BYTE, source_pattern(i), tag_pattern(i, i % 3), WORLD,
                 &status);
        expect_message(in, &status, previous, i % 3, i);
    }
    end_burst(&sends);
}

static void tags_pick_messages_in_any_order(void)
{
    burst sends;
    int order[MESSAGES];
    shuffle(order, MESSAGES, 2);
    start_burst(&sends, next, MESSAGES);
    for (int i = 0; i < MESSAGES; i++) {
        MPI_Status status;
        buffer in = blank(LONGEST);
        MPI_Recv(in.bytes, LONGEST, MPI_BYTE, source_pattern(i), order[i], WORLD, &status);
        expect_message(in, &status, previous, order[i], order[i]);
    }
    end_burst(&sends);
}

static void any_source_keeps_each_senders_order(void)
{
    burst sends;
    start_burst(&sends, 0, 5);
    int *counts = calloc((size_t)ranks, sizeof *counts);
    CHECK(counts != NULL);
    for (int i = 0; rank == 0 && i < ranks * MESSAGES; i++) {
        MPI_Status status;
        buffer in = blank(LONGEST);
        MPI_Recv(in.bytes, LONGEST, MPI_BYTE, MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &status);
        CHECK(status.MPI_SOURCE >= 0 && status.MPI_SOURCE < ranks);
        int number = counts[status.MPI_SOURCE]++;
        expect_message(in, &status, status.MPI_SOURCE, number % 5, number);
    }
    free(counts);
    end_burst(&sends);
}

static void the_largest_tag(void)
{
    int *largest, known;
    MPI_Comm_get_attr(WORLD, MPI_TAG_UB, &largest, &known);
    CHECK(known && *largest >= 32767);
    exchange(WORLD, next, previous, 8, *largest);
    exchange(WORLD, next, previous, LONGEST, *largest);
}

static void expect_nothing_waiting(void)
{
    int found;
    MPI_Message message;
    MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &found, MPI_STATUS_IGNORE);
    CHECK(!found);
    MPI_Improbe(MPI_ANY_SOURCE, MPI_ANY_TAG, WORLD, &found, &message, MPI_STATUS_IGNORE);
    CHECK(!found);
}

static void probes_leave_the_message(void)
{
    burst sends;
    start_burst(&sends, next, 7);
    for (int i = 0; i < MESSAGES; i++) {
        MPI_Status status;
        for (int found = 0; !found;)
            MPI_Iprobe(source_pattern(i), tag_pattern(i, i % 7), WORLD, &found, &status);
        expect_status(&status, previous, i % 7, length_of(i));
        MPI_Probe(source_pattern(i + 1), tag_pattern(i + 1, i % 7), WORLD, &status);
        expect_status(&status, previous, i % 7, length_of(i));
        buffer in = blank(length_of(i));
        MPI_Recv(in.bytes, in.length, MPI_BYTE, previous, i % 7, WORLD, &status);
        expect_message(in, &status, previous, i % 7, i);
    }
    end_burst(&sends);
    expect_nothing_waiting();
}

static void matched_probes_take_the_message(void)
{
    burst sends;
    MPI_Message messages[MESSAGES];
    MPI_Status status;
    start_burst(&sends, next, 7);
    for (int i = 0; i < MESSAGES; i++) {
        int source = source_pattern(i), tag = tag_pattern(i, i % 7);
        if (i % 3)
            MPI_Mprobe(source, tag, WORLD, &messages[i], &status);
        else
            for (int found = 0; !found;)
                MPI_Improbe(source, tag, WORLD, &found, &messages[i], &status);
        expect_status(&status, previous, i % 7, length_of(i));
    }
    expect_nothing_waiting();
    for (int i = MESSAGES - 1; i >= 0; i--) {
        buffer in = blank(length_of(i) + 9);
        if (i % 2) {
            MPI_Mrecv(in.bytes, in.length, MPI_BYTE, &messages[i], &status);
        } else {
            MPI_Request receive;
            MPI_Imrecv(in.bytes, in.length, MPI_BYTE, &messages[i], &receive);
            MPI_Wait(&receive, &status);
        }
        CHECK(messages[i] == MPI_MESSAGE_NULL);
        expect_message(in, &status, previous, i % 7, i);
    }
    end_burst(&sends);
}

static bool cancel(MPI_Request *request, MPI_Status *status)
{
    int cancelled;
    MPI_Cancel(request);
    MPI_Wait(request, status);
    MPI_Test_cancelled(status, &cancelled);
    return cancelled;
}

static void cancelled_receives_match_nothing(void)
{
    for (int i = 0; i < 28; i++) {
        MPI_Request receive;
        MPI_Status status;
        buffer in = blank(LONGEST);
        MPI_Irecv(in.bytes, LONGEST, MPI_BYTE, source_pattern(i), tag_pattern(i, i), WORLD,
                  &receive);
        CHECK(cancel(&receive, &status));
        MPI_Barrier(WORLD);
        exchange(WORLD, next, previous, length_of(i), i);
        consume(in, 0, 0);
        MPI_Barrier(WORLD);
    }
}

/* Either the cancel or the message wins, never both or neither. The request then starts again. */
static void cancelling_races_the_message(void)
{
    MPI_Request receive, send;
    buffer in = blank(LONGEST);
    MPI_Recv_init(in.bytes, LONGEST, MPI_BYTE, previous, 0, WORLD, &receive);
    for (int i = 0; i < MESSAGES; i++) {
        MPI_Status status;
        bool has_arrived = i % 3 == 0;
        buffer out = filled(length_of(i), seed_of(rank, i));
        MPI_Isend(out.bytes, out.length, MPI_BYTE, next, 0, WORLD, &send);
        if (has_arrived)
            MPI_Probe(previous, 0, WORLD, MPI_STATUS_IGNORE);
        MPI_Start(&receive);
        if (cancel(&receive, &status)) {
            CHECK(!has_arrived);
            MPI_Start(&receive);
            MPI_Wait(&receive, &status);
        }
        expect_status(&status, previous, 0, length_of(i));
        expect_pattern(in.bytes, (size_t)length_of(i), seed_of(previous, i));
        MPI_Wait(&send, MPI_STATUS_IGNORE);
        release(out);
    }
    MPI_Request_free(&receive);
    release(in);
}

int main(void)
{
    start(MPI_THREAD_SINGLE);
    RUN(receives_match_in_posting_order);
    RUN(early_messages_match_in_sending_order);
    RUN(tags_pick_messages_in_any_order);
    RUN(any_source_keeps_each_senders_order);
    RUN(the_largest_tag);
    RUN(probes_leave_the_message);
    RUN(matched_probes_take_the_message);
    RUN(cancelled_receives_match_nothing);
    RUN(cancelling_races_the_message);
    return finish();
}
