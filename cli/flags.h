/* Flags as getopt_long and gflags both take them: with one dash or two, `=` or a space, hyphens or
 * underscores, and for a switch --flag, --noflag, --flag=false or --flag false.
 *
 * The value of a text flag may be a secret, so no message here repeats one.
 */
#pragma once

#include <stdbool.h>
#include <towline/towline.h>

enum flag_kind { FLAG_TEXT, FLAG_SWITCH, FLAG_CHOICE, FLAG_COUNT, FLAG_BYTES, FLAG_DURATION };

#define CHOICES(...) ((const char *const[]){__VA_ARGS__, NULL})

/* A table of flags ends with an entry that has no name, and a list of tables with NULL. */
struct flag {
    const char *name;
    enum flag_kind kind;
    uint64_t *number;  /* gets the value, if the flag is given or has a usual one; or NULL */
    const char *usual; /* the value when the flag is not given */
    const char *const *choices; /* FLAG_CHOICE: CHOICES(); the number is an index into them */
    uint64_t least, most;       /* FLAG_COUNT */
    char **text;                /* gets the argument; or NULL */
    const char *refusal;        /* if set, why only the usual value is taken */

    /* flags_read() sets these, if the flag is given. */
    const char *word; /* of the command line, which names the flag */
    char *argument;   /* NULL for a switch that is off */
};

/* Changes the arguments, and points into them. */
tl_status flags_read(struct flag *const *tables, int argc, char **argv);

/* The name of a flag that was given, or NULL. */
const char *flags_first_given(struct flag *const *tables);
