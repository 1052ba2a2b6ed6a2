/* Writes an agent's metrics in Prometheus's text format, from a copy and without the lock. */
#include "agent/service.h"
#include "platform/text.h"

#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <unistd.h>

#define QUOTED_SIZE (2 * TL_MAX_NAME + 2)
#define LABELS_SIZE (2 * QUOTED_SIZE + 256)

struct page {
    FILE *out;
    char agent[QUOTED_SIZE], agent_label[LABELS_SIZE];
    tl_agent_info info;
    struct totals totals;
    tl_traffic *traffic;
    tl_fallbacks *fallbacks;
    size_t traffic_count, fallback_count;
};

static bool is_utf8(const char *text)
{
    for (size_t size = 1; *text && size; text += size)
        size = text_utf8_size(text);
    return !*text;
}

/* One label that is not UTF-8 would make Prometheus reject the page. Such a name goes in
 * hexadecimal after a tab, which no agent's name holds, so that it cannot pass for another. */
static const char *quote(const char *name, char quoted[QUOTED_SIZE])
{
    char *next = quoted;
    bool is_text = is_utf8(name);
    if (!is_text)
        *next++ = '\t';
    for (; *name; name++) {
        if (!is_text) {
            next += sprintf(next, "%02x", (unsigned char)*name);
            continue;
        }
        if (strchr("\\\"\n", *name))
            *next++ = '\\';
        *next++ = (char)(*name == '\n' ? 'n' : *name);
    }
    *next = '\0';
    return quoted;
}

static void begin(const struct page *page, const char *name, const char *type, const char *help)
{
    fprintf(page->out, "# HELP %s %s.\n# TYPE %s %s\n", name, help, name, type);
}

static void put(const struct page *page, const char *name, const char *labels, uint64_t value)
{
    fprintf(page->out, "%s{%s} %" PRIu64 "\n", name, labels, value);
}

/* printf's %g would follow the locale's decimal comma. */
static void put_seconds(const struct page *page, const char *name, const char *labels,
                        uint64_t nanoseconds)
{
    fprintf(page->out, "%s{%s} %" PRIu64 ".%09" PRIu64 "\n", name, labels, nanoseconds / SECOND,
            nanoseconds % SECOND);
}

static void put_causes(const struct page *page, const char *name, const char *labels,
                       const uint64_t causes[TL_CAUSES])
{
    for (int cause = 1; cause < TL_CAUSES; cause++) {
        if (causes[cause])
            fprintf(page->out, "%s{%s,cause=\"%s\"} %" PRIu64 "\n", name, labels,
                    tl_status_name(-cause), causes[cause]);
    }
}

static void put_family(const struct page *page, const char *name, const char *labels,
                       uint64_t value, const char *help)
{
    begin(page, name, strstr(name, "_total") ? "counter" : "gauge", help);
    put(page, name, labels, value);
}

static void put_histogram(const struct page *page, const char *name, const char *labels,
                          const tl_histogram *histogram, int64_t unit)
{
    uint64_t count = 0;
    for (size_t i = 0; i < TL_BUCKETS; i++) {
        char bound[32] = "+Inf";
        unsigned long microseconds = 1UL << i;
        if (i < TL_BUCKETS - 1 && unit == SECOND)
            snprintf(bound, sizeof bound, "%lu.%06lu", microseconds / 1000000,
                     microseconds % 1000000);
        else if (i < TL_BUCKETS - 1)
            snprintf(bound, sizeof bound, "%lu", microseconds);
        count += histogram->buckets[i];
        fprintf(page->out, "%s_bucket{%s,le=\"%s\"} %" PRIu64 "\n", name, labels, bound, count);
    }
    fprintf(page->out, "%s_sum{%s} %" PRIu64 ".%0*" PRIu64 "\n%s_count{%s} %" PRIu64 "\n", name,
            labels, histogram->sum / (uint64_t)unit, unit == SECOND ? 9 : 3,
            histogram->sum % (uint64_t)unit, name, labels, count);
}

enum measure { REQUESTS, BYTES, FAILURES, CAUSES, DURATIONS, QUEUED, MOVING };

