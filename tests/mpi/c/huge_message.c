/* One message of over 4 GiB, from rank 0 to rank 1.
 *
 * The send buffer is one piece of memory mapped over and over, so it costs little. The piece's
 * length does not divide 4 GiB, and the first and last pieces have bytes of their own, so an offset
 * or a length that wraps at 32 bits shows. */
#define _GNU_SOURCE
#include "check.h"

#include <sys/mman.h>
#include <unistd.h>

enum { PIECE = 63 * MIB, PIECES = 67, KINDS = 3 };

static int kind_of(int piece)
{
    return piece == 0 ? 0 : piece < PIECES - 1 ? 1 : 2;
}

static uint8_t *map_pieces(void)
{
    int file = memfd_create("pieces", 0);
    CHECK(file >= 0 && ftruncate(file, (off_t)KINDS * PIECE) == 0);
    uint8_t *bytes =
        mmap(NULL, (size_t)PIECES * PIECE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(bytes != MAP_FAILED);
    for (int piece = 0; piece < PIECES; piece++)
        CHECK(mmap(bytes + (size_t)piece * PIECE, PIECE, PROT_READ | PROT_WRITE,
                   MAP_SHARED | MAP_FIXED | MAP_POPULATE, file,
                   (off_t)kind_of(piece) * PIECE) != MAP_FAILED);
    close(file);
    return bytes;
}

static void expect_count(const MPI_Status *status)
{
    MPI_Count length;
    MPI_Get_elements_x(status, MPI_BYTE, &length);
    CHECK(length == (MPI_Count)PIECES * PIECE && length > (MPI_Count)1 << 32);
}

int main(void)
{
    start(MPI_THREAD_SINGLE);
    CHECK(ranks == 2);
    const int doubles = PIECE / 8 * PIECES;
    if (rank == 0) {
        const int samples[KINDS] = {0, 1, PIECES - 1};
        uint8_t *bytes = map_pieces();
        for (int kind = 0; kind < KINDS; kind++)
            fill(bytes + (size_t)samples[kind] * PIECE, PIECE, seed_of(0, kind));
        MPI_Send(bytes, doubles, MPI_DOUBLE, 1, 0, WORLD);
    } else {
        MPI_Status status;
        uint8_t *bytes = allocate((size_t)PIECES * PIECE);
        MPI_Probe(0, 0, WORLD, &status);
        expect_count(&status);
        MPI_Recv(bytes, doubles, MPI_DOUBLE, 0, 0, WORLD, &status);
        expect_count(&status);
        for (int piece = 0; piece < PIECES; piece++)
            expect_pattern(bytes + (size_t)piece * PIECE, PIECE, seed_of(0, kind_of(piece)));
    }
    return finish();
}
