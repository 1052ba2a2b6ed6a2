/* The program's commands. Each takes its own arguments and returns the exit status. */
#pragma once

#include <jansson.h>

enum { EXIT_USAGE = 2 };

int bench_command(int argc, char **argv);
int doctor_command(int argc, char **argv);

/* A further rank of a benchmark or self-test, which gets its plan on standard input. */
int partner_command(void);

/* Prints the thread's last error, and returns `exit_status`. */
int complain(const char *command, int exit_status);

/* Prints and frees the document. */
void print_json(json_t *document);
