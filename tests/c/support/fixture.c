#include "support/fixture.h"

#include "support/leases.h"
#include "support/proxy.h"

#include <unistd.h>

#define MAX_KEPT 8192
#define SKIPPED 77

/* The packed path alone, and the direct one wherever it may be taken. */
#define RDMA_SETUPS(library, suffix, device, kind)                                              \
    {library suffix, "transports=" library " rdma_direct=off rdma_devices=" device, library,    \
     .rdma = (kind)},                                                                           \
    {                                                                                           \
        library suffix "_direct", "transports=" library " rdma_direct=on rdma_devices=" device, \
            library, .rdma = (kind), .is_direct = true                                          \
    }

static const struct setup setups[] = {
    {"shm", "", "shm"},
    {"shm_mapped", "", "shm", {SHAREABLE}, {SHAREABLE}, true},
    {"shm_cma", "cma=on", "shm"},
    {"tcp", "transports=tcp", "tcp"},
    {"tcp_streams", "transports=tcp streams=4", "tcp"},
    {"tls", "transports=tcp streams=2 encrypt=on secret=correct-horse-battery-staple", "tcp"},
    RDMA_SETUPS("ucx", "", "tcp", UCX_ON_TCP),
    RDMA_SETUPS("libfabric", "", "tcp", FABRIC_ON_TCP),
    RDMA_SETUPS("ucx", "_verbs", "rxe0", UCX_ON_VERBS),
    RDMA_SETUPS("libfabric", "_verbs", "rxe0", FABRIC_ON_VERBS),
    {"ucx_nics", "transports=ucx rdma_devices=tcp,tcp,tcp streams=3", "ucx", .rdma = UCX_ON_TCP,
     .is_direct = true},
    {"gpu_ipc", "", "shm", {GPU_BLOCK, 0}, {GPU_BLOCK, 0}, true},
    {"gpu_vmm", "", "shm", {GPU_CHUNKS, 1}, {GPU_CHUNKS, 0}, true},
    {"gpu_staged", "", "shm", {GPU_PRIVATE, 0}, {GPU_PRIVATE, 1}},
    {"gpu_tcp", "transports=tcp streams=2", "tcp", {GPU_BLOCK, 0}, {GPU_BLOCK, 1}},
    {"gpu_fabric", "transports=tcp streams=2", "tcp", {GPU_FABRIC, 1}, {GPU_FABRIC, 0}, true},
    {"gpu_fabric_shm", "", "shm", {GPU_FABRIC, 1}, {GPU_FABRIC, 0}, true},
    {"gpu_rdma",
     "transports=libfabric rdma_devices=tcp streams=2",
     "libfabric",
     {GPU_BLOCK, 0},
     {GPU_BLOCK, 1},
     .rdma = FABRIC_ON_TCP},
    {"gpu_and_host", "", "shm", {GPU_BLOCK, 1}, {SHAREABLE}},
    {"host_and_gpu", "transports=tcp", "tcp", {HOST}, {GPU_BLOCK, 0}},
};

const struct setup *setup;
struct node us;
struct child them, bystander;
tl_peer *self, *peer;

static struct handles {
    tl_transfer *transfer;
    tl_layout *layout;
    tl_peer *peer;
} kept[MAX_KEPT];
static size_t kept_count;

void choose_setup(const char *name)
{
    for (setup = setups; strcmp(setup->name, name) != 0;) {
        if (++setup == setups + COUNT_OF(setups)) {
            fprintf(stderr, "there is no set-up '%s'\n", name);
            exit(2);
        }
    }
}

static void forget_towline_variables(void)
{
    for (char **entry = environ; *entry;) {
        char name[256];
        snprintf(name, sizeof name, "%.*s", (int)strcspn(*entry, "="), *entry);
        bool is_ours = strncmp(name, "TOWLINE_", strlen("TOWLINE_")) == 0 &&
                       strcmp(name, "TOWLINE_GPU_RUNTIME") != 0;
        entry = is_ours && unsetenv(name) == 0 ? environ : entry + 1;
    }
}

void need_rdma_library(const char *options)
{
    tl_agent *agent = NULL;
    if (agent_create("probe", options, &agent) &&
        (strstr(tl_last_error(), "No such file") || strstr(tl_last_error(), "too old"))) {
        printf("skipped: %s\n", tl_last_error());
        exit(SKIPPED);
    }
    tl_agent_release(agent);
}

void prepare_suite(int argc, char **argv, const char *setup_name)
{
    serve_if_child(argc, argv);
    setvbuf(stdout, NULL, _IOLBF, 0);
    forget_towline_variables();
    int next = 1;
    if (!setup_name)
        setup_name = next < argc ? argv[next++] : setups[0].name;
    choose_setup(setup_name);
    if (setup->rdma)
        need_rdma_library(setup->options);
    if (next < argc)
        cmocka_set_test_filter(argv[next]);
}

