/* Each rank says where it is, then all add up their numbers again and again until a file named "stop" exists. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

/* MPICH before 4.2 hangs in MPI_Finalize over UCX's TCP if one rank gets through it before another has begun it: the
   first stops answering, and the second waits for an answer. So each rank leaves all others something to confirm, and
   then lets them all get out of MPI before it asks for that. */
static void leave_together(int rank) {
    int size, token;
    char path[64];
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    for (int step = 1; step < size; step++)
        MPI_Sendrecv(&rank, 1, MPI_INT, (rank + step) % size, 0, &token, 1, MPI_INT, (rank + size - step) % size, 0,
                     MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    snprintf(path, sizeof path, "left%d", rank);
    fclose(fopen(path, "w"));
    for (int other = 0; other < size; other++) {
        snprintf(path, sizeof path, "left%d", other);
        while (access(path, F_OK)) usleep(5000);
    }
}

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
    leave_together(rank);
    return MPI_Finalize();
}
