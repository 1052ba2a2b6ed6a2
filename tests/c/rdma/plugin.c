/* A plugin alone, in two processes. The arguments are its name and the NICs. */
#include "exec/rdma/backend.h"
#include "support/fixture.h"

#include <dlfcn.h>
#include <poll.h>
#include <signal.h>
#include <sys/mman.h>
#include <unistd.h>

#define BLOCKS 300

struct end {
    char library[16], devices[64];
    struct pool pool;
    tl_rdma_blob address, key;
};

static struct end ours, theirs;
static struct backend backend;
static void *pin, *link_to_them, *their_key;
static bool has_nic;

static void open_end(struct node *node, void *argument)
{
    (void)node;
    struct end *end = argument;
    struct nics nics;
    assert_ok(nics_find(SYSFS, end->devices, &nics));
    assert_ok(backend_open(&backend, end->library, &nics));
    pool_map(&end->pool, POOL_SIZE, (struct placement){HOST});
    tl_rdma_memory memory = {end->pool.address, POOL_SIZE, .nearest = nics_near_node(&nics, -1)};
    assert_ok(BACKEND(&backend, register_memory, backend.worker, &memory, &end->key, &pin));
    end->address = backend.traits.address;
    ours = *end;
}

static void unpin(struct node *node, void *argument)
{
    (void)node, (void)argument;
    if (pin)
        backend.table->deregister_memory(backend.worker, pin);
    pin = NULL;
}

static void close_end(struct node *node, void *argument)
{
    backend.table->stop(backend.worker);
    unpin(node, argument);
    backend_close(&backend);
    pool_unmap(&ours.pool);
}

/* Sleeps whenever the plugin lets it, so a lost wake-up fails the test. */
static void work(int other_fd)
{
    tl_rdma_arm_result armed = TL_RDMA_BUSY;
    if (!backend.table->poll(backend.worker))
        armed = backend.table->arm(backend.worker);
    struct pollfd waited[] = {{backend.traits.fd, POLLIN}, {other_fd, POLLIN}};
    if (armed != TL_RDMA_BUSY)
        require(poll(waited, 2, armed == TL_RDMA_POLLED ? 1 : PATIENCE / MILLISECOND) > 0 ||
                armed == TL_RDMA_POLLED);
}

static void serve_until_next_call(struct node *node, void *argument)
{
    (void)node, (void)argument;
    while (!is_readable(STDIN_FILENO, 0))
        work(STDIN_FILENO);
}

static void call_them(child_fn *function, void *argument, size_t size)
{
    child_begin(&them, function, argument, size);
    child_finish(&them, NULL, 0);
    child_finish(&them, argument, size);
    if (function != close_end)
        child_begin(&them, serve_until_next_call, NULL, 0);
}

static void connect_to_them(void)
{
    assert_ok(BACKEND(&backend, connect, backend.worker, theirs.address.bytes, theirs.address.size,
                      &link_to_them));
    assert_ok(
        BACKEND(&backend, import_key, link_to_them, theirs.key.bytes, theirs.key.size, &their_key));
}

static int open_both(void **state)
{
    (void)state;
    theirs = ours;
    child_spawn(&them, NULL);
    CALL(&them, open_end, &theirs);
    child_begin(&them, serve_until_next_call, NULL, 0);
    open_end(NULL, &ours);
    connect_to_them();
    return 0;
}

static int close_both(void **state)
{
    backend.table->disconnect(link_to_them);
    backend.table->drop_key(their_key);
    close_end(NULL, NULL);
    if (them.pid)
        call_them(close_end, NULL, 0);
    return clean_up(state);
}

/* Blocks of growing sizes, in the opposite order at the far end. */
static tl_rdma_batch *post(enum direction direction)
{
    static tl_rdma_operation operations[BLOCKS];
    static tl_rdma_batch batch;
    for (uint64_t i = 0, offset = 0; i < BLOCKS; offset += operations[i++].size) {
        uint64_t size = 1 + i * i / 4;
        operations[i] = (tl_rdma_operation){pin, their_key, ours.pool.address + offset,
                                            theirs.pool.address + POOL_SIZE - offset - size, size};
    }
    batch = (tl_rdma_batch){operations, BLOCKS, direction == WRITE, TL_PENDING};
    backend.table->post(link_to_them, &batch);
    return &batch;
}

static tl_status finish(const tl_rdma_batch *batch)
{
    for (int64_t give_up_at = clock_now() + PATIENCE; batch->status == TL_PENDING; work(-1))
        require(clock_now() < give_up_at);
    return batch->status;
}

static void check_holds(struct node *node, void *expected)
{
    (void)node;
    assert_same_bytes(ours.pool.bytes - GUARD, expected, POOL_SIZE + 2 * GUARD);
}

static void assert_moves(enum direction direction)
{
    uint8_t *near = pool_pattern(&ours.pool), *far = pool_pattern(&theirs.pool);
    const tl_rdma_batch *batch = post(direction);
    assert_ok(finish(batch));
    for (const tl_rdma_operation *at = batch->operations; at < batch->operations + BLOCKS; at++) {
        uint8_t *here = near + GUARD + (at->local - ours.pool.address);
        uint8_t *there = far + GUARD + (at->remote - theirs.pool.address);
        memcpy(direction == READ ? here : there, direction == READ ? there : here, at->size);
    }
    check_holds(NULL, near);
    call_them(check_holds, far, POOL_SIZE + 2 * GUARD);
    free(near);
    free(far);
}

TEST(a_read_lands_every_block_and_nothing_else)
{
    assert_moves(READ);
}

TEST(a_write_has_landed_when_it_ends)
{
    assert_moves(WRITE);
}

