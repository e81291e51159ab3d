/* The MPI program of `intact check`: traffic between every two hosts, on every rail in turn.
 * Usage: check-traffic COMPONENT SECONDS
 *
 * Rank 0 prints "started HOSTS RANKS", then every rank's records, then "finished". */
#include <dlfcn.h>
#include <limits.h>
#include <mpi.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { LONGEST = 1 << 20, SHIFTS = 4093, NAME_BYTES = 72, ANY_RAIL = -1 };

/* With fewer, a slow cluster could show damage and too few clean bytes to place it. */
enum { FEWEST_ROUNDS = 8 };

/* Rendezvous, eager and tiny messages take different paths through a transport. */
static const int lengths[] = {LONGEST, 3000, 16};

static int (*pin_rail)(int rank, int rail);
static void (*route_totals)(void (*take)(const char *lines, size_t length));

static int rank, ranks;
/* The same on every rank. Each message is another stretch of it. */
static uint8_t noise[LONGEST + SHIFTS];

static struct member {
    char host[NAME_BYTES];
    int rank;
} *members; /* sorted by host */
static int *first_on; /* each host's first place in `members`, and then their end */
static int hosts;

static _Noreturn void give_up(const char *why)
{
    fprintf(stderr, "intact: rank %d: %s\n", rank, why);
    MPI_Abort(MPI_COMM_WORLD, 1);
    exit(1);
}

static void *allocate(size_t count, size_t size)
{
    void *memory = calloc(count + 1, size);
    if (memory == NULL) {
        give_up("out of memory");
    }
    return memory;
}

static void find_component(const char *path)
{
    void *component = dlopen(path, RTLD_NOW | RTLD_NOLOAD);
    if (component != NULL) {
        pin_rail = dlsym(component, "mca_pml_intact_pin_rail");
        route_totals = dlsym(component, "mca_pml_intact_route_totals");
    }
    if (pin_rail == NULL || route_totals == NULL || pin_rail(rank, ANY_RAIL) < 0) {
        give_up("Open MPI did not load this command's component. Is another build of Intact on "
                "mca_base_component_path?");
    }
}

static int by_host_and_rank(const void *left, const void *right)
{
    const struct member *a = left, *b = right;
    int order = strcmp(a->host, b->host);
    return order != 0 ? order : a->rank - b->rank;
}

/* Returns this rank's place in `members`. */
static int meet(void)
{
    struct member own = {.rank = rank};
    gethostname(own.host, sizeof own.host - 1);
    members = allocate((size_t)ranks, sizeof own);
    first_on = allocate((size_t)ranks, sizeof *first_on);
    MPI_Allgather(&own, sizeof own, MPI_BYTE, members, sizeof own, MPI_BYTE, MPI_COMM_WORLD);
    qsort(members, (size_t)ranks, sizeof own, by_host_and_rank);
    int own_place = 0;
    for (int place = 0; place < ranks; place++) {
        if (place == 0 || strcmp(members[place].host, members[place - 1].host) != 0) {
            first_on[hosts++] = place;
        }
        own_place = members[place].rank == rank ? place : own_place;
    }
    first_on[hosts] = ranks;
    return own_place;
}

static int ranks_on(int host)
{
    return first_on[host + 1] - first_on[host];
}

/* The nth rank of a host, if it has so many. */
static int nth_on(int host, int nth)
{
    return nth < ranks_on(host) ? members[first_on[host] + nth].rank : MPI_PROC_NULL;
}

/* The send is synchronous, so that its resends too are over before the rail changes. */
static void pass(int to, int from, int length, const uint8_t *bytes)
{
    static uint8_t received[LONGEST];
    MPI_Request receive;
    MPI_Irecv(received, length, MPI_BYTE, from, 0, MPI_COMM_WORLD, &receive);
    MPI_Ssend(bytes, length, MPI_BYTE, to, 0, MPI_COMM_WORLD);
    MPI_Wait(&receive, MPI_STATUS_IGNORE);
    if (from != MPI_PROC_NULL && memcmp(received, bytes, (size_t)length) != 0) {
        fprintf(stderr, "intact: rank %d got wrong bytes from rank %d\n", rank, from);
        give_up("they passed the CRC, so suspect the memory of these two hosts");
    }
}

