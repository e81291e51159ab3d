/* MPI Sessions, which need Open MPI 5. A session opens and lists its processes, but a communicator
 * made from its group is refused with an error that the program can handle.
 *
 * With the argument `alone`, MPI_Init is never called. With `before`, it follows the session. */
#include "check.h"

#include <stdio.h>
#include <string.h>

static void use_session(void)
{
    MPI_Session session;
    MPI_Group group;
    CHECK(MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_RETURN, &session) == MPI_SUCCESS);
    CHECK(MPI_Group_from_session_pset(session, "mpi://WORLD", &group) == MPI_SUCCESS);
    MPI_Group_rank(group, &rank);
    MPI_Group_size(group, &ranks);
    CHECK(ranks > 1);

    MPI_Comm comm;
    int error = MPI_Comm_create_from_group(group, "test", MPI_INFO_NULL, MPI_ERRORS_RETURN, &comm);
    CHECK(error == MPI_ERR_UNSUPPORTED_OPERATION);
    CHECK(comm == MPI_COMM_NULL);

    MPI_Group_free(&group);
    CHECK(MPI_Session_finalize(&session) == MPI_SUCCESS);
}

static void world_still_works(void)
{
    for (int number = 0; number < 1000; number++)
        exchange(WORLD, next, previous, 37 * number, number);
}

int main(int count, char **arguments)
{
    if (count > 1 && strcmp(arguments[1], "alone") == 0) {
        use_session();
        if (rank == 0)
            puts("passed");
        return 0;
    }
    if (count > 1 && strcmp(arguments[1], "before") == 0)
        use_session();
    start(MPI_THREAD_SINGLE);
    RUN(use_session);
    RUN(world_still_works);
    return finish();
}
