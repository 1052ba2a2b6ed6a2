/* Settings as people type them. Space around a value and the case of a unit never matter. A
 * failure's message describes the value; the caller adds whose value it was. */
#pragma once

#include "platform/error.h"

#include <stdbool.h>

/* Copies the next item of a list that commas or spaces separate; an item that does not fit is cut
 * short. */
bool text_next_item(const char **list, char *item, size_t capacity);

/* A copy without surrounding space, to free; NULL without memory. A NULL text counts as empty. */
char *text_trimmed(const char *text);

/* Whether the text is `word`, apart from case and surrounding space. A NULL text counts as
 * empty. */
bool text_matches(const char *text, const char *word);

/* Sets a NULL `*value` to a trimmed copy of `text`, unless that is NULL or blank. Refuses control
 * characters, with a message that names `source` and never quotes the text. */
tl_status text_default(char **value, const char *text, const char *source);

/* Lowers ASCII capitals in place, whatever the program's locale. */
void text_lower(char *text);

/* Returns `*text`, and leaves NULL there. */
char *text_take(char **text);

/* Zeroes and frees a text that may hold a secret. Accepts NULL. */
void text_wipe(char *text);

/* The index of the text in `choices`, which ends in NULL. */
tl_status text_to_choice(const char *text, const char *const *choices, uint64_t *index);

/* The absolute path of a readable file, to free. It survives a change of directory, and symbolic
 * links stay unresolved, because Kubernetes renews a mounted secret by swapping one. */
tl_status text_to_path(const char *text, char **path);

tl_status text_to_integer(const char *text, uint64_t least, uint64_t most, uint64_t *value);

struct port_range {
    uint16_t first, last; /* both 0 for any free port */
};

/* "7600", or a range with both ends included: "7600-7607", "7600:7607", "7600..7607". */
tl_status text_to_ports(const char *text, struct port_range *ports);

/* "on", "true", "yes" and "1", or their opposites. */
tl_status text_to_switch(const char *text, bool *is_on);

/* "4096", "64k", "64KiB", "1.5G". "64KB" is refused: it may mean 64,000. */
tl_status text_to_bytes(const char *text, uint64_t *bytes);

/* "30" and "30s", "500ms", "2m"; gives nanoseconds. */
tl_status text_to_duration(const char *text, int64_t *duration);

/* Appends to a string, as far as there is room. */
PRINTF_LIKE(3) void text_append(char *buffer, size_t capacity, const char *format, ...);

/* The size of the character at `text`, or 0 if it is not valid UTF-8. */
size_t text_utf8_size(const char *text);

/* Names reach logs and error messages, so they hold no control characters. */
bool text_is_name(const char *name, size_t length);
