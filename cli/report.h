/* A benchmark's results: a table or CSV as they come, or one JSON document at the end. A result is
 * given both as text and as a row, and the report uses whichever its format needs. */
#pragma once

#include "platform/error.h"

#include <jansson.h>
#include <stdbool.h>

struct timing {
    size_t rounds;
    int64_t p50, p99, mean; /* nanoseconds */
};

enum format { FORMAT_NONE, FORMAT_TABLE, FORMAT_CSV, FORMAT_JSON };

struct report {
    enum format format;
    int spinners_per_core;
    bool shows_progress, is_open, is_verified, has_rows;
    json_t *document; /* for JSON */
};

/* Sorts `times`. */
struct timing timing_of(int64_t *times, size_t count);

/* Takes `setting`, which a JSON document has under `name`. */
void report_open(struct report *report, bool is_verified, const char *name, json_t *setting);
void report_close(struct report *report, bool is_complete);

void report_progress(const struct report *report, const char *path, const char *activity);
PRINTF_LIKE(2) void report_text(const struct report *report, const char *format, ...);
/* Takes the row, which a JSON document has in `list`. Rows for CSV are flat, with equal keys. */
void report_row(struct report *report, const char *list, json_t *row);

#define SIZE_TEXT 32
const char *format_size(uint64_t bytes, char text[SIZE_TEXT]);
