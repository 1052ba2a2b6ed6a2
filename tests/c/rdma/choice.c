/* When RDMA is used, and what happens when it cannot be. The argument is the library. */
#include "platform/fd.h"
#include "platform/libraries.h"
#include "platform/nics.h"
#include "rdma/observe.h"
#include "support/forge.h"
#include "support/raw_link.h"

#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

static const char *library, *other_library;

/* `transports` has a %s for the library. The text lasts for a few more calls. */
static const char *options(const char *transports, const char *more)
{
    static char texts[4][200];
    static unsigned turn;
    const char *rest = strstr(transports, "%s");
    char *text = texts[turn++ % COUNT_OF(texts)];
    snprintf(text, sizeof *texts, "transports=%.*s%s%s rdma_devices=tcp %s",
             (int)(rest - transports), transports, library, rest + 2, more);
    return text;
}

TEST(the_order_of_transports_is_followed)
{
    static const char *const orders[][3] = {{"%s,tcp", NULL, "shm: left out"},
                                            {"%s,shm", NULL, ""},
                                            {"shm,%s,tcp", "shm", ""},
                                            {"tcp,%s", "tcp", "`transports` prefers another"}};
    for (size_t i = 0; i < COUNT_OF(orders); i++) {
        open_pair(options(orders[i][0], ""), options("shm,%s,tcp", ""), POOL_SIZE);
        assert_uses(orders[i][1] ?: library, orders[i][2]);
        assert_string_equal(peer_info(peer).transport, orders[i][1] ?: library);
        start_over();
    }
}

TEST(a_peer_without_it_is_reached_over_tcp_with_a_warning)
{
    capture_log();
    open_pair(options("%s,tcp", "log=warn"), "transports=tcp", POOL_SIZE);
    assert_uses("tcp", "the peer has no RDMA (ucx and libfabric: left out of `transports`");
    assert_contains(captured_log(), "data for 'them' goes over tcp instead of RDMA");
    assert_int_equal(rdma_fallbacks(), 0);
}

TEST(a_peer_with_the_other_library_is_reached_over_tcp)
{
    char theirs[64];
    snprintf(theirs, sizeof theirs, "transports=%s,tcp rdma_devices=tcp", other_library);
    tl_agent *probe;
    if (agent_create("probe", theirs, &probe))
        skip_because(tl_last_error());
    tl_agent_release(probe);
    open_pair(options("%s,tcp", ""), theirs, POOL_SIZE);
    assert_uses("tcp", "give both ends the same `transports`");
}

TEST(no_data_goes_over_tcp_unless_that_is_allowed)
{
    open_pair(options("%s", ""), "transports=tcp", POOL_SIZE);
    for (int round = 0; round < 2; round++) {
        assert_fails(run(main_transfer(WRITE, 0, 100)), TL_ERR_UNREACHABLE, "the peer has no RDMA");
        assert_contains(tl_last_error(), "add tcp to `transports`");
    }
    assert_child_not_notified();
    DO(&them, check_main_untouched);
}

static void check_library_is_missing(struct node *node, void *argument)
{
    (void)node;
    tl_agent *agent;
    assert_fails(agent_create("strict", argument, &agent), TL_ERR_UNSUPPORTED,
                 "/no/such/folder/lib");
    assert_contains(tl_last_error(), "conda install");

    capture_log();
    assert_ok(agent_create("lenient", "rdma_devices=tcp log=warn", &agent));
    struct node them_too;
    node_open(&them_too, &(struct config){"tcp only", "transports=tcp", 4 * KIB});
    struct blob metadata = agent_metadata(them_too.agent);
    tl_transfer *note;
    assert_ok(tl_peer_add(agent, metadata.bytes, metadata.size, &peer));
    assert_ok(tl_notify(peer, "", 0, &note));
    assert_ends(note, TL_OK);
    assert_contains(captured_log(), "goes over tcp instead of RDMA: ucx: /no/such/folder/libucp");
    assert_contains(peer_info(peer).explanation, "libfabric: /no/such/folder/libfabric");
    tl_transfer_release(note);
    tl_peer_release(peer);
    node_close(&them_too);
    tl_agent_release(agent);
    restore(NULL);
}

