/* Passes checked messages, large and small, round a ring, and reports the longest round.
 * Usage: stream ROUNDS [STOP_FILE]
 *
 * With a file, it goes on past ROUNDS until that file exists. If the variable STREAM_SMALL is set,
 * it leaves out the large messages. */
#include "check.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static const int lengths[] = {4 * MIB, 8, 20 * KIB};

int main(int argc, char **argv)
{
    CHECK(argc == 2 || argc == 3);
    int least = atoi(argv[1]), rounds = 0, done = 0;
    int first = getenv("STREAM_SMALL") != NULL ? 1 : 0;
    double longest = 0;
    start(MPI_THREAD_SINGLE);
    MPI_Barrier(WORLD);
    while (!done) {
        double began = MPI_Wtime();
        for (int i = first; i < COUNT_OF(lengths); i++)
            exchange(WORLD, next, previous, lengths[i], rounds % 10000 * COUNT_OF(lengths) + i);
        done = ++rounds >= least && (argc == 2 || access(argv[2], F_OK) == 0);
        MPI_Bcast(&done, 1, MPI_INT, 0, WORLD);
        double took = MPI_Wtime() - began;
        longest = took > longest ? took : longest;
    }
    if (rank == 0)
        printf("rounds: %d\nlongest round in ms: %.0f\n", rounds, longest * 1000);
    return finish();
}
