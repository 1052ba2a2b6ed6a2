/* The doctor's report, as lines or as JSON. */
#include "commands.h"
#include "doctor/doctor.h"
#include "platform/text.h"

#include <stdarg.h>
#include <stdlib.h>

#define SHOWN_DETAIL 170 /* with the state and the name, two lines of 100 columns */

static const char *const state_names[] = {"ok", "off", "warning", "failed"};

/* A peer's words and a user's may hold anything. */
static void keep_printable(char *text)
{
    for (size_t size; *text; text += MAX(size, 1)) {
        if (!(size = text_utf8_size(text)) || !text_is_name(text, 1))
            *text = '?';
    }
}

/* Drops asides in parentheses, from the last, and only then the end. */
static void shorten(char *detail)
{
    static const char mark[] = "... (see --json)";
    for (char *open = strchr(detail, '\0'); strlen(detail) > SHOWN_DETAIL && --open > detail;) {
        char *close = *open == '(' && open[-1] == ' ' ? strchr(open, ')') : NULL;
        if (close)
            memmove(open - 1, close + 1, strlen(close + 1) + 1);
    }
    if (strlen(detail) <= SHOWN_DETAIL)
        return;
    char *end = detail + SHOWN_DETAIL - strlen(mark);
    while (!text_utf8_size(end))
        end--;
    memcpy(end, mark, sizeof mark);
}

void add_finding(struct doctor *doctor, const char *name, enum state state, const char *format, ...)
{
    char detail[2 * TL_MAX_MESSAGE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(detail, sizeof detail, format, arguments);
    va_end(arguments);
    keep_printable(detail);
    doctor->worst = MAX(doctor->worst, state);
    json_array_append_new(doctor->findings, json_pack("{s:s, s:s, s:s}", "name", name, "state",
                                                      state_names[state], "detail", detail));
    if (doctor->as_json)
        return;
    shorten(detail);
    printf("%-7s %-20s %s\n", state_names[state], name, detail);
    fflush(stdout);
}

void add_remedy(struct doctor *doctor, enum state state, const char *format, ...)
{
    if (state < WARNING || state <= doctor->remedied)
        return;
    doctor->remedied = state;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(doctor->remedy, sizeof doctor->remedy, format, arguments);
    va_end(arguments);
    keep_printable(doctor->remedy);
}

int finish_report(struct doctor *doctor, bool with_verdict)
{
    bool is_healthy = doctor->worst != FAILED;
    char verdict[sizeof doctor->remedy + 64] =
        "Nothing to change: this host can start transfers with the peer.";
    if (*doctor->remedy)
        snprintf(verdict, sizeof verdict, "%s: %s.",
                 is_healthy ? "Transfers work; to improve them" : "To fix it", doctor->remedy);
    if (doctor->as_json)
        print_json(json_pack("{s:s, s:b, s:O, s:s*}", "version", tl_version(), "healthy",
                             is_healthy, "checks", doctor->findings, "verdict",
                             with_verdict ? verdict : NULL));
    else if (with_verdict)
        printf("\n%s\n", verdict);
    fflush(stdout);
    return is_healthy ? EXIT_SUCCESS : EXIT_FAILURE;
}