TEST(a_missing_library_is_an_error_if_it_was_named_and_otherwise_a_warning)
{
    char named[200];
    snprintf(named, sizeof named, "%s", options("%s,tcp", ""));
    setenv("TOWLINE_RDMA_LIBRARY_DIR", "/no/such/folder", 1);
    child_spawn(&them, NULL);
    CALL(&them, check_library_is_missing, &named);
}

static void *open_an_agent(void *settings)
{
    tl_agent *agent;
    assert_ok(agent_create("one of many", settings, &agent));
    tl_agent_release(agent);
    return NULL;
}

struct preloading {
    char settings[200], path[PATH_MAX];
};

static void preload_and_open_many(struct node *node, void *argument)
{
    (void)node;
    struct preloading *preloading = argument;
    pthread_t threads[16];
    require(dlopen(preloading->path, RTLD_NOW | RTLD_GLOBAL));
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        require(pthread_create(&threads[i], NULL, open_an_agent, preloading->settings) == 0);
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        pthread_join(threads[i], NULL);
}

TEST(a_copy_that_is_loaded_already_is_the_one_that_agents_share)
{
    if (IS_SANITIZED)
        skip_because("a copy with its own settings hooks the allocator, as the sanitizer has");
    struct preloading preloading;
    snprintf(preloading.settings, sizeof preloading.settings, "%s", options("%s", ""));
    snprintf(preloading.path, sizeof preloading.path, "%s",
             library_path(library_loaded(strcmp(library, "ucx") == 0 ? "libucp" : "libfabric")));
    setenv("TOWLINE_RDMA_LIBRARY_DIR", "/no/such/folder", 1);
    child_spawn(&them, NULL);
    CALL(&them, preload_and_open_many, &preloading);
}

static void check_nothing_is_loaded(struct node *node, void *argument)
{
    (void)node, (void)argument;
    FILE *maps = fopen("/proc/self/maps", "r");
    require(maps);
    for (char line[512]; fgets(line, sizeof line, maps);)
        require(!strstr(line, "libucp") && !strstr(line, "libfabric") && !strstr(line, "-ucx.so"));
    fclose(maps);
}

TEST(without_a_nic_nothing_is_loaded)
{
    struct nics nics;
    if (nics_find(SYSFS, NULL, &nics) == TL_OK)
        skip_because("this machine has an RDMA NIC");
    open_pair("transports=", "transports=tcp", 4 * KIB);
    open_child(&bystander, "bystander", "transports=", 4 * KIB);
    assert_uses("tcp", "ucx and libfabric: this host has no RDMA NIC");
    DO(&bystander, check_nothing_is_loaded);
}

TEST(a_nic_at_both_ends_is_used_unasked)
{
    struct nics nics;
    if (!getenv("SOFT_ROCE_DEV") || nics_find(SYSFS, NULL, &nics))
        skip_because("it needs the NIC that on-verbs makes up");
    open_pair("transports=", "transports=ucx,libfabric,tcp", POOL_SIZE);
    assert_uses("ucx", "shm: the peer does not offer it");
}

TEST(encryption_rules_it_out)
{
    static const char encrypted[] = "encrypt=on secret=correct-horse-battery-staple";
    tl_agent *agent;
    tl_status status = agent_create("us", options("%s,tcp", encrypted), &agent);
    if (strstr(tl_last_error(), "tls plugin"))
        skip_because("there is no tls plugin");
    assert_fails(status, TL_ERR_UNSUPPORTED, "rules RDMA out");
    char lenient[128];
    snprintf(lenient, sizeof lenient, "transports= rdma_devices=tcp %s", encrypted);
    open_pair(lenient, encrypted, 4 * KIB);
    assert_uses("tcp", "rules RDMA out");
}