TEST(disconnecting_takes_back_a_read_from_a_frozen_peer)
{
    assert_moves(READ);
    child_freeze(&them);
    const tl_rdma_batch *batch = post(READ);
    backend.table->disconnect(link_to_them);
    require(finish(batch) == TL_ERR_CANCELLED || (has_nic && batch->status == TL_OK));
    backend.table->drop_key(their_key);
    pool_fill(&ours.pool, random_next());
    child_thaw(&them);
    for (int64_t until = clock_now() + 100 * MILLISECOND; clock_now() < until;)
        backend.table->poll(backend.worker);
    assert_pool_untouched(&ours.pool);
    connect_to_them();
    assert_moves(READ);
}

TEST(disconnecting_while_it_connects_is_harmless)
{
    if (!has_nic && !strcmp(ours.library, "ucx"))
        skip_because("over TCP, UCX may abort when a reader vanishes");
    for (int turns = 0; turns < 300; turns += 1 + turns) {
        const tl_rdma_batch *batch = post(READ);
        for (int turn = 0; turn < turns; turn++) {
            backend.table->poll(backend.worker);
            pause_for(200 * MICROSECOND);
        }
        backend.table->disconnect(link_to_them);
        finish(batch);
        backend.table->drop_key(their_key);
        connect_to_them();
    }
    pool_fill(&ours.pool, random_next());
    assert_moves(READ);
}

/* Without one, libfabric's peers send credits, and may crash as they close on an unread one. */
TEST(libfabric_serves_verbs_through_a_shared_receive_queue)
{
    if (!has_nic || strcmp(ours.library, "libfabric") != 0)
        skip_because("it concerns libfabric's verbs alone");
    char line[256] = "";
    FILE *listing = popen("rdma resource show srq", "r"); /* NOLINT(cert-env33-c) */
    require(listing && fread(line, 1, sizeof line - 1, listing) < sizeof line && !pclose(listing));
    assert_contains(line, "rdma_plugin");
}

TEST(a_revoked_key_is_refused)
{
    if (!has_nic && !strcmp(ours.library, "ucx"))
        skip_because("UCX checks no key over TCP");
    assert_moves(READ);
    call_them(unpin, NULL, 0);
    pool_fill(&ours.pool, random_next());
    assert_status(finish(post(WRITE)), TL_ERR_DISCONNECTED);
    uint8_t *untouched = pool_pattern(&theirs.pool);
    call_them(check_holds, untouched, POOL_SIZE + 2 * GUARD);
    free(untouched);
}

TEST(a_short_address_or_key_is_refused)
{
    void *result;
    require(BACKEND(&backend, connect, backend.worker, "", 0, &result) < 0);
    assert_fails(BACKEND(&backend, import_key, link_to_them, theirs.key.bytes, 7, &result),
                 TL_ERR_PROTOCOL, "its key");
}

struct process_state {
    uintptr_t handlers[NSIG];
    uint8_t code[5][16];
    bool has_settings;
};

/* The libraries hook the allocator by rewriting the start of these functions. */
static void get_state(struct node *node, void *argument)
{
    (void)node;
    static const char *const hooked[] = {"mmap", "munmap", "mremap", "madvise", "brk"};
    struct process_state *state = argument;
    for (int number = 1; number < NSIG; number++) {
        struct sigaction action = {0};
        sigaction(number, NULL, &action);
        state->handlers[number] = (uintptr_t)action.sa_handler;
    }
    void *libc = dlopen("libc.so.6", RTLD_LAZY | RTLD_NOLOAD);
    for (size_t i = 0; i < COUNT_OF(hooked); i++)
        memcpy(state->code[i], dlsym(libc, hooked[i]), sizeof *state->code);
    state->has_settings =
        getenv("UCX_MEM_EVENTS") || getenv("FI_MR_CACHE_MONITOR") || getenv("FI_OFI_RXM_USE_SRX");
}

TEST(signals_the_allocator_and_the_environment_are_left_alone)
{
    static struct process_state before, after;
    theirs = ours;
    child_spawn(&them, NULL);
    CALL(&them, get_state, &before);
    CALL(&them, open_end, &theirs);
    CALL(&them, get_state, &after);
    DO(&them, close_end);
    assert_same_bytes(&after, &before, sizeof before);
}

#define CONNECTED(test) cmocka_unit_test_setup_teardown(test, open_both, close_both)

int main(int argc, char **argv)
{
    serve_if_child(argc, argv);
    require(argc >= 3);
    snprintf(ours.library, sizeof ours.library, "%s", argv[1]);
    snprintf(ours.devices, sizeof ours.devices, "%s", argv[2]);
    has_nic = strncmp(ours.devices, "tcp", 3) != 0;
    char options[128];
    snprintf(options, sizeof options, "transports=%s rdma_devices=%s", argv[1], argv[2]);
    need_rdma_library(options);
    argv[2] = argv[0];
    argv += 2, argc -= 2;
    const struct CMUnitTest tests[] = {
        CONNECTED(a_read_lands_every_block_and_nothing_else),
        CONNECTED(a_write_has_landed_when_it_ends),
        CONNECTED(disconnecting_takes_back_a_read_from_a_frozen_peer),
        CONNECTED(disconnecting_while_it_connects_is_harmless),
        CONNECTED(libfabric_serves_verbs_through_a_shared_receive_queue),
        CONNECTED(a_revoked_key_is_refused),
        CONNECTED(a_short_address_or_key_is_refused),
        CASE(signals_the_allocator_and_the_environment_are_left_alone),
    };
    return RUN_SUITE(tests, "tcp");
}
