#include "report.h"

#include "commands.h"
#include "platform/util.h"
#include "spinners.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define ROW "%-11s %-16s %-6s %7s %10s %10s %8s %-10s %6s\n"

static int ascending(const void *a, const void *b)
{
    int64_t left = *(const int64_t *)a, right = *(const int64_t *)b;
    return (left > right) - (left < right);
}

struct timing timing_of(int64_t *times, size_t count)
{
    qsort(times, count, sizeof *times, ascending);
    int64_t sum = 0;
    for (size_t i = 0; i < count; i++)
        sum += times[i];
    return (struct timing){count, times[(count - 1) / 2], times[(99 * count - 1) / 100],
                           sum / (int64_t)MAX(count, 1)};
}

const char *format_size(uint64_t bytes, char text[SIZE_TEXT])
{
    static const char *const units[] = {"B", "KiB", "MiB", "GiB"};
    size_t unit = 0;
    for (; unit + 1 < COUNT_OF(units) && bytes && bytes % KIB == 0; unit++)
        bytes /= KIB;
    snprintf(text, SIZE_TEXT, "%" PRIu64 " %s", bytes, units[unit]);
    return text;
}

static const char *format_time(int64_t time, char text[SIZE_TEXT])
{
    bool is_short = time < MILLISECOND;
    snprintf(text, SIZE_TEXT, "%.2f %s",
             (double)time / (double)(is_short ? MICROSECOND : MILLISECOND), is_short ? "us" : "ms");
    return text;
}

void report_clear_progress(const struct report *report)
{
    if (report->shows_progress)
        fputs("\r\033[K", stderr);
}

void report_open(struct report *report, enum format format, bool is_verified, const char *name,
                 json_t *setting)
{
    *report = (struct report){format, .is_verified = is_verified};
    if (format == FORMAT_JSON)
        report->document =
            json_pack("{s:s, s:O, s:i, s:[]}", "version", tl_version(), name, setting,
                      "spinners_per_core", (int)spinners_per_core(), "results");
    if (format == FORMAT_TABLE && spinners_per_core())
        printf("Busy cores: %u spinning on each.\n", spinners_per_core());
    json_decref(setting);
}

/* A spreadsheet would take text that begins like a formula for one. */
static void print_csv_text(const char *text)
{
    const char *start = text + strspn(text, " ");
    fputs(*start && strchr("=+-@", *start) ? "\"'" : "\"", stdout);
    for (; *text; text++) {
        if (*text == '"')
            putchar('"');
        putchar(*text);
    }
    putchar('"');
}

static void print_csv_line(json_t *row, bool is_heading)
{
    const char *key, *separator = "";
    json_t *value;
    json_object_foreach (row, key, value) {
        fputs(separator, stdout);
        separator = ",";
        if (is_heading)
            fputs(key, stdout);
        else if (json_is_string(value))
            print_csv_text(json_string_value(value));
        else if (!json_is_null(value))
            json_dumpf(value, stdout, JSON_ENCODE_ANY | JSON_REAL_PRECISION(5));
    }
    putchar('\n');
    fflush(stdout);
}

void report_row(struct report *report, json_t *row)
{
    report_row_in(report, "results", row);
}

void report_row_in(struct report *report, const char *list, json_t *row)
{
    if (report->format == FORMAT_JSON) {
        if (!json_object_get(report->document, list))
            json_object_set_new(report->document, list, json_array());
        json_array_append_new(json_object_get(report->document, list), row);
        return;
    }
    if (spinners_per_core())
        json_object_set_new(row, "spinners_per_core", json_integer(spinners_per_core()));
    report_clear_progress(report);
    if (!report->has_rows)
        print_csv_line(row, true);
    print_csv_line(row, false);
    report->has_rows = true;
    json_decref(row);
}

