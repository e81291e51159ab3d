/* Loads a library whose constructor starts MPI, and so does that under the loader's lock.
 * Usage: loader LIBRARY, which is this file built with -DAS_LIBRARY. */
#include "check.h"

#include <dlfcn.h>

#ifdef AS_LIBRARY
__attribute__((constructor)) static void start_on_load(void)
{
    MPI_Init(NULL, NULL);
}
#else
int main(int argc, char **argv)
{
    if (argc != 2 || dlopen(argv[1], RTLD_NOW) == NULL)
        return 1;
    MPI_Comm_rank(WORLD, &rank);
    exchange(WORLD, 1 - rank, 1 - rank, MIB, 0);
    return finish();
}
#endif
