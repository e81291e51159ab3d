/* Derived datatypes. Each layout says by plain arithmetic where every packed byte belongs, so the
 * expected memory, gaps included, is worked out without MPI. */
#include "check.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    MPI_Datatype type;
    int count;
    int span;    /* bytes of memory covered */
    int length;  /* bytes of data */
    int *places; /* where each byte of data lies */
} layout;

static layout new_layout(MPI_Datatype type, int count, int span, int length)
{
    MPI_Type_commit(&type);
    return (layout){type, count, span, length, allocate((size_t)length * sizeof(int))};
}

/* `doubles` values in blocks of `block`, one block every `stride`. */
static layout vector(int doubles, int block, int stride)
{
    MPI_Datatype type;
    MPI_Type_vector(doubles / block, block, stride, MPI_DOUBLE, &type);
    layout made = new_layout(type, 1, doubles / block * stride * 8, doubles * 8);
    for (int at = 0; at < made.length; at++)
        made.places[at] = at / (block * 8) * stride * 8 + at % (block * 8);
    return made;
}

/* Contiguous, but starting some way into the buffer. */
static layout shifted(int doubles)
{
    MPI_Datatype type;
    int displacement = 5;
    MPI_Type_indexed(1, &doubles, &displacement, MPI_DOUBLE, &type);
    layout made = new_layout(type, 1, (doubles + displacement) * 8, doubles * 8);
    for (int at = 0; at < made.length; at++)
        made.places[at] = displacement * 8 + at;
    return made;
}

static layout backwards(int doubles)
{
    MPI_Datatype type;
    int *displacements = allocate((size_t)doubles * sizeof(int));
    for (int i = 0; i < doubles; i++)
        displacements[i] = doubles - 1 - i;
    MPI_Type_create_indexed_block(doubles, 1, displacements, MPI_DOUBLE, &type);
    free(displacements);
    layout made = new_layout(type, 1, doubles * 8, doubles * 8);
    for (int at = 0; at < made.length; at++)
        made.places[at] = (doubles - 1 - at / 8) * 8 + at % 8;
    return made;
}

/* A char, a double and a short: 11 bytes, so that fragments end inside elements. */
static layout records(int count, int double_at, int short_at, int extent)
{
    MPI_Datatype fields, type, types[] = {MPI_CHAR, MPI_DOUBLE, MPI_SHORT};
    MPI_Type_create_struct(3, (int[]){1, 1, 1}, (MPI_Aint[]){0, double_at, short_at}, types,
                           &fields);
    MPI_Type_create_resized(fields, 0, extent, &type);
    MPI_Type_free(&fields);
    layout made = new_layout(type, count, count * extent, count * 11);
    for (int at = 0; at < made.length; at++) {
        int byte = at % 11;
        int inside = byte == 0 ? 0 : byte < 9 ? double_at + byte - 1 : short_at + byte - 9;
        made.places[at] = at / 11 * extent + inside;
    }
    return made;
}

static buffer laid_out(layout shape, int length, uint64_t seed)
{
    buffer data = filled(length, seed), memory = blank(shape.span);
    for (int at = 0; at < length; at++)
        memory.bytes[shape.places[at]] = data.bytes[at];
    release(data);
    return memory;
}

static MPI_Datatype at_address(layout shape, const void *bytes)
{
    MPI_Aint address;
    MPI_Datatype type;
    MPI_Get_address(bytes, &address);
    MPI_Type_create_hindexed(1, &shape.count, &address, shape.type, &type);
    MPI_Type_commit(&type);
    return type;
}

typedef enum { POSTED_FIRST, SENT_FIRST, BUFFERED, FROM_BOTTOM, PERSISTENT, TO_SELF, WAYS } way;

