#include "commands.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <towline/towline.h>

static const char usage[] =
    "Usage: towline COMMAND [OPTIONS]\n"
    "\n"
    "  bench    Move scattered blocks between two processes, beside the machine's ceilings\n"
    "  doctor   Show what works on this machine or towards a peer, and why the rest does not\n"
    "\n"
    "`towline COMMAND --help` lists the options. `towline --version` prints the version.\n";

int complain(const char *command, int exit_status)
{
    fprintf(stderr, "towline %s: %s\n", command, tl_last_error());
    return exit_status;
}

void print_json(json_t *document)
{
    json_dumpf(document, stdout, JSON_INDENT(2) | JSON_REAL_PRECISION(5));
    putchar('\n');
    json_decref(document);
}

static int run(int argc, char **argv)
{
    const char *command = argc > 1 ? argv[1] : "";
    if (!strcmp(command, "bench"))
        return bench_command(argc - 1, argv + 1);
    if (!strcmp(command, "doctor"))
        return doctor_command(argc - 1, argv + 1);
    if (!strcmp(command, "partner"))
        return partner_command();
    if (!strcmp(command, "--version")) {
        printf("towline %s\n", tl_version());
        return EXIT_SUCCESS;
    }
    if (!strcmp(command, "--help") || !strcmp(command, "-h") || !strcmp(command, "help")) {
        fputs(usage, stdout);
        return EXIT_SUCCESS;
    }
    if (*command)
        fprintf(stderr, "towline: there is no command '%s'\n\n", command);
    fputs(usage, stderr);
    return EXIT_USAGE;
}

int main(int argc, char **argv)
{
    /* A write to a dead partner's pipe must fail, so that the death can be reported. */
    signal(SIGPIPE, SIG_IGN);
    int status = run(argc, argv);
    if (fflush(stdout) || ferror(stdout)) {
        perror("towline: cannot write the output");
        return EXIT_FAILURE;
    }
    return status;
}