TEST(a_forked_child_is_told_why_it_has_none)
{
    if (IS_SANITIZED)
        skip_because("sanitizers cannot start threads after forking a process that has some");
    open_us(options("%s", ""), 4 * KIB);
    pid_t forked = fork();
    tl_agent *agent;
    if (forked == 0)
        _exit(!agent_create("fork", options("%s", ""), &agent) ||
              !strstr(tl_last_error(), "spawn"));
    int status;
    require(forked > 0 && waitpid(forked, &status, 0) == forked && status == 0);
}

TEST(gpu_memory_that_cannot_be_pinned_is_packed)
{
    if (!getenv("GPU_STANDIN"))
        skip_because("it needs the stand-in for CUDA, which UCX would try to use");
    for (int is_ours = 0; is_ours < 2; is_ours++) {

        struct config ours = config_for("us", options("%s,tcp", "rdma_direct=on"), POOL_SIZE),
                      theirs = config_for("them", options("%s,tcp", ""), POOL_SIZE);
        (is_ours ? &ours : &theirs)->placement = (struct placement){GPU_BLOCK, 1};
        child_spawn(&them, NULL);
        child_open(&them, &theirs);
        node_open(&us, &ours);
        peer = add_peer(child_metadata(&them));
        await_pinning(us.agent);
        DO(&them, await_pinning_in);
        assert_uses(library, "has no GPU support");
        assert_contains(peer_info(peer).explanation, is_ours ? "our region" : "the peer's region");
        assert_int_equal(rdma_fallbacks(), 1);
        start_over();
    }
}

static struct raw_link dial_them(void)
{
    struct contact target = contact_in(child_metadata(&them));
    struct raw_link link = raw_dial(&target, 0);
    raw_open_stream(&link, true);
    return link;
}

static struct frame ask_for_rkey(struct raw_link *link, uint64_t key)
{
    raw_send_header(link, (struct frame){FRAME_GET_RKEY, .value = key});
    struct frame answer = raw_receive_frame(link);
    assert_int_equal(answer.type, FRAME_RKEY);
    return answer;
}

struct restricted {
    uint32_t flags;
    tl_region_id id;
};

static void register_restricted(struct node *node, void *argument)
{
    struct restricted *region = argument;
    assert_ok(pool_register(node->agent, &node->main, 0, node->main.size, region->flags, NULL,
                            &region->id));
    await_pinning(node->agent);
}

static void deregister_restricted(struct node *node, void *region)
{
    assert_ok(tl_deregister(node->agent, ((struct restricted *)region)->id));
}

TEST(a_target_grants_only_its_regions_and_tells_of_their_end)
{
    open_child(&them, "them", options("%s", ""), 4 * KIB);
    DO(&them, await_pinning_in);
    struct raw_link link = dial_them();
    uint64_t key = them.node.main.id;
    for (uint64_t wrong = 0; wrong < 2; wrong++) {
        struct frame answer = ask_for_rkey(&link, key ^ wrong);
        assert_int_equal(answer.refusal, wrong ? REFUSAL_GONE : REFUSAL_NONE);
        assert_int_equal(answer.body_size == 0, wrong);
    }
    DO(&them, deregister_main);
    struct frame news = raw_receive_frame(&link);
    require(news.type == FRAME_RKEY_REVOKED && news.value == key);
    raw_close(&link);
}

TEST(no_key_has_more_rights_than_its_region)
{
    open_us(options("%s", ""), 4 * KIB);
    bool enforces_rights = workers_of(us.agent->rdma.running)->backend.traits->enforces_rights;
    require(!enforces_rights || strcmp(library, "ucx") != 0);
    open_child(&them, "them", options("%s", ""), 4 * KIB);
    struct raw_link link = dial_them();
    struct restricted regions[] = {{TL_REGION_LEASE_ONLY}, {TL_REGION_READ_ONLY}};
    for (size_t i = 0; i < COUNT_OF(regions); i++) {
        CALL(&them, register_restricted, &regions[i]);
        struct frame answer = ask_for_rkey(&link, regions[i].id);
        bool may_have_key = i && enforces_rights;
        assert_int_equal(answer.refusal, may_have_key ? REFUSAL_NONE : REFUSAL_UNMAPPED);
        assert_int_equal(answer.body_size != 0, may_have_key);
        /* The asker keeps a refusal too, until it is told. */
        CALL(&them, deregister_restricted, &regions[i]);
        assert_int_equal(raw_receive_frame(&link).type, FRAME_RKEY_REVOKED);
    }
    raw_close(&link);
}

