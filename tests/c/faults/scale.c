/* Many peers cost no threads, no sockets until they are used, and little memory while idle. */
#include "support/forge.h"
#include "support/raw_link.h"

#include <dirent.h>
#include <sys/resource.h>

#define PEERS ROUNDS(200, 20)

static tl_agent *crowd[PEERS];

static size_t count_entries(const char *folder)
{
    DIR *listing = opendir(folder);
    require(listing);
    size_t count = 0;
    while (readdir(listing))
        count++;
    closedir(listing);
    return count;
}

/* Private and shared, without code. */
static size_t resident_bytes(void)
{
    FILE *status = fopen("/proc/self/status", "r");
    require(status);
    size_t bytes = 0;
    for (char line[256]; fgets(line, sizeof line, status);) {
        if (strstr(line, "RssAnon") || strstr(line, "RssShmem"))
            bytes += strtoull(strchr(line, ':') + 1, NULL, 10) * KIB;
    }
    fclose(status);
    return bytes;
}

struct member {
    int number;
    struct blob metadata;
};

static void raise_file_limit(void)
{
    struct rlimit files;
    getrlimit(RLIMIT_NOFILE, &files);
    files.rlim_cur = files.rlim_max;
    if (setrlimit(RLIMIT_NOFILE, &files) || files.rlim_max < (rlim_t)20 * PEERS)
        skip_because("this process may not open enough files");
}

/* All of them serve the child's spare pool. */
static void start_member(struct node *node, void *argument)
{
    struct member *member = argument;
    char name[32];
    tl_region_id id;
    raise_file_limit();
    pool_allow_races(&node->spare);
    snprintf(name, sizeof name, "member-%d", member->number);
    assert_ok(agent_create(name, node->config.options, &crowd[member->number]));
    assert_ok(
        pool_register(crowd[member->number], &node->spare, 0, node->spare.size, 0, "spare", &id));
    member->metadata = agent_metadata(crowd[member->number]);
}

static void release_members(struct node *node, void *argument)
{
    (void)node;
    (void)argument;
    for (int i = 0; i < PEERS; i++)
        tl_agent_release(crowd[i]);
}

TEST(idle_peers_cost_little)
{
    static const char *const setups[] = {"tcp", "shm"};
    raise_file_limit();
    for (size_t i = 0; i < COUNT_OF(setups); i++) {
        choose_setup(setups[i]);
        /* Lanes give their buffers back after the stall timeout, if that is short. */
        open_pair("stall_timeout=2s", "stall_timeout=2s", POOL_SIZE);
        assert_works(&us, peer);
        size_t threads = count_entries("/proc/self/task"), files = count_entries("/proc/self/fd");
        size_t memory = resident_bytes();
        tl_peer *peers[PEERS];
        for (int number = 0; number < PEERS; number++) {
            struct member member = {number};
            CALL(&them, start_member, &member);
            peers[number] = add_peer(member.metadata);
        }
        assert_int_equal(count_entries("/proc/self/fd"), files);
        for (int number = 0; number < PEERS; number++)
            assert_works(&us, peers[number]);
        assert_int_equal(count_entries("/proc/self/task"), threads);
        if (IS_SANITIZED)
            pause_for(2500 * MILLISECOND);
        else
            assert_eventually(resident_bytes() < memory + 32 * KIB * PEERS);
        for (int number = 0; number < PEERS; number++)
            assert_works(&us, peers[number]);
        DO(&them, release_members);
        start_over();
    }
}

TEST(peers_that_all_dial_at_once_are_all_let_in)
{
    static struct raw_link links[300]; /* more than an agent greets at a time */
    open_pair("", "", 4 * KIB);
    struct contact target = contact_in(child_metadata(&them));
    for (size_t i = 0; i < COUNT_OF(links); i++)
        links[i] = raw_connect(&target);
    pause_for(50 * MILLISECOND); /* as a handshake across a network may take */
    for (size_t i = 0; i < COUNT_OF(links); i++) {
        raw_greet(&links[i], &target, 0);
        raw_close(&links[i]);
    }
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {CASE(idle_peers_cost_little),
                                       CASE(peers_that_all_dial_at_once_are_all_let_in)};
    return RUN_SUITE(tests, "tcp");
}