void release_handles(void)
{
    release_lease();
    while (kept_count) {
        struct handles *handles = &kept[--kept_count];
        tl_transfer_release(handles->transfer);
        tl_layout_release(handles->layout);
        tl_peer_release(handles->peer);
    }
}

int clean_up(void **state)
{
    release_handles();
    node_close(&us);
    proxy_close();
    self = peer = NULL;
    bool them_ended_well = child_end(&them), bystander_ended_well = child_end(&bystander);
    if (state)
        random_seed(0);
    return them_ended_well && bystander_ended_well ? 0 : -1;
}

void start_over(void)
{
    require(clean_up(NULL) == 0);
}

struct config config_for(const char *name, const char *options, size_t pool_size)
{
    struct config config = {.pool_size = pool_size, .placement = setup->theirs};
    snprintf(config.name, sizeof config.name, "%s", name);
    snprintf(config.options, sizeof config.options, "%s %s", setup->options, options);
    return config;
}

void open_us(const char *options, size_t pool_size)
{
    struct config config = config_for("us", options, pool_size);
    config.placement = setup->ours;
    node_open(&us, &config);
    self = tl_agent_self(us.agent);
}

void open_child(struct child *child, const char *name, const char *options, size_t pool_size)
{
    struct config config = config_for(name, options, pool_size);
    child_spawn(child, NULL);
    child_open(child, &config);
}

void open_pair(const char *our_options, const char *their_options, size_t pool_size)
{
    open_child(&them, "them", their_options, pool_size);
    open_us(our_options, pool_size);
    peer = add_peer(child_metadata(&them));
}

void connect_pair(void)
{
    open_pair("", "", POOL_SIZE);
    assert_string_equal(assert_works(&us, peer), setup->transport);
}

static void keep(struct handles handles)
{
    require(kept_count < MAX_KEPT);
    kept[kept_count++] = handles;
}

tl_peer *add_peer(struct blob metadata)
{
    tl_peer *added;
    assert_ok(tl_peer_add(us.agent, metadata.bytes, metadata.size, &added));
    keep((struct handles){.peer = added});
    return added;
}

tl_layout *keep_layout(tl_layout *layout)
{
    keep((struct handles){.layout = layout});
    return layout;
}

tl_transfer *keep_transfer(tl_transfer *transfer)
{
    keep((struct handles){.transfer = transfer});
    return transfer;
}

tl_layout *layout_of(tl_peer *owner, tl_region_id region, tl_run run)
{
    tl_layout *layout;
    assert_ok(tl_layout_create(owner, region, &run, 1, &layout));
    return keep_layout(layout);
}

tl_layout *main_blocks(uint64_t size, uint64_t count)
{
    return layout_of(self, us.main.id, (tl_run){0, size, size, count});
}

tl_layout *both_of(tl_layout *first, tl_layout *second)
{
    tl_layout *layout;
    assert_ok(tl_layout_join((tl_layout *[]){first, second}, 2, &layout));
    return keep_layout(layout);
}

tl_transfer *transfer_of(tl_layout *source, tl_layout *destination)
{
    tl_transfer *transfer;
    assert_ok(tl_transfer_create(source, destination, &transfer));
    return keep_transfer(transfer);
}

tl_transfer *directed(enum direction direction, tl_layout *ours, tl_layout *theirs)
{
    return direction == READ ? transfer_of(theirs, ours) : transfer_of(ours, theirs);
}

static tl_transfer *between_main_pools(enum direction direction, tl_run run)
{
    return directed(direction, layout_of(self, us.main.id, run),
                    layout_of(peer, them.node.main.id, run));
}

tl_transfer *main_transfer(enum direction direction, uint64_t offset, uint64_t size)
{
    return between_main_pools(direction, (tl_run){offset, size, 0, 1});
}

static void allow_races(struct node *node, void *argument)
{
    (void)argument;
    pool_allow_races(&node->main);
}

tl_transfer *endless_transfer(enum direction direction)
{
    if (direction == READ)
        allow_races(&us, NULL);
    else
        DO(&them, allow_races);
    return between_main_pools(direction, (tl_run){0, us.main.size, 0, 1000000});
}

void post_until_moving(tl_transfer *transfer)
{
    assert_ok(tl_transfer_post(transfer));
    assert_eventually(transfer_info(transfer).bytes_done > 0);
    assert_status(tl_transfer_wait(transfer, 0), TL_PENDING);
}

void assert_child_not_notified(void)
{
    assert_ok(tl_notify(peer, "nothing before this", strlen("nothing before this"), NULL));
    assert_child_notified(&them, "us", "nothing before this");
}