/* Sends to one rank by each rail in turn, while another does the same to this one. */
static void try_rails(int to, int from, unsigned round)
{
    int rails_out = to == MPI_PROC_NULL ? 0 : pin_rail(to, ANY_RAIL), rails_in = 0;
    MPI_Sendrecv(&rails_out, 1, MPI_INT, to, 0, &rails_in, 1, MPI_INT, from, 0, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);
    for (int rail = 0; rail < rails_out || rail < rails_in; rail++) {
        if (rail < rails_out) {
            pin_rail(to, rail);
        }
        for (size_t i = 0; i < sizeof lengths / sizeof *lengths; i++) {
            pass(rail < rails_out ? to : MPI_PROC_NULL, rail < rails_in ? from : MPI_PROC_NULL,
                 lengths[i], noise + (round * 61 + (unsigned)rail * 7 + i) % SHIFTS);
        }
    }
    if (to != MPI_PROC_NULL) {
        pin_rail(to, ANY_RAIL);
    }
}

/* Round a ring within the host, and then to each other host, from nth rank to nth rank. */
static void sweep(int host, int nth, unsigned round)
{
    int local = ranks_on(host);
    if (local > 1) {
        try_rails(nth_on(host, (nth + 1) % local), nth_on(host, (nth + local - 1) % local), round);
    }
    for (int step = 1; step < hosts; step++) {
        try_rails(nth_on((host + step) % hosts, nth), nth_on((host + hosts - step) % hosts, nth),
                  round);
    }
}

static void hand_in(const char *lines, size_t length)
{
    if (rank == 0) {
        fwrite(lines, 1, length, stdout);
    } else if (length > INT_MAX) {
        give_up("its records are too long");
    } else {
        MPI_Ssend(lines, (int)length, MPI_CHAR, 0, 1, MPI_COMM_WORLD);
    }
}

static void print_records_of(int source)
{
    MPI_Status status;
    int length;
    MPI_Probe(source, 1, MPI_COMM_WORLD, &status);
    MPI_Get_count(&status, MPI_CHAR, &length);
    char *lines = allocate((size_t)length, 1);
    MPI_Recv(lines, length, MPI_CHAR, source, 1, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    fwrite(lines, 1, (size_t)length, stdout);
    free(lines);
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    if (argc != 3) {
        give_up("this program is for `intact check` to start");
    }
    if (ranks < 2) {
        fputs("intact: a check takes at least two ranks. Start it as a job, such as "
              "`mpirun -n 8 intact check` or `srun --mpi=pmix -N 4 intact check`\n",
              stderr);
        MPI_Finalize();
        return 1;
    }
    find_component(argv[1]);
    uint64_t state = 1;
    for (size_t i = 0; i < sizeof noise; i++) {
        state = state * 6364136223846793005u + 1442695040888963407u;
        noise[i] = (uint8_t)(state >> 56);
    }
    int place = meet(), host = 0;
    while (first_on[host + 1] <= place) {
        host++;
    }
    if (rank == 0) {
        printf("started %d %d\n", hosts, ranks);
        fflush(stdout);
    }

    double end = MPI_Wtime() + atof(argv[2]);
    int goes_on = 1;
    for (unsigned round = 0; goes_on; round++) {
        sweep(host, place - first_on[host], round);
        goes_on = round + 1 < FEWEST_ROUNDS || MPI_Wtime() < end;
        MPI_Allreduce(MPI_IN_PLACE, &goes_on, 1, MPI_INT, MPI_MIN, MPI_COMM_WORLD);
    }

    route_totals(hand_in);
    if (rank == 0) {
        for (int source = 1; source < ranks; source++) {
            print_records_of(source);
        }
        puts("finished");
        fflush(stdout);
    }
    MPI_Finalize();
    return 0;
}
