/* An agent's counters, and its endpoint in the face of scrapers that misbehave. */
#include "transfer/counters.h"
#include "transfer/transfer.h"

#include "agent/service.h"
#include "platform/address.h"
#include "support/fixture.h"

#include <unistd.h>

static tl_traffic entries[4 * TL_MAX_NAMED_PEERS];

static size_t count_entries(void)
{
    size_t count;
    assert_ok(tl_metrics_traffic(us.agent, entries, sizeof *entries, COUNT_OF(entries), &count));
    return count;
}

static tl_traffic traffic(const char *name, const char *operation)
{
    for (size_t i = count_entries(); i--;) {
        if (!strcmp(entries[i].peer, name) && !strcmp(entries[i].operation, operation))
            return entries[i];
    }
    return (tl_traffic){0};
}

static void serve_one(const char *name, uint64_t bytes)
{
    context_lock(self->context);
    count_served(self->dispatcher, name, "tcp", true, 1, bytes, !bytes);
    context_unlock(self->context);
}

static void sweep(void)
{
    context_lock(self->context);
    counters_sweep(self->dispatcher);
    context_unlock(self->context);
}

TEST(transfers_are_counted)
{
    open_pair("", "", 4 * KIB);
    assert_int_equal(count_entries(), 0);
    assert_ok(run(main_transfer(READ, 0, 100)));
    assert_ok(run(main_transfer(READ, 0, 28)));
    tl_traffic reads = traffic(tl_peer_name(peer), "read");
    assert_string_equal(reads.transport, "shm");
    require(reads.requests == 2 && reads.bytes == 128 && !reads.failures && reads.durations.sum);
}

TEST(a_duration_falls_in_the_first_bucket_that_holds_it)
{
    static const struct {
        int64_t duration;
        size_t bucket;
    } cases[] = {{1, 0},
                 {1000, 0},
                 {1001, 1},
                 {2000, 1},
                 {2001, 2},
                 {(1 << 25) * MICROSECOND, 25},
                 {NEVER / 2, TL_BUCKETS - 1}};
    open_us("", 4 * KIB);
    tl_transfer ended = {.peer = tl_agent_self(us.agent), .kind = TRANSFER_COPY};
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        uint64_t before = traffic(us.config.name, "copy").durations.buckets[cases[i].bucket];
        ended.info.duration = cases[i].duration;
        context_lock(self->context);
        count_transfer(&ended);
        context_unlock(self->context);
        assert_int_equal(traffic(us.config.name, "copy").durations.buckets[cases[i].bucket],
                         before + 1);
    }
}

TEST(rows_are_bounded_and_those_of_the_departed_are_reused)
{
    open_pair("", "", 4 * KIB);
    assert_ok(run(main_transfer(WRITE, 0, 8)));
    char name[32]; /* one place for every name, which the cache must not take for one peer */
    for (int i = 0; i < 1000; i++) {
        snprintf(name, sizeof name, "visitor-%d", i);
        serve_one(name, 1);
    }
    assert_int_equal(count_entries(), TL_MAX_NAMED_PEERS + 1);
    assert_int_equal(traffic("", "served_write").bytes, 1000 - (TL_MAX_NAMED_PEERS - 1));

    sweep();
    serve_one("visitor-0", 1);
    sweep();
    serve_one("newcomer", 0);
    assert_ok(run(main_transfer(WRITE, 0, 8)));
    assert_int_equal(count_entries(), 4);
    assert_int_equal(traffic("newcomer", "served_write").failures, 1);
    assert_int_equal(traffic(tl_peer_name(peer), "write").bytes, 16);
}

