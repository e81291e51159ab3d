/* The job of `intact doctor`: two ranks swap messages, and compare every byte with what was sent. */
#include <mpi.h>
#include <stdio.h>
#include <string.h>

enum { ROUNDS = 100, LARGEST = 256 * 1024 };

static unsigned char sent[LARGEST], received[LARGEST], expected[LARGEST];

static void fill(unsigned char *bytes, int length, unsigned seed)
{
    for (int i = 0; i < length; i++) {
        seed = seed * 1664525u + 1013904223u;
        bytes[i] = (unsigned char)(seed >> 24);
    }
}

int main(void)
{
    static const int lengths[] = {8, 1000, 20000, LARGEST};
    int rank;
    MPI_Init(NULL, NULL);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    int peer = 1 - rank;
    for (int round = 0; round < ROUNDS; round++) {
        int length = lengths[round % (int)(sizeof lengths / sizeof lengths[0])];
        fill(sent, length, (unsigned)(2 * round + rank));
        fill(expected, length, (unsigned)(2 * round + peer));
        MPI_Sendrecv(sent, length, MPI_BYTE, peer, round, received, length, MPI_BYTE, peer, round,
                     MPI_COMM_WORLD, MPI_STATUS_IGNORE);
        if (memcmp(received, expected, (size_t)length) != 0) {
            fprintf(stderr, "intact: damaged bytes reached rank %d\n", rank);
            MPI_Abort(MPI_COMM_WORLD, 1);
        }
    }
    return MPI_Finalize();
}