TEST(a_malformed_grant_fails_the_link)
{
    static const struct frame answers[] = {
        {FRAME_RKEY},
        {FRAME_RKEY, .body_size = 2},
        {FRAME_RKEY, .value = 1, .body_size = 40},
        {FRAME_RKEY, .refusal = REFUSAL_UNMAPPED, .body_size = 3}};
    open_pair(options("%s,tcp", ""), "transports=tcp", 4 * KIB);
    struct contact impostor = contact_in(child_metadata(&them));
    DO(&them, close_node);
    int listener = raw_listen(&impostor);
    for (size_t i = 0; i < COUNT_OF(answers); i++) {
        tl_transfer *read = main_transfer(READ, 0, 100);
        assert_ok(tl_transfer_post(read));
        struct raw_link link = raw_accept(listener);
        raw_welcome(&link, &impostor);
        raw_open_stream(&link, false);
        assert_int_equal(raw_receive_frame(&link).type, FRAME_GET_RKEY);
        raw_send_frame(&link, &(struct raw_frame){answers[i]});
        assert_ends(read, TL_ERR_PROTOCOL);
        raw_close(&link);
    }
    fd_close(&listener);
    assert_pool_untouched(&us.main);
}

static void start_with_few_descriptors(struct node *node, void *argument)
{
    const char *text = argument;
    struct rlimit usual;
    getrlimit(RLIMIT_NOFILE, &usual);
    for (size_t spare = 1; spare < 48; spare++) {
        int numbers[48];
        require(fd_forecast(numbers, spare) == spare);
        setrlimit(RLIMIT_NOFILE, &(struct rlimit){(rlim_t)numbers[spare - 1] + 1, usual.rlim_max});
        tl_agent *agent = NULL;
        tl_status status = agent_create("few", text, &agent);
        setrlimit(RLIMIT_NOFILE, &usual);
        tl_agent_release(agent);
        if (!status)
            return;
    }
    require(false);
}

TEST(starting_with_too_few_descriptors_is_an_error)
{
    char text[200];
    snprintf(text, sizeof text, "%s", options("%s", "log=off"));
    child_spawn(&them, NULL);
    CALL(&them, start_with_few_descriptors, &text);
}

int main(int argc, char **argv)
{
    serve_if_child(argc, argv);
    require(argc >= 2);
    library = argv[1];
    other_library = strcmp(library, "ucx") == 0 ? "libfabric" : "ucx";
    need_rdma_library(options("%s", ""));
    argv[1] = argv[0];
    argv++, argc--;
    const struct CMUnitTest tests[] = {
        CASE(the_order_of_transports_is_followed),
        CASE(a_peer_without_it_is_reached_over_tcp_with_a_warning),
        CASE(a_peer_with_the_other_library_is_reached_over_tcp),
        CASE(no_data_goes_over_tcp_unless_that_is_allowed),
        CASE(a_missing_library_is_an_error_if_it_was_named_and_otherwise_a_warning),
        CASE(a_copy_that_is_loaded_already_is_the_one_that_agents_share),
        CASE(without_a_nic_nothing_is_loaded),
        CASE(a_nic_at_both_ends_is_used_unasked),
        CASE(encryption_rules_it_out),
        CASE(a_forked_child_is_told_why_it_has_none),
        CASE(starting_with_too_few_descriptors_is_an_error),
        CASE(gpu_memory_that_cannot_be_pinned_is_packed),
        CASE(a_target_grants_only_its_regions_and_tells_of_their_end),
        CASE(no_key_has_more_rights_than_its_region),
        CASE(a_malformed_grant_fails_the_link),
    };
    return RUN_SUITE(tests, "tcp");
}