void report_begin(struct report *report, enum format format, uint64_t pool_size, const char *where)
{
    report_open(report, format, true, "pool_bytes", json_integer((json_int_t)pool_size));
    report->shows_progress = isatty(STDERR_FILENO);
    if (format != FORMAT_TABLE || !where)
        return;
    char size[SIZE_TEXT];
    printf("Random blocks in pools of %s, %s. Times are per request.\n\n",
           format_size(pool_size, size), where);
    printf(ROW, "Path", "Block", "Op", "GB/s", "p50", "p99", "Ceiling", "", "Ratio");
    fflush(stdout);
}

void report_progress(const struct report *report, const char *path, const char *activity)
{
    report_clear_progress(report);
    if (report->shows_progress)
        fprintf(stderr, "%-10s %s...", path, activity);
}

/* Bytes per nanosecond are GB/s. */
static double speed(const struct shape *shape, const struct timing *timing)
{
    return (double)shape_bytes(shape) / (double)timing->p50;
}

static json_t *result_json(const struct result *result, const char *operation)
{
    const struct shape *shape = result->shape;
    json_t *ceiling = NULL;
    if (result->ceiling_name)
        ceiling = json_pack("{s:s, s:f}", "name", result->ceiling_name, "gb_per_s",
                            speed(shape, &result->ceiling));
    return json_pack("{s:s, s:s?, s:I, s:I, s:s, s:I, s:f, s:f, s:f, s:o?}", "path", result->path,
                     "preset", shape->preset, "block_bytes", (json_int_t)shape->block_size,
                     "blocks", (json_int_t)shape_blocks(shape), "operation", operation, "rounds",
                     (json_int_t)result->timing.rounds, "gb_per_s", speed(shape, &result->timing),
                     "p50_us", (double)result->timing.p50 / 1e3, "p99_us",
                     (double)result->timing.p99 / 1e3, "ceiling", ceiling);
}

static void flatten_ceiling(json_t *row)
{
    json_t *ceiling = json_object_get(row, "ceiling");
    json_object_update_new(row,
                           json_pack("{s:O?, s:O?}", "ceiling", json_object_get(ceiling, "name"),
                                     "ceiling_gb_per_s", json_object_get(ceiling, "gb_per_s")));
}

void report_result(struct report *report, const struct result *result)
{
    const char *operation = result->operation == OP_READ ? "READ" : "WRITE";
    if (report->format != FORMAT_TABLE) {
        json_t *row = result_json(result, operation);
        if (report->format == FORMAT_CSV)
            flatten_ceiling(row);
        report_row(report, row);
        return;
    }
    const struct shape *shape = result->shape;
    char block[SIZE_TEXT], p50[SIZE_TEXT], p99[SIZE_TEXT];
    char ours[SIZE_TEXT] = "-", ceiling[SIZE_TEXT] = "-", ratio[SIZE_TEXT] = "-";
    if (shape_bytes(shape) > sizeof(uint64_t))
        snprintf(ours, sizeof ours, "%.2f", speed(shape, &result->timing));
    if (result->ceiling_name) {
        snprintf(ceiling, sizeof ceiling, "%.2f", speed(shape, &result->ceiling));
        snprintf(ratio, sizeof ratio, "%.2f",
                 (double)result->ceiling.p50 / (double)result->timing.p50);
    }
    report_clear_progress(report);
    printf(ROW, result->path, shape->preset ? shape->preset : format_size(shape->block_size, block),
           operation, ours, format_time(result->timing.p50, p50),
           format_time(result->timing.p99, p99), ceiling,
           result->ceiling_name ? result->ceiling_name : "", ratio);
    fflush(stdout);
}

void report_end(struct report *report, bool complete)
{
    report_clear_progress(report);
    if (!report->document) {
        if (complete && report->is_verified && report->format == FORMAT_TABLE)
            puts("\nEvery byte was verified.");
    } else if (complete) {
        json_object_set_new(report->document, "verified", json_boolean(report->is_verified));
        print_json(report->document);
    } else {
        json_decref(report->document);
    }
}
