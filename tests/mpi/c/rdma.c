/* Large messages from rank 0 to rank 1, in the situations that trouble RDMA. Usage:
 *
 *   rdma repeat COUNT LENGTH    COUNT messages between one pair of buffers
 *   rdma remap                  the buffers are unmapped and mapped again between messages
 *   rdma denied RANK...         these ranks may not call process_vm_readv or process_vm_writev
 *   rdma during COMMAND...      rank 1 runs each command in the middle of a message of its own
 */
#include "check.h"

#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>

static uint8_t *map_at(void *address, int length)
{
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | (address ? MAP_FIXED_NOREPLACE : 0);
    void *mapped = mmap(address, (size_t)length, PROT_READ | PROT_WRITE, flags, -1, 0);
    CHECK(mapped != MAP_FAILED && (!address || mapped == address));
    return mapped;
}

/* `command` runs once the first bytes have arrived, and the last have not. */
static void transfer(uint8_t *bytes, int length, int number, const char *command)
{
    if (rank == 0) {
        fill(bytes, (size_t)length, seed_of(0, number));
        MPI_Send(bytes, length, MPI_BYTE, 1, 0, WORLD);
        return;
    }
    MPI_Request receive;
    memset(bytes, UNTOUCHED, (size_t)length);
    uint64_t untouched = *(volatile uint64_t *)bytes;
    MPI_Irecv(bytes, length, MPI_BYTE, 0, 0, WORLD, &receive);
    if (command) {
        int done = 0;
        while (!done && *(volatile uint64_t *)bytes == untouched)
            MPI_Test(&receive, &done, MPI_STATUS_IGNORE);
        CHECK(!done);
        CHECK(system(command) == 0);
    }
    MPI_Wait(&receive, MPI_STATUS_IGNORE);
    expect_pattern(bytes, (size_t)length, seed_of(0, number));
}

static void repeat(int count, int length)
{
    uint8_t *bytes = map_at(NULL, length);
    for (int i = 0; i < count; i++)
        transfer(bytes, length, i, NULL);
}

static void remap(void)
{
    uint8_t *bytes = map_at(NULL, MIB);
    for (int i = 0; i < 3; i++) {
        transfer(bytes, MIB, i, NULL);
        CHECK(munmap(bytes, MIB) == 0);
        map_at(bytes, MIB);
    }
}

static void deny_single_copy(void)
{
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_readv, 2, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_process_vm_writev, 1, 0),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
    };
    struct sock_fprog filter = {COUNT_OF(rules), rules};
    CHECK(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0);
    CHECK(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter) == 0);
}

int main(int argc, char **argv)
{
    start(MPI_THREAD_SINGLE);
    CHECK(argc >= 2 && ranks == 2);
    if (strcmp(argv[1], "repeat") == 0 && argc == 4) {
        repeat(atoi(argv[2]), atoi(argv[3]));
    } else if (strcmp(argv[1], "remap") == 0) {
        remap();
    } else if (strcmp(argv[1], "denied") == 0) {
        for (int i = 2; i < argc; i++)
            if (atoi(argv[i]) == rank)
                deny_single_copy();
        MPI_Barrier(WORLD);
        repeat(3, MIB);
    } else {
        CHECK(strcmp(argv[1], "during") == 0);
        uint8_t *bytes = map_at(NULL, 24 * MIB);
        for (int i = 2; i < argc; i++)
            transfer(bytes, 24 * MIB, i, argv[i]);
    }
    return finish();
}