TEST(pulls_are_counted_by_outcome)
{
    open_us("", 4 * KIB);
    agent_count_pull(us.agent, TL_OK, 100, 3 * SECOND);
    agent_count_pull(us.agent, TL_ERR_STALE, 50, SECOND);
    static const char *const samples[][2] = {{"pulls_total", "} 2"},
                                             {"pull_bytes_total", "} 100"},
                                             {"pull_errors_total", ",cause=\"stale\"} 1"},
                                             {"pull_duration_seconds_sum", "} 3.000000000"}};
    char *text, line[256];
    assert_ok(tl_metrics_text(us.agent, 0, &text));
    for (size_t i = 0; i < COUNT_OF(samples); i++) {
        snprintf(line, sizeof line, "towline_weight_%s{agent=\"%s\"%s\n", samples[i][0],
                 us.config.name, samples[i][1]);
        assert_contains(text, line);
    }
    free(text);
    tl_agent_close(us.agent);
    agent_count_pull(us.agent, TL_ERR_CLOSED, 0, SECOND);
}

TEST(any_name_stays_one_label)
{
    static const char *const cases[][2] = {
        {"a\"} 1 \\", "peer=\"a\\\"} 1 \\\\\","},
        {"d\xc3\xa9\xe2\x82\xac\xf0\x9f\x9a\x80",
         "peer=\"d\xc3\xa9\xe2\x82\xac\xf0\x9f\x9a\x80\","},
        {"\xff\"", "peer=\"\tff22\","},
        {"\xc0\xaf", "peer=\"\tc0af\","},
        {"\xed\xa0\x80", "peer=\"\teda080\","},
        {"x\xe2\x82", "peer=\"\t78e282\","},
    };
    open_us("", 4 * KIB);
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        context_lock(self->context);
        count_fallback(self->dispatcher, cases[i][0], FALLBACK_RDMA);
        context_unlock(self->context);
        char *text;
        assert_ok(tl_metrics_text(us.agent, TL_METRICS_NIXL_NAMES, &text));
        assert_contains(text, cases[i][1]);
        assert_contains(text, ",kind=\"rdma\"} 1\n");
        free(text);
    }
}

static int visit(uint16_t port, const char *request)
{
    struct sockaddr_in address = {AF_INET, htons(port), {htonl(INADDR_LOOPBACK)}};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    require(fd >= 0 && connect(fd, (struct sockaddr *)&address, sizeof address) == 0);
    require(send(fd, request, strlen(request), MSG_NOSIGNAL) == (ssize_t)strlen(request));
    return fd;
}

static const char *read_to_end(int fd)
{
    static char reply[64 * KIB];
    require(is_readable(fd, PATIENCE));
    ssize_t size = recv(fd, reply, sizeof reply - 1, MSG_WAITALL);
    reply[MAX(size, 0)] = '\0';
    close(fd);
    return reply;
}

TEST(idlers_make_way_for_a_scraper)
{
    open_pair("", "", 4 * KIB);
    if (tl_metrics_serve(us.agent, "0", 0) == TL_ERR_UNSUPPORTED)
        skip_because(tl_last_error());
    uint16_t port;
    assert_ok(tl_metrics_port(us.agent, &port));
    int idlers[64];
    for (size_t i = 0; i < COUNT_OF(idlers); i++) {
        idlers[i] = visit(port, i % 2 ? "GET /metr" : "");
        assert_ok(run(main_transfer(WRITE, 0, 8)));
    }
    assert_contains(read_to_end(visit(port, "GET /metrics HTTP/1.1\r\n\r\n")),
                    "operation=\"write\"} 512\n");
    assert_string_equal(read_to_end(idlers[0]), "");
    assert_contains(read_to_end(visit(port, "GET / HTTP/1.1\r\n\r\n")), " 404 ");
    assert_contains(read_to_end(visit(port, "\x16\x03 nonsense\r\n\r\n")), " 400 ");
    tl_agent_close(us.agent);
    for (size_t i = 1; i < COUNT_OF(idlers); i++)
        assert_string_equal(read_to_end(idlers[i]), "");
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        CASE(transfers_are_counted),
        CASE(a_duration_falls_in_the_first_bucket_that_holds_it),
        CASE(rows_are_bounded_and_those_of_the_departed_are_reused),
        CASE(pulls_are_counted_by_outcome),
        CASE(any_name_stays_one_label),
        CASE(idlers_make_way_for_a_scraper),
    };
    return RUN_SUITE(tests, "shm");
}
