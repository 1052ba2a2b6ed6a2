#include "report.h"

#include "commands.h"
#include "platform/util.h"

#include <inttypes.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>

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

static void clear_progress(const struct report *report)
{
    if (report->shows_progress)
        fputs("\r\033[K", stderr);
}

void report_progress(const struct report *report, const char *path, const char *activity)
{
    clear_progress(report);
    if (report->shows_progress)
        fprintf(stderr, "%-10s %s...", path, activity);
}

void report_text(const struct report *report, const char *format, ...)
{
    if (report->format != FORMAT_TABLE)
        return;
    clear_progress(report);
    va_list arguments;
    va_start(arguments, format);
    vprintf(format, arguments);
    va_end(arguments);
    fflush(stdout);
}

void report_open(struct report *report, bool is_verified, const char *name, json_t *setting)
{
    report->is_open = true;
    report->is_verified = is_verified;
    if (report->format == FORMAT_JSON)
        report->document =
            json_pack("{s:s, s:O, s:i, s:[]}", "version", tl_version(), name, setting,
                      "spinners_per_core", report->spinners_per_core, "results");
    if (report->spinners_per_core)
        report_text(report, "Busy cores: %d spinning on each.\n", report->spinners_per_core);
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

void report_row(struct report *report, const char *list, json_t *row)
{
    if (report->format == FORMAT_JSON) {
        if (!json_object_get(report->document, list))
            json_object_set_new(report->document, list, json_array());
        json_array_append(json_object_get(report->document, list), row);
    } else if (report->format == FORMAT_CSV) {
        if (report->spinners_per_core)
            json_object_set_new(row, "spinners_per_core", json_integer(report->spinners_per_core));
        clear_progress(report);
        if (!report->has_rows)
            print_csv_line(row, true);
        print_csv_line(row, false);
        report->has_rows = true;
    }
    json_decref(row);
}

void report_close(struct report *report, bool is_complete)
{
    clear_progress(report);
    if (is_complete && report->is_verified)
        report_text(report, "\nEvery byte was verified.\n");
    if (is_complete && report->document) {
        json_object_set_new(report->document, "verified", json_boolean(report->is_verified));
        print_json(json_incref(report->document));
    }
    json_decref(report->document);
}
