/* A directory's options and threads. tests/python/test_directory.py runs this again with an etcd.
 */
#include "support/fixture.h"

#include <pthread.h>
#include <stdatomic.h>
#include <towline/directory.h>

#define RANKS 4

static const tl_patience patient = {PATIENCE};

static tl_directory *open_at(tl_agent *agent, const char *endpoints)
{
    tl_directory *directory = NULL;
    tl_option options[] = {{"endpoints", endpoints}, {"Lease", " 8 S "}};
    tl_status status = tl_directory_open(agent, options, COUNT_OF(options), &directory);
    if (status == TL_ERR_UNSUPPORTED)
        skip_because(tl_last_error());
    assert_ok(status);
    return directory;
}

static void close_and_release(tl_directory *directory)
{
    tl_directory_close(directory);
    tl_directory_release(directory);
}

static const char *real_etcd(void)
{
    const char *address = getenv("TEST_ETCD");
    if (!address)
        skip_because("it needs an etcd; `make test LABEL=cluster` starts one");
    return address;
}

TEST(a_bad_option_is_explained_and_no_secret_is_repeated)
{
    static const struct {
        tl_option option;
        const char *message;
    } cases[] = {
        {{"endpoints", " , "}, "TOWLINE_ETCD_ENDPOINTS"},
        {{"endpoints", "2379"}, "'2379' is not an endpoint"},
        {{"endpoints", "::1:2379"}, "[IPv6]:port"},
        {{"endpoints", "localhost:99999"}, "not an endpoint"},
        {{"endpoints", "ftp://localhost"}, "not an endpoint"},
        {{"endpoints", "localhost/v3"}, "not an endpoint"},
        {{"endpoints", "http://me:s3cret,@localhost"}, "user and password"},
        {{"endpoint", "localhost"}, "there are endpoints, namespace"},
        {{"lease", "1s"}, "lease: '1s' is not from 2s"},
        {{"namespace", "a\nb"}, "control characters"},
        {{"password", "s3cret"}, "one is missing"},
        {{"user", "me:s3cret\xff"}, "UTF-8"},
        {{"ca", "/no/such/file"}, "ca: cannot read '/no/such/file'"},
        {{"ca", "/dev/null"}, "has no TLS"},
        {{"key", "/dev/null"}, "needs its certificate"},
        {{"key", "-----BEGIN s3cret"}, "the path of a file"},
    };
    open_us("", 4 * KIB);
    close_and_release(open_at(us.agent, "127.0.0.1:1"));
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        tl_option options[] = {{"endpoints", "http://127.0.0.1:1"}, cases[i].option};
        tl_directory *directory = NULL;
        assert_fails(tl_directory_open(us.agent, options, 2, &directory), TL_ERR_INVALID,
                     cases[i].message);
        require(!directory && !strstr(tl_last_error(), "s3cret"));
    }
}

TEST(a_handle_outlives_its_agent)
{
    tl_agent *agent;
    open_us("", 4 * KIB);
    close_and_release(open_at(us.agent, "127.0.0.1:1"));
    assert_ok(agent_create("brief", "", &agent));
    tl_directory_release(open_at(agent, "127.0.0.1:1"));
    tl_directory *directory = open_at(agent, "127.0.0.1:1");
    assert_fails(tl_directory_withdraw(directory, "\n", &patient), TL_ERR_INVALID, "a label");
    tl_agent_release(agent);
    assert_status(tl_directory_watch(directory, "other", NULL, &patient, NULL), TL_ERR_CLOSED);
    close_and_release(directory);
}

static void await_change(tl_directory *directory, const char *name, bool is_present)
{
    tl_directory_change change;
    do
        assert_ok(tl_directory_next_change(directory, PATIENCE, &change, sizeof change));
    while (strcmp(change.name, name) != 0 || change.is_present != is_present);
}

TEST(a_watched_peer_comes_and_goes)
{
    const char *address = real_etcd();
    open_us("", 4 * KIB);
    struct node other;
    struct config config = config_for("other", "", 4 * KIB);
    node_open(&other, &config);
    tl_directory *ours = open_at(us.agent, address), *theirs = open_at(other.agent, address);
    assert_ok(tl_directory_watch(ours, "other", NULL, &patient, NULL));
    assert_ok(tl_directory_publish(theirs, &patient));
    await_change(ours, "other", true);
    tl_peer *found;
    assert_ok(tl_peer_find(us.agent, "other", &found));
    assert_works(&us, found);
    node_close(&other);
    await_change(ours, "other", false);
    assert_int_equal(peer_info(found).state, TL_PEER_REMOVED);
    tl_peer_release(found);
    tl_directory_release(theirs);
    tl_directory_release(ours);
}

struct rank {
    pthread_t thread;
    tl_directory *directory;
    char label[12];
    atomic_uint rounds;
};

static void *churn(void *argument)
{
    struct rank *rank = argument;
    tl_directory *directory = rank->directory;
    const char *name = us.config.name, *label = rank->label;
    tl_status status = TL_OK;
    for (; !status; rank->rounds++) {
        tl_peer *found = NULL;
        if (!(status = tl_directory_watch(directory, name, label, &patient, NULL)) &&
            !(status = tl_directory_publish_partial(directory, label, &us.main.id, 1, &patient)) &&
            !(status = tl_directory_fetch(directory, name, label, &patient, &found)) &&
            !(status = tl_directory_withdraw(directory, label, &patient)))
            status = tl_directory_unwatch(directory, name, label);
        tl_peer_release(found);
    }
    assert_status(status, TL_ERR_CLOSED);
    tl_directory_close(directory);
    return NULL;
}

TEST(the_agent_closes_under_busy_threads)
{
    const char *address = real_etcd();
    open_us("", 4 * KIB);
    tl_directory *directory = open_at(us.agent, address);
    struct rank ranks[RANKS] = {0};
    for (int i = 0; i < RANKS; i++) {
        ranks[i].directory = directory;
        snprintf(ranks[i].label, sizeof ranks[i].label, "%d", i);
        require(pthread_create(&ranks[i].thread, NULL, churn, &ranks[i]) == 0);
    }
    assert_eventually(ranks[0].rounds + ranks[1].rounds + ranks[2].rounds + ranks[3].rounds > 40);
    tl_agent_close(us.agent);
    for (int i = 0; i < RANKS; i++)
        pthread_join(ranks[i].thread, NULL);
    tl_directory_release(directory);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        CASE(a_bad_option_is_explained_and_no_secret_is_repeated),
        CASE(a_handle_outlives_its_agent),
        CASE(a_watched_peer_comes_and_goes),
        CASE(the_agent_closes_under_busy_threads),
    };
    return RUN_SUITE(tests, "shm");
}