static void put_measure(const struct page *page, const char *name, const char *labels,
                        const tl_traffic *traffic, enum measure measure)
{
    if (measure <= FAILURES)
        put(page, name, labels,
            (uint64_t[]){traffic->requests, traffic->bytes, traffic->failures}[measure]);
    if (measure == DURATIONS && traffic->requests > traffic->failures)
        put_histogram(page, name, labels, &traffic->durations, SECOND);
    if (measure == CAUSES)
        put_causes(page, name, labels, traffic->causes);
    if (measure == QUEUED)
        put_seconds(page, name, labels, traffic->queued_time);
    if (measure == MOVING)
        put_seconds(page, name, labels, traffic->durations.sum - traffic->queued_time);
}

static void put_traffic(const struct page *page)
{
    static const char served[] = "served_";
    static const struct family {
        const char *name, *help;
        enum measure measure;
        bool is_served;
    } families[] = {
        {"towline_transfers_total", "Transfers that have ended, well or badly", REQUESTS},
        {"towline_transfer_bytes_total", "Bytes of the transfers that succeeded", BYTES},
        {"towline_transfer_errors_total", "Transfers that failed", CAUSES},
        {"towline_transfer_duration_seconds", "From posting to success", DURATIONS},
        {"towline_transfer_queued_seconds_total", "Time of successes before their first request",
         QUEUED},
        {"towline_transfer_moving_seconds_total", "Time of successes from their first request on",
         MOVING},
        {"towline_served_requests_total", "Requests of peers that were answered", REQUESTS, true},
        {"towline_served_bytes_total", "Bytes of the requests that were granted", BYTES, true},
        {"towline_served_refusals_total", "Requests of peers that were refused", FAILURES, true},
    };
    for (const struct family *family = families; family < families + COUNT_OF(families); family++) {
        begin(page, family->name, family->measure == DURATIONS ? "histogram" : "counter",
              family->help);
        for (size_t i = 0; i < page->traffic_count; i++) {
            const tl_traffic *traffic = &page->traffic[i];
            if (family->is_served != !strncmp(traffic->operation, served, strlen(served)))
                continue;
            char labels[LABELS_SIZE], peer[QUOTED_SIZE];
            snprintf(labels, sizeof labels,
                     "agent=\"%s\",peer=\"%s\",transport=\"%s\",operation=\"%s\"", page->agent,
                     quote(traffic->peer, peer), traffic->transport,
                     traffic->operation + (family->is_served ? strlen(served) : 0));
            put_measure(page, family->name, labels, traffic, family->measure);
        }
    }
}

/* An agent that has used no RDMA has none of these series. */
static void put_rdma(const struct page *page)
{
    const struct rdma_counts *counts = &page->totals.rdma;
    if (!counts->operations && !counts->messages)
        return;
    const char *labels = page->agent_label;
    put_family(page, "towline_rdma_operations_total", labels, counts->operations,
               "One-sided reads and writes posted");
    put_family(page, "towline_rdma_messages_total", labels, counts->messages, "Messages sent");
    begin(page, "towline_rdma_posting_seconds_total", "counter",
          "Time in the calls that post both");
    put_seconds(page, "towline_rdma_posting_seconds_total", labels, (uint64_t)counts->posting_time);
}

static void put_leases(const struct page *page)
{
    static const char *const outcomes[LEASE_STATES] = {
        [TL_LEASE_USED] = "used", [TL_LEASE_EXPIRED] = "expired", [TL_LEASE_REVOKED] = "revoked"};
    const uint64_t *counts = page->totals.leases;
    put_family(page, "towline_live_leases", page->agent_label, counts[TL_LEASE_LIVE],
               "Leases that have not ended");
    begin(page, "towline_leases_ended_total", "counter", "Leases that have ended");
    for (size_t i = TL_LEASE_LIVE + 1; i < LEASE_STATES; i++)
        fprintf(page->out, "towline_leases_ended_total{%s,outcome=\"%s\"} %" PRIu64 "\n",
                page->agent_label, outcomes[i], counts[i]);
}

