/* The last rank sends one message to rank 0 and finalizes at once. Nothing else is sent.
 * Usage: last_words LENGTH */
#include "check.h"

#include <stdio.h>
#include <stdlib.h>

int main(int argc, char **argv)
{
    start(MPI_THREAD_SINGLE);
    CHECK(argc == 2 && ranks >= 2);
    int length = atoi(argv[1]);
    if (rank == ranks - 1) {
        buffer out = filled(length, seed_of(rank, 0));
        MPI_Send(out.bytes, length, MPI_BYTE, 0, 0, WORLD);
        release(out);
    } else if (rank == 0) {
        buffer in = blank(length);
        MPI_Recv(in.bytes, length, MPI_BYTE, ranks - 1, 0, WORLD, MPI_STATUS_IGNORE);
        consume(in, length, seed_of(ranks - 1, 0));
    }
    MPI_Finalize();
    if (rank == 0)
        puts("passed");
    return 0;
}
