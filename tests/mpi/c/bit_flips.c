/* Mixed traffic, while a thread in each rank flips 2,000 random bits a second in shared memory.
 *
 * Usage: bit_flips NAME SECONDS [REACH]
 *
 * NAME picks the segments: "intact", or "vader" to see what stock Open MPI does. REACH keeps the
 * flips to that many bytes at the start of each segment, where headers and cursors tend to be. */
#include "check.h"
#include "mappings.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <time.h>

enum { FLIPS_PER_SECOND = 2000, FLIPS_PER_SCAN = 100, WINDOW = 24 };

static const char *segment_name;
static size_t reach = SIZE_MAX;
static atomic_bool stop;
static long flips;

static double now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
}

static void *flip_bits(void *unused)
{
    static mapping segments[MAX_MAPPINGS];
    int count = 0;
    uint64_t state = seed_of(rank, 0);
    double started = now();
    for (long turn = 0; !stop; turn++) {
        while (now() < started + (double)turn / FLIPS_PER_SECOND)
            nanosleep(&(struct timespec){.tv_nsec = 200000}, NULL);
        if (turn % FLIPS_PER_SCAN == 0 || count == 0)
            count = find_mappings(segment_name, segments);
        if (count == 0)
            continue;
        /* By segment first, so that small ones get their share. */
        const mapping *target = &segments[random_next(&state) % (uint64_t)count];
        size_t length = target->length < reach ? target->length : reach;
        uint64_t bit = random_next(&state) % (length * 8);
        __atomic_fetch_xor(target->start + bit / 8, (uint8_t)(1 << bit % 8), __ATOMIC_RELAXED);
        flips++;
    }
    return unused;
}

static void exchange_a_window(int round)
{
    static const int limits[] = {16, 64, 256, KIB, 4 * KIB, 4 * KIB, 32 * KIB, 512 * KIB};
    buffer out[WINDOW], in[WINDOW];
    MPI_Request receives[WINDOW], sends[WINDOW];
    MPI_Status statuses[WINDOW];
    int shift = 1 + round % (ranks - 1);
    int to = (rank + shift) % ranks, from = (rank + ranks - shift) % ranks;
    uint64_t state = seed_of(0, round);

    for (int i = 0; i < WINDOW; i++) {
        int limit = limits[random_next(&state) % COUNT_OF(limits)];
        int length = (int)(random_next(&state) % (uint64_t)limit);
        in[i] = blank(length);
        out[i] = filled(length, seed_of(rank, round * WINDOW + i));
        (i % 5 ? MPI_Isend : MPI_Issend)(out[i].bytes, length, MPI_BYTE, to, i, WORLD, &sends[i]);
    }
    for (int i = 0; i < WINDOW; i++)
        MPI_Irecv(in[i].bytes, in[i].length, MPI_BYTE, from, i % 2 ? i : MPI_ANY_TAG, WORLD,
                  &receives[i]);
    MPI_Waitall(WINDOW, receives, statuses);
    MPI_Waitall(WINDOW, sends, MPI_STATUSES_IGNORE);
    for (int i = 0; i < WINDOW; i++) {
        expect_status(&statuses[i], from, i, in[i].length);
        consume(in[i], in[i].length, seed_of(from, round * WINDOW + i));
        release(out[i]);
    }
}

int main(int argc, char **argv)
{
    start(MPI_THREAD_FUNNELED);
    CHECK(argc >= 3 && ranks >= 2);
    segment_name = argv[1];
    if (argc > 3)
        reach = strtoul(argv[3], NULL, 10);
    CHECK(reach > 0);

    pthread_t flipper;
    CHECK(pthread_create(&flipper, NULL, flip_bits, NULL) == 0);
    double end = now() + atof(argv[2]);
    int rounds = 0;
    for (int more = 1; more; rounds++) {
        exchange_a_window(rounds);
        more = now() < end;
        MPI_Allreduce(MPI_IN_PLACE, &more, 1, MPI_INT, MPI_MAX, WORLD);
    }
    stop = true;
    CHECK(pthread_join(flipper, NULL) == 0);

    MPI_Allreduce(MPI_IN_PLACE, &flips, 1, MPI_LONG, MPI_SUM, WORLD);
    if (rank == 0)
        printf("flips: %ld\nmessages: %ld\n", flips, (long)rounds * WINDOW * ranks);
    return finish();
}
