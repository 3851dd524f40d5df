/* Saves through stdio. At TERM it closes the file and exits 1, and at INT it aborts. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static volatile sig_atomic_t got;

static void note(int number) { got = number; }

int main(int count, char **arguments) {
    signal(SIGTERM, note);
    signal(SIGINT, note);
    for (int step = atoi(arguments[1]);; step++) {
        FILE *file = fopen(step % 2 ? "a.rst" : "b.rst", "w");
        for (int line = 0; line < 4000 && !got; line++) {
            fprintf(file, "%07d\n", step);
            if (line % 1000 == 999) usleep(25000);
        }
        fclose(file);
        if (!got) usleep(100000);
        if (got == SIGINT) abort();
        if (got) exit(1);
    }
}
