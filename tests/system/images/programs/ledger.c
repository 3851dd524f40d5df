/* Reads and rewrites a file in place at each step, and knows nothing of checkpoints.
 * usage: ledger FILE STEPS GATES. Step N waits for the file GATES/N. */
#include <fcntl.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { WORDS = 1 << 19 };

int main(int argc, char **argv) {
    if (argc != 4) return 2;
    uint64_t *words = calloc(WORDS, sizeof *words), state = 1;
    ssize_t size = WORDS * sizeof *words;
    int file = open(argv[1], O_RDWR | O_CREAT | O_TRUNC, 0644);
    FILE *log = fopen("steps.log", "a");
    if (file < 0 || !log || pwrite(file, words, size, 0) != size) return 3;
    for (int step = 0; step < atoi(argv[2]); step++) {
        char gate[4096];
        snprintf(gate, sizeof gate, "%s/%d", argv[3], step);
        do usleep(20000); while (access(gate, F_OK));
        if (pread(file, words, size, 0) != size) return 4;
        for (int i = 0; i < WORDS; i++) words[i] = state = state * 6364136223846793005u + words[i] + 1;
        if (pwrite(file, words, size, 0) != size) return 5;
        fprintf(log, "%d\n", step);
        printf("step %d %lx\n", step, (unsigned long)state);
        fflush(NULL);
    }
    FILE *result = fopen("result", "w");
    return !result || fprintf(result, "%lx\n", (unsigned long)state) < 0 || fclose(result);
}
