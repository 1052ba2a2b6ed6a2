#include "transfer/trace_events.h"

#include "platform/text.h"

#include <inttypes.h>
#include <limits.h>
#include <unistd.h>

tl_status timeline_init(struct timeline *timeline, const char *agent_name)
{
    char host[HOST_NAME_MAX + 1] = "";
    gethostname(host, sizeof host - 1);
    snprintf(timeline->title, sizeof timeline->title, "%s (%s, process %d)", agent_name, host,
             getpid());
    timeline->wall_offset = clock_read(CLOCK_REALTIME) - clock_now();
    tl_status status = system_random(&timeline->process, sizeof timeline->process);
    timeline->process = timeline->process >> 2 | 1U << 30; /* above every row, and a positive int */
    return status;
}

/* Whole microseconds, because a reader's doubles would round a fraction of so large a number. */
static int64_t timestamp(const struct timeline *timeline, int64_t time)
{
    return (time + timeline->wall_offset) / MICROSECOND;
}

/* Writes the inside of a JSON string. Perfetto shows a numeric escape undecoded, so few are used.
 */
static void put_text(FILE *out, const char *text)
{
    for (const char *end = text + strnlen(text, TL_MAX_MESSAGE); text < end;) {
        size_t size = text_utf8_size(text);
        if (!size)
            fputs(u8"\ufffd", out);
        else if (*text == '"' || *text == '\\')
            fprintf(out, "\\%c", *text);
        else if ((unsigned char)*text < ' ')
            fprintf(out, "\\u%04x", *text);
        else
            fwrite_unlocked(text, 1, size, out);
        text += MAX(size, 1);
    }
}

void timeline_put_title(const struct timeline *timeline, FILE *out)
{
    fprintf(out, ",{\"ph\":\"M\",\"name\":\"process_name\",\"pid\":%u,\"args\":{\"name\":\"",
            timeline->process);
    put_text(out, timeline->title);
    fputs("\"}}\n", out);
}

/* Takes the first row that is free from `start` on, and returns its number from 1; or 0. */
static size_t take_row(struct timeline *timeline, int64_t start, int64_t end)
{
    int64_t *ends = timeline->row_ends;
    if (ends[1] > start)
        return 0;
    size_t leaf = 1;
    while (leaf < TRACE_ROWS)
        leaf = 2 * leaf + (ends[2 * leaf] > start);
    ends[leaf] = end;
    for (size_t node = leaf / 2; node; node /= 2)
        ends[node] = MIN(ends[2 * node], ends[2 * node + 1]);
    return leaf - TRACE_ROWS + 1;
}

static void begin_slice(const struct timeline *timeline, FILE *out, size_t row, int64_t start,
                        int64_t end, const char *name)
{
    fprintf(out,
            ",{\"ph\":\"X\",\"pid\":%u,\"tid\":%zu,\"ts\":%" PRId64 ",\"dur\":%" PRId64
            ",\"name\":\"%s",
            timeline->process, row, start, end - start, name);
}

static void put_argument(FILE *out, const char *key, const char *text)
{
    if (!text || !*text)
        return;
    fprintf(out, ",\"%s\":\"", key);
    put_text(out, text);
    fputc('"', out);
}

bool timeline_put_span(struct timeline *timeline, FILE *out, const struct span *span,
                       const char *peer, const char *failure)
{
    int64_t start = timestamp(timeline, span->start);
    int64_t moving = timestamp(timeline, span->start + span->queued_time);
    int64_t end = MAX(timestamp(timeline, span->start + span->duration), start + 1);
    size_t row = take_row(timeline, start, end);
    if (!row)
        return false;
    begin_slice(timeline, out, row, start, end, span->operation);
    fputs(*peer ? " " : "", out);
    put_text(out, peer);
    fprintf(out, "%s\",\"args\":{\"bytes\":%" PRIu64, span->outcome ? " (failed)" : "",
            span->bytes);
    put_argument(out, "peer", peer);
    put_argument(out, "transport", span->transport);
    put_argument(out, "status", tl_status_name(span->outcome));
    put_argument(out, "error", failure);
    fputs("}}\n", out);
    if (moving > start) {
        begin_slice(timeline, out, row, start, moving, "queued");
        fputs("\"}\n", out);
    }
    return true;
}

void timeline_put_loss(const struct timeline *timeline, FILE *out, uint64_t spans)
{
    fprintf(out,
            ",{\"ph\":\"i\",\"s\":\"p\",\"pid\":%u,\"tid\":1,\"ts\":%" PRId64
            ",\"name\":\"left out\",\"args\":{\"transfers\":%" PRIu64 "}}\n",
            timeline->process, timestamp(timeline, clock_now()), spans);
}
