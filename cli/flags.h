/* Flags as getopt_long and gflags both take them: with one dash or two, `=` or a space, hyphens or
 * underscores, and for a switch --flag, --noflag, --flag=false or --flag false.
 *
 * Values may be secrets, so no message here repeats one.
 */
#pragma once

#include <stdbool.h>
#include <towline/towline.h>

enum flag_kind { FLAG_TEXT, FLAG_SWITCH, FLAG_CHOICE, FLAG_COUNT, FLAG_BYTES };

struct flag {
    const char *name;
    enum flag_kind kind;
    const char *usual;    /* the value when it is not given */
    const char *choices;  /* FLAG_CHOICE: a list; the number is a place in it */
    uint64_t least, most; /* FLAG_COUNT */
    const char *refusal;  /* if set, why only the usual value is taken */
};

struct flag_set {
    const struct flag *flags;
    size_t count;
    char **values;     /* one for each flag; NULL if it is not given, or is a switch that is off */
    const char *first; /* the name of the first that was given */
};

/* Changes the arguments, and points into them. */
tl_status flags_read(struct flag_set *const *sets, size_t set_count, int argc, char **argv);

/* `text` may be NULL, for the usual value. */
tl_status flag_to_number(const struct flag *flag, const char *text, uint64_t *number);

#define CHOICE_SIZE 32
const char *flag_choice(const struct flag *flag, uint64_t number, char choice[CHOICE_SIZE]);