static void transfer_one_way(layout sent, layout received, way how)
{
    MPI_Request send = MPI_REQUEST_NULL, receive;
    MPI_Status status;
    int to = how == TO_SELF ? rank : next, from = how == TO_SELF ? rank : previous;
    buffer out = laid_out(sent, sent.length, seed_of(rank, how)), in = blank(received.span);

    if (how == FROM_BOTTOM) {
        /* The types are freed while in use, which MPI allows. */
        MPI_Datatype out_type = at_address(sent, out.bytes);
        MPI_Datatype in_type = at_address(received, in.bytes);
        MPI_Isend(MPI_BOTTOM, 1, out_type, to, how, WORLD, &send);
        MPI_Type_free(&out_type);
        MPI_Irecv(MPI_BOTTOM, 1, in_type, from, how, WORLD, &receive);
        MPI_Type_free(&in_type);
    } else if (how == PERSISTENT) {
        MPI_Send_init(out.bytes, sent.count, sent.type, to, how, WORLD, &send);
        MPI_Recv_init(in.bytes, received.count, received.type, from, how, WORLD, &receive);
        MPI_Startall(2, (MPI_Request[]){send, receive});
        MPI_Wait(&send, MPI_STATUS_IGNORE);
        MPI_Wait(&receive, MPI_STATUS_IGNORE);
        memset(in.bytes, UNTOUCHED, (size_t)in.length);
        MPI_Start(&receive);
        MPI_Start(&send);
    } else if (how == POSTED_FIRST) {
        MPI_Irecv(in.bytes, received.count, received.type, from, how, WORLD, &receive);
        MPI_Barrier(WORLD);
        MPI_Send(out.bytes, sent.count, sent.type, to, how, WORLD);
    } else {
        if (how == BUFFERED)
            MPI_Bsend(out.bytes, sent.count, sent.type, to, how, WORLD);
        else
            MPI_Isend(out.bytes, sent.count, sent.type, to, how, WORLD, &send);
        MPI_Probe(from, how, WORLD, MPI_STATUS_IGNORE);
        MPI_Irecv(in.bytes, received.count, received.type, from, how, WORLD, &receive);
    }
    MPI_Wait(&receive, &status);
    MPI_Wait(&send, MPI_STATUS_IGNORE);
    if (how == PERSISTENT) {
        MPI_Request_free(&send);
        MPI_Request_free(&receive);
    }

    expect_status(&status, from, how, sent.length);
    buffer wanted = laid_out(received, sent.length, seed_of(from, how));
    if (memcmp(in.bytes, wanted.bytes, (size_t)in.length) != 0)
        fail("wrong data or gaps: %d bytes into a span of %d, way %d", sent.length, in.length, how);
    release(wanted);
    release(in);
    release(out);
}

/* Frees both layouts. */
static void transfer(layout sent, layout received)
{
    for (way how = 0; how < WAYS; how++)
        transfer_one_way(sent, received, how);
    MPI_Type_free(&sent.type);
    MPI_Type_free(&received.type);
    free(sent.places);
    free(received.places);
}

static const int counts[] = {6, 510, 516, 9000, 60000};

static void vectors(void)
{
    for (int i = 0; i < COUNT_OF(counts); i++)
        transfer(vector(counts[i], 3, 5), vector(counts[i], 3, 5));
}

/* Blocks that are copied and checksummed in one pass: whole cache lines, and long ones. */
static void vectors_of_large_blocks(void)
{
    for (int doubles = 6600; doubles <= 66000; doubles *= 10) {
        transfer(vector(doubles, 8, 16), vector(doubles, 24, 25));
        transfer(vector(doubles, 165, 170), vector(doubles, 8, 9));
        transfer(vector(doubles, 8, 11), vector(doubles, 3, 5));
        transfer(shifted(doubles - 1), vector(doubles, 40, 48));
    }
    transfer(vector(24, 8, 16), vector(48, 8, 10));
}

static void differing_layouts(void)
{
    for (int i = 0; i < COUNT_OF(counts); i++) {
        int doubles = counts[i];
        transfer(vector(doubles, 1, 2), vector(doubles, 6, 7));
        transfer(vector(doubles, 2, 3), shifted(doubles));
        transfer(shifted(doubles), backwards(doubles));
    }
}

static void padded_structs(void)
{
    for (int i = 0; i < COUNT_OF(counts); i++) {
        transfer(records(counts[i], 8, 16, 24), records(counts[i], 8, 2, 16));
        transfer(records(counts[i], 1, 9, 11), records(counts[i], 8, 16, 24));
    }
}

static void shorter_than_the_receive(void)
{
    for (int i = 0; i < COUNT_OF(counts); i++)
        transfer(shifted(counts[i] - 1), vector(counts[i] * 2, 3, 4));
}

static void no_data(void)
{
    transfer(vector(0, 1, 2), vector(0, 1, 2));
    transfer(vector(0, 1, 2), vector(6, 1, 2));
    transfer(records(0, 8, 16, 24), records(0, 8, 16, 24));
}

int main(void)
{
    start(MPI_THREAD_SINGLE);
    int attached_length = 8 * MIB;
    void *attached = allocate((size_t)attached_length);
    MPI_Buffer_attach(attached, attached_length);
    RUN(vectors);
    RUN(vectors_of_large_blocks);
    RUN(differing_layouts);
    RUN(padded_structs);
    RUN(shorter_than_the_receive);
    RUN(no_data);
    MPI_Buffer_detach(&attached, &attached_length);
    free(attached);
    return finish();
}
