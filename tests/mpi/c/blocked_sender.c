/* Rank 0 sends, then blocks on a pipe until rank 1 has the message. A damaged frame must therefore
 * be resent while its sender is outside MPI. Usage: blocked_sender FIFO_PATH ROUNDS */
#include "check.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <unistd.h>

int main(int argc, char **argv)
{
    start(MPI_THREAD_SINGLE);
    CHECK(argc == 3 && ranks == 2);
    if (rank == 0)
        CHECK(mkfifo(argv[1], 0600) == 0);
    MPI_Barrier(WORLD);
    int fifo = open(argv[1], rank == 0 ? O_RDONLY : O_WRONLY);
    CHECK(fifo >= 0);

    for (int round = 0; round < atoi(argv[2]); round++) {
        char token = 0;
        int length = round % 2 ? 8 : 2000;
        if (rank == 0) {
            buffer out = filled(length, seed_of(0, round));
            MPI_Send(out.bytes, length, MPI_BYTE, 1, round, WORLD);
            fill(out.bytes, (size_t)length, 0);
            CHECK(read(fifo, &token, 1) == 1);
            release(out);
        } else {
            buffer in = blank(length);
            MPI_Recv(in.bytes, length, MPI_BYTE, 0, round, WORLD, MPI_STATUS_IGNORE);
            consume(in, length, seed_of(0, round));
            CHECK(write(fifo, &token, 1) == 1);
        }
    }
    close(fifo);
    return finish();
}