/* Pulls are rare, so these series start at 0: Prometheus sees no increase in a first sample. */
static void put_pulls(const struct page *page)
{
    const struct pull_counts *pulls = &page->totals.pulls;
    const char *labels = page->agent_label;
    put_family(page, "towline_weight_pulls_total", labels, pulls->ended,
               "Pulls of weights that have ended, well or badly");
    put_family(page, "towline_weight_pull_bytes_total", labels, pulls->bytes,
               "Bytes of the pulls that succeeded");
    begin(page, "towline_weight_pull_errors_total", "counter", "Pulls that failed");
    put_causes(page, "towline_weight_pull_errors_total", labels, pulls->causes);
    begin(page, "towline_weight_pull_duration_seconds", "histogram", "Of the pulls that succeeded");
    put_histogram(page, "towline_weight_pull_duration_seconds", labels, &pulls->durations, SECOND);
}

static void put_fallbacks(const struct page *page)
{
    begin(page, "towline_fallbacks_total", "counter", "Times that a slower way had to be taken");
    for (size_t i = 0; i < page->fallback_count; i++) {
        const tl_fallbacks *entry = &page->fallbacks[i];
        char labels[LABELS_SIZE], peer[QUOTED_SIZE];
        snprintf(labels, sizeof labels, "agent=\"%s\",peer=\"%s\",kind=\"%s\"", page->agent,
                 quote(entry->peer, peer), entry->kind);
        put(page, "towline_fallbacks_total", labels, entry->count);
    }
}

static void put_state(const struct page *page)
{
    const tl_agent_info *info = &page->info;
    const char *labels = page->agent_label;
    put_family(page, "towline_regions", labels, info->regions, "Registered regions");
    put_family(page, "towline_peers", labels, info->peers, "Peers whose metadata is loaded");
    put_family(page, "towline_live_transfers", labels, info->live_transfers, "Running transfers");
    put_family(page, "towline_notifications_waiting", labels, info->notifications_waiting,
               "Notifications received and not yet taken");
    put_family(page, "towline_notifications_dropped_total", labels, info->notifications_dropped,
               "Notifications refused because nobody takes any");
    put_family(page, "towline_notifications_unconfirmed_total", labels,
               info->notifications_unconfirmed, "Notifications whose link was lost first");
}

static void put_nixl_errors(const struct page *page, const char *labels)
{
    enum { BACKEND, INVALID, NOT_FOUND, NOT_ALLOWED, NOT_SUPPORTED, DISCONNECT, CANCELED, KINDS };
    static const char *const names[KINDS] = {"backend",     "invalid_param", "not_found",
                                             "not_allowed", "not_supported", "remote_disconnect",
                                             "canceled"};
    static const uint8_t kinds[TL_CAUSES] = {
        [-TL_ERR_INVALID] = INVALID,        [-TL_ERR_NOT_FOUND] = NOT_FOUND,
        [-TL_ERR_RANGE] = NOT_FOUND,        [-TL_ERR_STALE] = NOT_FOUND,
        [-TL_ERR_DENIED] = NOT_ALLOWED,     [-TL_ERR_UNSUPPORTED] = NOT_SUPPORTED,
        [-TL_ERR_UNREACHABLE] = DISCONNECT, [-TL_ERR_DISCONNECTED] = DISCONNECT,
        [-TL_ERR_STALLED] = DISCONNECT,     [-TL_ERR_OUTCOME_UNKNOWN] = DISCONNECT,
        [-TL_ERR_PROTOCOL] = DISCONNECT,    [-TL_ERR_CANCELLED] = CANCELED};
    uint64_t counts[KINDS] = {0};
    for (size_t cause = 0; cause < TL_CAUSES; cause++)
        counts[kinds[cause]] += page->totals.causes[cause];
    begin(page, "agent_errors_total", "counter", "Transfers that failed");
    for (size_t i = 0; i < KINDS; i++)
        fprintf(page->out, "agent_errors_total{%s,status=\"%s\"} %" PRIu64 "\n", labels, names[i],
                counts[i]);
}

