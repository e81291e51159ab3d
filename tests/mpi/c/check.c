#include "check.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { GUARD = 256 };

int rank, ranks, next, previous;
static const char *current_case = "main";

void start(int thread_level)
{
    int provided;
    MPI_Init_thread(NULL, NULL, thread_level, &provided);
    MPI_Comm_rank(WORLD, &rank);
    MPI_Comm_size(WORLD, &ranks);
    CHECK(provided >= thread_level);
    next = (rank + 1) % ranks;
    previous = (rank + ranks - 1) % ranks;
    /* Some programs end by a signal, which would lose buffered lines. */
    setvbuf(stdout, NULL, _IOLBF, 0);
}

void begin_case(const char *name)
{
    current_case = name;
    if (rank == 0)
        printf("case %s\n", name);
}

int finish(void)
{
    MPI_Barrier(WORLD);
    MPI_Finalize();
    if (rank == 0)
        puts("passed");
    return 0;
}

void fail(const char *format, ...)
{
    char reason[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(reason, sizeof reason, format, arguments);
    va_end(arguments);
    fprintf(stderr, "FAILED in %s, process %d of %d: %s\n", current_case, rank, ranks, reason);
    _Exit(EXIT_FAILURE);
}

void *allocate(size_t length)
{
    void *bytes = malloc(length ? length : 1);
    CHECK(bytes != NULL);
    return bytes;
}

static uint64_t mix(uint64_t word)
{
    word = (word ^ (word >> 32)) * 0xd6e8feb86659fd93u;
    return word ^ (word >> 29);
}

uint64_t random_next(uint64_t *state)
{
    *state += 0x9e3779b97f4a7c15u;
    return mix(mix(*state));
}

void shuffle(int *values, int count, uint64_t seed)
{
    for (int i = 0; i < count; i++)
        values[i] = i;
    for (int i = count - 1; i > 0; i--) {
        int other = (int)(random_next(&seed) % (uint64_t)(i + 1));
        int value = values[i];
        values[i] = values[other];
        values[other] = value;
    }
}

uint64_t seed_of(int source, int number)
{
    uint64_t state = (uint64_t)source << 32 | (uint32_t)number;
    return random_next(&state);
}

void fill(void *bytes, size_t length, uint64_t seed)
{
    size_t at = 0;
    for (; at + 8 <= length; at += 8) {
        uint64_t word = mix(seed + at);
        memcpy((uint8_t *)bytes + at, &word, 8);
    }
    uint64_t last = mix(seed + at);
    memcpy((uint8_t *)bytes + at, &last, length - at);
}

void expect_pattern(const void *bytes, size_t length, uint64_t seed)
{
    uint8_t wanted[4 * KIB];
    for (size_t at = 0; at < length; at += sizeof wanted) {
        const uint8_t *found = (const uint8_t *)bytes + at;
        size_t part = length - at < sizeof wanted ? length - at : sizeof wanted;
        fill(wanted, part, seed + at);
        if (memcmp(found, wanted, part) == 0)
            continue;
        for (size_t i = 0; i < part; i++)
            if (found[i] != wanted[i])
                fail("wrong data: byte %zu of %zu is 0x%02x, not 0x%02x", at + i, length, found[i],
                     wanted[i]);
    }
}

void expect_status(const MPI_Status *status, int source, int tag, int length)
{
    int count, cancelled;
    MPI_Get_count(status, MPI_BYTE, &count);
    MPI_Test_cancelled(status, &cancelled);
    if (status->MPI_SOURCE != source || status->MPI_TAG != tag || count != length || cancelled)
        fail("status has source %d, tag %d, %d bytes, cancelled %d; wanted %d, %d, %d, 0",
             status->MPI_SOURCE, status->MPI_TAG, count, cancelled, source, tag, length);
}

static int front_guard(int length)
{
    return GUARD + length % 13;
}

static void expect_untouched(buffer held, int from, int to)
{
    for (int at = from; at < to; at++)
        if (held.bytes[at] != UNTOUCHED)
            fail("stray write at offset %d of a buffer of %d bytes", at, held.length);
}

buffer blank(int length)
{
    size_t whole = (size_t)front_guard(length) + (size_t)length + GUARD;
    uint8_t *base = memset(allocate(whole), UNTOUCHED, whole);
    return (buffer){base + front_guard(length), length};
}

buffer filled(int length, uint64_t seed)
{
    buffer made = blank(length);
    fill(made.bytes, (size_t)length, seed);
    return made;
}

void release(buffer held)
{
    expect_untouched(held, -front_guard(held.length), 0);
    expect_untouched(held, held.length, held.length + GUARD);
    free(held.bytes - front_guard(held.length));
}

void consume(buffer held, int length, uint64_t seed)
{
    expect_pattern(held.bytes, (size_t)length, seed);
    expect_untouched(held, length, held.length);
    release(held);
}

void exchange(MPI_Comm comm, int to, int from, int length, int number)
{
    int self;
    MPI_Status status;
    MPI_Comm_rank(comm, &self);
    buffer out = filled(length, seed_of(self, number)), in = blank(length + 7);
    MPI_Sendrecv(out.bytes, length, MPI_BYTE, to, number, in.bytes, in.length, MPI_BYTE, from,
                 number, comm, &status);
    expect_status(&status, from, number, length);
    consume(in, length, seed_of(from, number));
    consume(out, length, seed_of(self, number));
}
