/* Messages longer than their receives. Usage: truncation [ob1]
 *
 * "ob1" leaves out the long messages, on which ob1 writes past the buffer. */
#include "check.h"

#include <string.h>

typedef enum { POSTED_FIRST, SENT_FIRST, MATCHED, WITH_GAPS, WAYS } way;

static void truncate_once(int length, int room, way how)
{
    MPI_Request send, receive;
    MPI_Message message;
    MPI_Status status;
    MPI_Datatype every_other;
    int code, class;
    buffer out = filled(length, seed_of(rank, room)), in = blank(how == WITH_GAPS ? 2 * room : room);

    if (how == POSTED_FIRST) {
        MPI_Irecv(in.bytes, room, MPI_BYTE, previous, how, WORLD, &receive);
        MPI_Barrier(WORLD);
    }
    CHECK(MPI_Isend(out.bytes, length, MPI_BYTE, next, how, WORLD, &send) == MPI_SUCCESS);
    if (how == POSTED_FIRST) {
        code = MPI_Wait(&receive, &status);
    } else if (how == SENT_FIRST) {
        MPI_Probe(previous, how, WORLD, &status);
        expect_status(&status, previous, how, length);
        code = MPI_Recv(in.bytes, room, MPI_BYTE, previous, how, WORLD, &status);
    } else if (how == MATCHED) {
        MPI_Mprobe(previous, how, WORLD, &message, &status);
        code = MPI_Mrecv(in.bytes, room, MPI_BYTE, &message, &status);
    } else {
        MPI_Type_vector(room, 1, 2, MPI_BYTE, &every_other);
        MPI_Type_commit(&every_other);
        code = MPI_Recv(in.bytes, 1, every_other, previous, how, WORLD, &status);
        MPI_Type_free(&every_other);
    }
    CHECK(MPI_Wait(&send, MPI_STATUS_IGNORE) == MPI_SUCCESS);

    MPI_Error_class(code, &class);
    if (class != MPI_ERR_TRUNCATE)
        fail("%d bytes into %d, way %d, gave error class %d", length, room, how, class);
    CHECK(status.MPI_SOURCE == previous && status.MPI_TAG == (int)how);
    if (how == WITH_GAPS) {
        for (int at = 0; at < room; at++) {
            CHECK(in.bytes[2 * at + 1] == UNTOUCHED);
            in.bytes[at] = in.bytes[2 * at];
        }
        memset(in.bytes + room, UNTOUCHED, (size_t)room);
    }
    consume(in, room, seed_of(previous, room));
    release(out);

    exchange(WORLD, next, previous, length, how);
}

static void truncate_every_way(int length)
{
    const int rooms[] = {0, 1, length / 2, length - 1};
    for (int i = 0; i < COUNT_OF(rooms); i++)
        for (way how = 0; how < WAYS; how++)
            truncate_once(length, rooms[i], how);
}

static void short_messages(void)
{
    for (int length = 2; length < 4000; length += length / 4 + 1)
        truncate_every_way(length);
}

static void long_messages(void)
{
    static const int lengths[] = {4 * KIB + 1, 20 * KIB, 70 * KIB, 2 * MIB + 1};
    for (int i = 0; i < COUNT_OF(lengths); i++)
        truncate_every_way(lengths[i]);
}

int main(int argc, char **argv)
{
    start(MPI_THREAD_SINGLE);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    RUN(short_messages);
    if (argc < 2 || strcmp(argv[1], "ob1") != 0)
        RUN(long_messages);
    return finish();
}
