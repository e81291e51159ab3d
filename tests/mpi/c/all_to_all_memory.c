/* Every rank exchanges small and large messages with every other. Rank 0 then prints the most
 * shared memory that any has allocated in files whose names contain the argument. */
#include "check.h"

#include <dirent.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

static long allocated_bytes(const char *name)
{
    long bytes = 0;
    DIR *descriptors = opendir("/proc/self/fd");
    CHECK(descriptors != NULL);
    for (struct dirent *entry; (entry = readdir(descriptors));) {
        char path[256] = "";
        struct stat file;
        if (readlinkat(dirfd(descriptors), entry->d_name, path, sizeof path - 1) < 0 ||
            strncmp(path, "/memfd:", 7) != 0 || !strstr(path, name))
            continue;
        CHECK(fstatat(dirfd(descriptors), entry->d_name, &file, 0) == 0);
        bytes += file.st_blocks * 512;
    }
    closedir(descriptors);
    return bytes;
}

/* All are under way at once. */
static void all_to_all(int length)
{
    buffer out = filled(length, seed_of(rank, length)), in[ranks];
    MPI_Request requests[2 * ranks];
    for (int peer = 0; peer < ranks; peer++) {
        in[peer] = blank(length);
        MPI_Irecv(in[peer].bytes, length, MPI_BYTE, peer, 0, WORLD, &requests[peer]);
        MPI_Isend(out.bytes, length, MPI_BYTE, peer, 0, WORLD, &requests[ranks + peer]);
    }
    MPI_Waitall(2 * ranks, requests, MPI_STATUSES_IGNORE);
    for (int peer = 0; peer < ranks; peer++)
        consume(in[peer], length, seed_of(peer, length));
    release(out);
}

int main(int argc, char **argv)
{
    start(MPI_THREAD_SINGLE);
    CHECK(argc == 2);
    all_to_all(8);
    all_to_all(4000);
    all_to_all(128 * KIB);
    long own = allocated_bytes(argv[1]), most, least;
    MPI_Reduce(&own, &most, 1, MPI_LONG, MPI_MAX, 0, WORLD);
    MPI_Reduce(&own, &least, 1, MPI_LONG, MPI_MIN, 0, WORLD);
    if (rank == 0)
        printf("most bytes: %ld\nleast bytes: %ld\n", most, least);
    return finish();
}
