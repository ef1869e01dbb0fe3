/* Each rank says where it is, then all add up their numbers again and again until a file named "stop" exists. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int main(int argc, char **argv) {
    int rank, stop = 0, sum = 0;
    char host[256], path[64];
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    gethostname(host, sizeof host);
    snprintf(path, sizeof path, "rank%d", rank);
    FILE *count = fopen(path, "a");
    for (int own = rank + 1; !stop; usleep(20000)) {
        MPI_Allreduce(&own, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
        fputc('\n', count);
        fflush(count);
        stop = access("stop", F_OK) == 0;
        MPI_Bcast(&stop, 1, MPI_INT, 0, MPI_COMM_WORLD);
    }
    printf("rank %d on %s (%s) sum %d %s\n", rank, host, getenv("RMGR_HOST"), sum, getenv("EXPORTED"));
    return MPI_Finalize();
}