static void put_nixl_direction(const struct page *page, const char *labels, const char *way,
                               const struct flow *direction)
{
    char name[64];
    snprintf(name, sizeof name, "agent_%s_bytes_total", way);
    put_family(page, name, labels, direction->bytes, "Bytes of the transfers that succeeded");
    snprintf(name, sizeof name, "agent_%s_last_bytes", way);
    put_family(page, name, labels, direction->last_bytes, "Bytes of the latest transfer");
    snprintf(name, sizeof name, "agent_%s_requests_num_total", way);
    put_family(page, name, labels, direction->requests, "Transfers that succeeded");
}

static void put_nixl_timing(const struct page *page, const char *labels, const char *stem,
                            const struct timing *timing)
{
    char name[64];
    put_family(page, stem, labels, timing->last / MICROSECOND, "Microseconds, the latest time");
    snprintf(name, sizeof name, "%s_total", stem);
    put_family(page, name, labels, timing->histogram.sum / MICROSECOND, "Microseconds in all");
    snprintf(name, sizeof name, "%s_us", stem);
    begin(page, name, "histogram", "Microseconds");
    put_histogram(page, name, labels, &timing->histogram, MICROSECOND);
}

static void put_nixl(const struct page *page)
{
    char labels[LABELS_SIZE], host[HOST_NAME_MAX + 1] = "", quoted[QUOTED_SIZE];
    gethostname(host, sizeof host - 1);
    snprintf(labels, sizeof labels, "agent_name=\"%s\",hostname=\"%s\"", page->agent,
             quote(host, quoted));
    put_nixl_direction(page, labels, "tx", &page->totals.written);
    put_nixl_direction(page, labels, "rx", &page->totals.read);
    put_nixl_timing(page, labels, "agent_xfer_time", &page->totals.moving);
    put_nixl_timing(page, labels, "agent_xfer_post_time", &page->totals.posting);
    put_nixl_errors(page, labels);
}

static tl_status take_copy(struct page *page, tl_agent *agent)
{
    size_t room = 0, most_fallbacks = (size_t)(TL_MAX_NAMED_PEERS + 1) * FALLBACK_KINDS;
    tl_status status;
    while (!(status = tl_metrics_traffic(agent, page->traffic, sizeof(tl_traffic), room,
                                         &page->traffic_count)) &&
           page->traffic_count > room) {
        free(page->traffic);
        if (!(page->traffic = calloc(room = page->traffic_count, sizeof(tl_traffic))))
            return FAIL_NO_MEMORY("metrics");
    }
    if (status)
        return status;
    if (!(page->fallbacks = malloc(most_fallbacks * sizeof(tl_fallbacks))))
        return FAIL_NO_MEMORY("metrics");
    status = tl_metrics_fallbacks(agent, page->fallbacks, sizeof(tl_fallbacks), most_fallbacks,
                                  &page->fallback_count)
                 ?: tl_agent_describe(agent, &page->info, sizeof page->info);
    return status ?: agent_totals(agent, &page->totals);
}

static tl_status render(struct page *page, uint32_t flags, char **result)
{
    char *text = NULL;
    size_t size;
    if (!(page->out = open_memstream(&text, &size)))
        return FAIL_NO_MEMORY("metrics");
    put_traffic(page);
    put_fallbacks(page);
    put_state(page);
    put_leases(page);
    put_pulls(page);
    put_rdma(page);
    if (flags & TL_METRICS_NIXL_NAMES)
        put_nixl(page);
    bool is_truncated = ferror(page->out);
    if (fclose(page->out) || is_truncated) {
        free(text);
        return FAIL_NO_MEMORY("metrics");
    }
    *result = text;
    return TL_OK;
}

tl_status tl_metrics_text(tl_agent *agent, uint32_t flags, char **text)
{
    REQUIRE(agent && text);
    REQUIRE(flags <= TL_METRICS_NIXL_NAMES);
    struct page page = {0};
    quote(agent_context(agent)->name, page.agent);
    snprintf(page.agent_label, sizeof page.agent_label, "agent=\"%s\"", page.agent);
    tl_status status = take_copy(&page, agent) ?: render(&page, flags, text);
    free(page.traffic);
    free(page.fallbacks);
    return status;
}
