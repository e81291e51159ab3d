/* Two-rank jobs that are meant to go wrong. Usage: failures SCENARIO
 *
 * Its own messages say "process", so that only the library's can satisfy a search for "rank". */
#include "check.h"
#include "mappings.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/resource.h>

enum { EXIT_AFTER_ERROR = 42 };

static const char *scenario;

static bool is(const char *name)
{
    return strcmp(scenario, name) == 0;
}

static void expect_error(int code)
{
    char text[MPI_MAX_ERROR_STRING];
    int length;
    CHECK(code != MPI_SUCCESS);
    MPI_Error_string(code, text, &length);
    printf("error returned to process %d: %s\n", rank, text);
}

/* Run with every frame damaged or lost. */
static int hopeless_link(void)
{
    int value = 7;
    if (!is("link-fatal"))
        MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    expect_error(rank == 0 ? MPI_Ssend(&value, 1, MPI_INT, 1, 0, WORLD)
                           : MPI_Recv(&value, 1, MPI_INT, 0, 0, WORLD, MPI_STATUS_IGNORE));
    if (is("link-finalize"))
        MPI_Finalize();
    return EXIT_AFTER_ERROR;
}

/* Rank 1 is killed while rank 0 waits on it. */
static int killed_peer(void)
{
    buffer held = blank(MIB);
    MPI_Comm_set_errhandler(WORLD, MPI_ERRORS_RETURN);
    exchange(WORLD, next, previous, MIB, 0);
    if (rank == 1) {
        MPI_Probe(0, 1, WORLD, MPI_STATUS_IGNORE);
        raise(SIGKILL);
    }
    if (is("killed-sender")) {
        MPI_Send(NULL, 0, MPI_BYTE, 1, 1, WORLD);
        expect_error(MPI_Recv(held.bytes, MIB, MPI_BYTE, 1, 1, WORLD, MPI_STATUS_IGNORE));
    } else {
        expect_error(MPI_Ssend(held.bytes, MIB, MPI_BYTE, 1, 1, WORLD));
    }
    consume(held, 0, 0);
    return EXIT_AFTER_ERROR;
}

static int all_killed(void)
{
    static mapping segments[MAX_MAPPINGS];
    exchange(WORLD, next, previous, MIB, 0);
    int count = find_mappings("intact", segments);
    for (int i = 0; i < count; i++)
        printf("segment: %s\n", segments[i].path);
    MPI_Barrier(WORLD);
    return raise(SIGKILL);
}

/* A file size limit stands in for a full /dev/shm, which only root could arrange. A full file
 * system raises no signal, so the limit's own is ignored. */
static void limit_shared_memory(void)
{
    signal(SIGXFSZ, SIG_IGN);
    CHECK(setrlimit(RLIMIT_FSIZE, &(struct rlimit){64 * KIB, 64 * KIB}) == 0);
}

int main(int argc, char **argv)
{
    CHECK(argc == 2);
    scenario = argv[1];
    if (is("little-memory"))
        limit_shared_memory();
    start(MPI_THREAD_SINGLE);
    CHECK(ranks == 2);

    if (is("link-fatal") || is("link-return") || is("link-finalize"))
        return hopeless_link();
    if (is("killed-sender") || is("killed-receiver"))
        return killed_peer();
    if (is("all-killed"))
        return all_killed();
    CHECK(is("little-memory"));
    exchange(WORLD, next, previous, 4 * MIB, 0);
    return finish();
}
