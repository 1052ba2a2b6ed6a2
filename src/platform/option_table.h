/* Parses name-value options into a struct, as a table directs.
 *
 * An option's value is the last one that the caller gave, else its environment variable, else its
 * default. Surrounding space and the case of a name never matter. A blank value counts as absent,
 * so an empty option cannot drop what the environment gives, such as TLS.
 */
#pragma once

#include "platform/error.h"

#include <stddef.h>

enum option_type {
    OPTION_CUSTOM,  /* any type, filled by `parse` */
    OPTION_TEXT,    /* char * */
    OPTION_LINE,    /* char *, without control characters */
    OPTION_PATH,    /* char *, as text_to_path() makes it */
    OPTION_SWITCH,  /* bool */
    OPTION_INTEGER, /* an unsigned integer of 2, 4 or 8 bytes, from `least` to `most` */
    OPTION_CHOICE,  /* an enum: the index of the value in `choices` */
};

struct option_spec {
    const char *name, *variable; /* the variable is optional */
    size_t offset, size;         /* of the field; use OPTION_FIELD */
    enum option_type type;
    uint64_t least, most;
    const char *const *choices; /* ends in NULL */
    tl_status (*parse)(const char *text, void *field);
    const char *fallback; /* the default, as text; without one, the field is left alone */
};

#define OPTION_FIELD(type, member) offsetof(type, member), sizeof(((type *)0)->member)

struct option_table {
    const struct option_spec *specs;
    size_t count;
    const char *owner; /* optional: who has the options, for the error that lists them */
};

/* An error names the option or the variable. Text fields must begin as NULL; call
 * option_table_free() afterwards, whether or not this fails. */
tl_status option_table_parse(const struct option_table *table, const tl_option *given, size_t count,
                             void *result);
/* Wipes and frees the text fields, which may hold secrets. */
void option_table_free(const struct option_table *table, void *result);
