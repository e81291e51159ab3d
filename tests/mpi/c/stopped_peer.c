/* Rank 1 stops itself while rank 0 sends it more than sockets hold. Usage: stopped_peer PID_FILE
 *
 * Whoever runs this must continue the process whose ID appears in the file. */
#include "check.h"

#include <signal.h>
#include <stdio.h>
#include <unistd.h>

enum { MESSAGES = 64, SMALL = 16 * KIB, LARGE = 8 * MIB };

static int length_of(int number)
{
    return number % 16 == 15 ? LARGE : SMALL;
}

static void stop(const char *pid_file)
{
    FILE *file = fopen(pid_file, "w");
    CHECK(file != NULL && fprintf(file, "%d\n", (int)getpid()) > 0 && fclose(file) == 0);
    raise(SIGSTOP);
}

int main(int argc, char **argv)
{
    buffer held[MESSAGES];
    MPI_Request requests[MESSAGES];
    CHECK(argc == 2);
    start(MPI_THREAD_SINGLE);
    CHECK(ranks == 2);
    for (int i = 0; i < MESSAGES; i++)
        held[i] = rank == 0 ? filled(length_of(i), seed_of(0, i)) : blank(length_of(i));
    exchange(WORLD, next, previous, MIB, MESSAGES);
    if (rank == 1)
        stop(argv[1]);
    while (access(argv[1], F_OK) != 0)
        usleep(1000);
    for (int i = 0; i < MESSAGES; i++) {
        if (rank == 0)
            MPI_Isend(held[i].bytes, held[i].length, MPI_BYTE, 1, i, WORLD, &requests[i]);
        else
            MPI_Irecv(held[i].bytes, held[i].length, MPI_BYTE, 0, i, WORLD, &requests[i]);
    }
    MPI_Waitall(MESSAGES, requests, MPI_STATUSES_IGNORE);
    for (int i = 0; i < MESSAGES; i++)
        consume(held[i], length_of(i), seed_of(0, i));
    return finish();
}
