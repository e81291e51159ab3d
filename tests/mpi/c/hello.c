/* The smallest useful job. Usage: hello [EXIT_STATUS] */
#include "check.h"

#include <stdlib.h>

int main(int argc, char **argv)
{
    start(MPI_THREAD_SINGLE);
    exchange(WORLD, next, previous, 8, 0);
    exchange(WORLD, next, previous, MIB, 1);
    finish();
    return argc > 1 ? atoi(argv[1]) : 0;
}
