/* A benchmark's results: a table or CSV as they come, or one JSON document at the end. */
#pragma once

#include "rig.h"

#include <jansson.h>

struct timing {
    size_t rounds;
    int64_t p50, p99, mean; /* nanoseconds */
};

struct result {
    const char *path;
    const struct shape *shape;
    enum operation operation;
    struct timing timing;
    const char *ceiling_name; /* NULL if there is none */
    struct timing ceiling;
};

enum format { FORMAT_TABLE, FORMAT_CSV, FORMAT_JSON };

struct report {
    enum format format;
    json_t *document; /* for JSON */
    bool is_verified, has_rows, shows_progress;
};

/* Sorts `times`. */
struct timing timing_of(int64_t *times, size_t count);

/* Takes `setting`, which a JSON document has under that name. */
void report_open(struct report *report, enum format format, bool is_verified, const char *name,
                 json_t *setting);
/* For CSV or JSON. Takes the row; for CSV, all have the same keys and are flat. */
void report_row(struct report *report, json_t *row);
/* Likewise; a JSON document has the row in `list`, and not in "results". */
void report_row_in(struct report *report, const char *list, json_t *row);

/* The rest are for the benchmarks on random blocks. With a `where`, a table gets the heading for
 * results beside their ceilings. */
void report_begin(struct report *report, enum format format, uint64_t pool_size, const char *where);
void report_clear_progress(const struct report *report);
void report_progress(const struct report *report, const char *path, const char *activity);
void report_result(struct report *report, const struct result *result);

void report_end(struct report *report, bool complete);

#define SIZE_TEXT 32
const char *format_size(uint64_t bytes, char text[SIZE_TEXT]);
