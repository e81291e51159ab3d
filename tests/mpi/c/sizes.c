/* Every small length, and lengths either side of each likely threshold, up to 64 MiB. */
#include "check.h"

static void every_small_length(void)
{
    for (int length = 0; length <= 1100; length++)
        exchange(WORLD, next, previous, length, length);
}

/* A limit may count a header or not, so step back by likely header sizes too. */
static void around_thresholds(void)
{
    static const int steps[] = {-65, -64, -63, -49, -48, -47, -33, -32, -31, -1, 0, 1};
    for (int power = 2 * KIB; power <= 256 * KIB; power *= 2)
        for (int i = 0; i < COUNT_OF(steps); i++) {
            exchange(WORLD, next, previous, power + steps[i], i);
            exchange(WORLD, previous, next, power + power / 2 + steps[i], i);
        }
}

static void large(void)
{
    static const int lengths[] = {MIB - 1, MIB, MIB + 1, 4 * MIB + 3, 16 * MIB - 1, 64 * MIB};
    for (int i = 0; i < COUNT_OF(lengths); i++)
        exchange(WORLD, next, previous, lengths[i], i);
}

int main(void)
{
    start(MPI_THREAD_SINGLE);
    RUN(every_small_length);
    RUN(around_thresholds);
    RUN(large);
    return finish();
}
