/* A benchmark's results: a table as they come, or one JSON document at the end. */
#pragma once

#include "rig.h"

#include <jansson.h>

struct timing {
    size_t rounds;
    int64_t p50, p99; /* nanoseconds */
};

struct result {
    const char *path;
    const struct shape *shape;
    enum operation operation;
    struct timing timing;
    const char *ceiling_name; /* NULL if there is none */
    struct timing ceiling;
};

struct report {
    json_t *document; /* NULL for a table */
    bool shows_progress;
};

/* Sorts `times`. */
struct timing timing_of(int64_t *times, size_t count);

void report_begin(struct report *report, bool as_json, uint64_t pool_size, const char *where);
void report_progress(const struct report *report, const char *path, const char *activity);
void report_result(struct report *report, const struct result *result);
void report_end(struct report *report, bool complete);

#define SIZE_TEXT 32
const char *format_size(uint64_t bytes, char text[SIZE_TEXT]);
