/* Jobs that meet while they run. The first job spawns the others from the same program.
 *
 * Usage: other_jobs spawn | stay_connected | connect | reconnect | die_reconnected */
#include "check.h"

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { CHILDREN = 2, ROUNDS = 3 };

static char *program;

/* Every process of each side trades messages with every one of the other, then they merge. */
static void talk(MPI_Comm inter, bool high)
{
    static const int lengths[] = {0, 8, 3 * KIB, 70 * KIB, 300 * KIB};
    int remotes, self, size, sum;
    MPI_Comm merged;
    MPI_Comm_remote_size(inter, &remotes);
    for (int remote = 0; remote < remotes; remote++)
        for (int i = 0; i < 4 * COUNT_OF(lengths); i++)
            exchange(inter, remote, remote, lengths[i % COUNT_OF(lengths)], i);
    MPI_Intercomm_merge(inter, high, &merged);
    MPI_Comm_rank(merged, &self);
    MPI_Comm_size(merged, &size);
    MPI_Allreduce(&self, &sum, 1, MPI_INT, MPI_SUM, merged);
    CHECK(sum == size * (size - 1) / 2);
    MPI_Comm_free(&merged);
}

static MPI_Comm spawn(char *role, char *port)
{
    MPI_Comm children;
    MPI_Comm_spawn(program, (char *[]){role, port, NULL}, CHILDREN, MPI_INFO_NULL, 0, WORLD,
                   &children, MPI_ERRCODES_IGNORE);
    return children;
}

/* A wildcard receive that waits while the children end must not take their end for a failure. */
static void outlive(MPI_Comm children)
{
    MPI_Request receive;
    int pids[CHILDREN], from = -1, done;
    MPI_Allgather(NULL, 0, MPI_INT, pids, 1, MPI_INT, children);
    MPI_Irecv(&from, 1, MPI_INT, MPI_ANY_SOURCE, 0, WORLD, &receive);
    MPI_Comm_disconnect(&children);
    for (int i = 0; i < CHILDREN; i++)
        while (kill(pids[i], 0) == 0 || errno != ESRCH) {
            MPI_Test(&receive, &done, MPI_STATUS_IGNORE);
            usleep(1000);
        }
    /* Long enough for a transport to notice. */
    for (int i = 0; i < 400; i++) {
        MPI_Test(&receive, &done, MPI_STATUS_IGNORE);
        CHECK(!done);
        usleep(1000);
    }
    MPI_Barrier(WORLD);
    MPI_Send(&rank, 1, MPI_INT, next, 0, WORLD);
    MPI_Wait(&receive, MPI_STATUS_IGNORE);
    CHECK(from == previous);
    MPI_Barrier(WORLD);
}

static void meet_at(char *port, bool accepts, int times)
{
    for (int i = 0; i < times; i++) {
        MPI_Comm other;
        (accepts ? MPI_Comm_accept : MPI_Comm_connect)(port, MPI_INFO_NULL, 0, WORLD, &other);
        talk(other, accepts);
        MPI_Comm_disconnect(&other);
    }
}

/* Disconnecting excused the other job's end, and connecting again must undo that. */
static void die_reconnected(char *port, bool survives)
{
    MPI_Comm other;
    meet_at(port, survives, 1);
    (survives ? MPI_Comm_accept : MPI_Comm_connect)(port, MPI_INFO_NULL, 0, WORLD, &other);
    MPI_Comm_set_errhandler(other, MPI_ERRORS_RETURN);
    MPI_Barrier(other);
    if (!survives)
        raise(SIGKILL);
    CHECK(MPI_Recv(NULL, 0, MPI_BYTE, MPI_ANY_SOURCE, 0, other, MPI_STATUS_IGNORE) != MPI_SUCCESS);
    puts("error returned");
    _Exit(0);
}

static void as_first_job(char *role)
{
    char port[MPI_MAX_PORT_NAME] = "";
    if (strcmp(role, "spawn") == 0) {
        for (int round = 0; round < ROUNDS; round++) {
            MPI_Comm children = spawn(role, NULL);
            talk(children, false);
            outlive(children);
        }
    } else if (strcmp(role, "stay_connected") == 0) {
        talk(spawn(role, NULL), false);
    } else {
        if (rank == 0)
            MPI_Open_port(MPI_INFO_NULL, port);
        MPI_Comm first = spawn(role, port);
        MPI_Comm_disconnect(&first);
        if (strcmp(role, "reconnect") == 0) {
            meet_at(port, true, ROUNDS);
        } else if (strcmp(role, "die_reconnected") == 0) {
            die_reconnected(port, true);
        } else {
            /* The two jobs that meet here have never heard of each other. */
            MPI_Comm second = spawn("accept", port);
            MPI_Comm_disconnect(&second);
        }
    }
}

static void as_child(MPI_Comm parent, char *role, char *port)
{
    if (port != NULL) {
        MPI_Comm_disconnect(&parent);
        if (strcmp(role, "die_reconnected") == 0)
            die_reconnected(port, false);
        meet_at(port, strcmp(role, "accept") == 0, strcmp(role, "reconnect") == 0 ? ROUNDS : 1);
        return;
    }
    talk(parent, true);
    if (strcmp(role, "spawn") == 0) {
        int pid = getpid();
        MPI_Allgather(&pid, 1, MPI_INT, NULL, 0, MPI_INT, parent);
        MPI_Comm_disconnect(&parent);
    }
}

int main(int argc, char **argv)
{
    MPI_Comm parent;
    start(MPI_THREAD_SINGLE);
    CHECK(argc >= 2);
    program = argv[0];
    MPI_Comm_get_parent(&parent);
    if (parent == MPI_COMM_NULL) {
        as_first_job(argv[1]);
        return finish();
    }
    as_child(parent, argv[1], argv[2]);
    MPI_Finalize();
    return 0;
}
