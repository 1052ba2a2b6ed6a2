/* Runs a target on each file that is named, without libFuzzer. */
#include "fuzz.h"

#include <sys/stat.h>

int main(int argc, char **argv)
{
    for (int i = 1; i < argc; i++) {
        struct stat status;
        FILE *file = fopen(argv[i], "re");
        require(file && !fstat(fileno(file), &status));
        size_t size = (size_t)status.st_size;
        uint8_t *bytes = malloc(size ?: 1); /* exact, so that a sanitizer guards its end */
        require(bytes && fread(bytes, 1, size, file) == size);
        fclose(file);
        LLVMFuzzerTestOneInput(bytes, size);
        free(bytes);
    }
    return argc < 2;
}
