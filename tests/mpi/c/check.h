/* What the test programs share: start-up, checks, byte patterns and guarded buffers.
 *
 * The programs are plain MPI and know nothing of Intact. Most pass messages round a ring, so they
 * run on any number of ranks. */
#ifndef CHECK_H
#define CHECK_H

#include <mpi.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define KIB 1024
#define MIB (1024 * 1024)
#define COUNT_OF(array) ((int)(sizeof(array) / sizeof((array)[0])))
#define WORLD MPI_COMM_WORLD

/* The value of every byte that no receive should have written. */
#define UNTOUCHED 0xa5

#define CHECK(condition)                                                                           \
    ((condition) ? (void)0 : fail("%s:%d: %s is false", __FILE__, __LINE__, #condition))
#define RUN(function) (begin_case(#function), function(), MPI_Barrier(WORLD))

extern int rank, ranks, next, previous;

void start(int thread_level);
void begin_case(const char *name);
/* Finalizes MPI. Rank 0 prints "passed", which the Rust tests look for. */
int finish(void);
_Noreturn void fail(const char *format, ...) __attribute__((format(printf, 1, 2)));

void *allocate(size_t length);
uint64_t random_next(uint64_t *state);
void shuffle(int *values, int count, uint64_t seed);

/* Names the bytes of one message, so that no other message can stand in for it. */
uint64_t seed_of(int source, int number);
void fill(void *bytes, size_t length, uint64_t seed);
void expect_pattern(const void *bytes, size_t length, uint64_t seed);
void expect_status(const MPI_Status *status, int source, int tag, int length);

/* Bytes with a guard zone on each side, at an alignment that varies with the length. */
typedef struct {
    uint8_t *bytes;
    int length;
} buffer;

buffer blank(int length);
buffer filled(int length, uint64_t seed);
/* Checks that the buffer starts with `length` bytes of the pattern, and that the rest of it and
 * its guards are untouched. Then frees it. */
void consume(buffer held, int length, uint64_t seed);
/* Checks the guards alone, then frees the buffer. */
void release(buffer held);

/* Sends one checked message to `to` while receiving one from `from`. `number` is the tag. */
void exchange(MPI_Comm comm, int to, int from, int length, int number);

#endif
