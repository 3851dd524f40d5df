/* Ranks that take 3 s to save. usage: solver [SIGNAL [STATUS]]
 * On the signal they agree on a step and save it. With a STATUS they then exit. They end at step
 * 400, once $OUTSIDE/may-finish exists. Rank 0 appends each step that it takes to $OUTSIDE/steps. */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static volatile sig_atomic_t asked;
static void note(int number) { asked = 1; }

static void write_pair(const char *name, const char *mode, long step, unsigned long value) {
    FILE *file = fopen(name, mode);
    fprintf(file, "%ld %lu\n", step, value);
    fclose(file);
}

int main(int argc, char **argv) {
    int rank;
    long step = 0;
    unsigned long value, sum = 0;
    char own[32], steps[4096], gate[4096];
    signal(argc > 1 ? atoi(argv[1]) : SIGUSR1, note);
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    snprintf(own, sizeof own, "rank%d", rank);
    snprintf(steps, sizeof steps, "%s/steps", getenv("OUTSIDE"));
    snprintf(gate, sizeof gate, "%s/may-finish", getenv("OUTSIDE"));
    value = rank + 1;
    FILE *saved = fopen(own, "r");
    if (saved && fscanf(saved, "%ld %lu", &step, &value) != 2) return 1;

    for (;;) {
        int wish[2] = {asked, step == 400 && !access(gate, F_OK)};
        MPI_Allreduce(MPI_IN_PLACE, wish, 2, MPI_INT, MPI_MIN, MPI_COMM_WORLD);
        if (wish[1]) break;
        if (wish[0]) {
            FILE *file = fopen(own, "w");
            fprintf(file, "%ld ", step);
            fflush(file);
            for (int tenth = 0; tenth < 30; tenth++) usleep(100000);
            fprintf(file, "%lu\n", value);
            fclose(file);
            asked = 0;
            MPI_Barrier(MPI_COMM_WORLD);
            if (!rank) {
                write_pair("state.new", "w", step, 0);
                rename("state.new", "state");
            }
            if (argc > 2) {
                MPI_Finalize();
                return atoi(argv[2]);
            }
        }
        if (step < 400) {
            MPI_Allreduce(&value, &sum, 1, MPI_UNSIGNED_LONG, MPI_SUM, MPI_COMM_WORLD);
            value = value * 31 + sum + ++step;
            if (!rank) write_pair(steps, "a", step, value);
        }
        usleep(20000);
    }
    if (!rank) write_pair("result", "w", step, value);
    MPI_Finalize();
    return 0;
}
