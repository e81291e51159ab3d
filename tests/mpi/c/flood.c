/* Rank 0 makes blocking sends of 1 KiB while rank 1 only probes another tag. Then all must arrive
 * in order. Prints how far each rank's peak memory grew. Usage: flood MESSAGES PROBE_SECONDS */
#include "check.h"

#include <stdio.h>
#include <stdlib.h>

enum { FLOOD_TAG, OTHER_TAG };

static long status_kib(const char *format)
{
    FILE *status = fopen("/proc/self/status", "r");
    CHECK(status != NULL);
    long kib = -1;
    for (char line[256]; kib < 0 && fgets(line, sizeof line, status);)
        sscanf(line, format, &kib);
    fclose(status);
    CHECK(kib >= 0);
    return kib;
}

int main(int argc, char **argv)
{
    start(MPI_THREAD_SINGLE);
    CHECK(argc == 3 && ranks == 2);
    int messages = atoi(argv[1]);
    long before = status_kib("VmRSS: %ld");
    uint8_t bytes[KIB];

    if (rank == 0) {
        for (int i = 0; i < messages; i++) {
            fill(bytes, KIB, seed_of(0, i));
            MPI_Send(bytes, KIB, MPI_BYTE, 1, FLOOD_TAG, WORLD);
        }
    } else {
        for (double end = MPI_Wtime() + atof(argv[2]); MPI_Wtime() < end;) {
            int found;
            MPI_Iprobe(0, OTHER_TAG, WORLD, &found, MPI_STATUS_IGNORE);
            CHECK(!found);
        }
        for (int i = 0; i < messages; i++) {
            MPI_Status status;
            MPI_Recv(bytes, KIB, MPI_BYTE, 0, FLOOD_TAG, WORLD, &status);
            expect_status(&status, 0, FLOOD_TAG, KIB);
            expect_pattern(bytes, KIB, seed_of(0, i));
        }
    }
    printf("%s growth in KiB: %ld\n", rank == 0 ? "sender" : "receiver",
           status_kib("VmHWM: %ld") - before);
    return finish();
}
