/* A plugin alone, in up to three processes. The arguments are its name and the NIC. */
#include "platform/environment.h"
#include "platform/loader.h"
#include "rdma/library.h"
#include "support/fixture.h"

#include <dlfcn.h>
#include <linux/capability.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <poll.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

#define BLOCKS 300
#define MAX_MESSAGES 32768
#define ALL_RIGHTS (TL_RDMA_LOCAL_WRITE | TL_RDMA_REMOTE_READ | TL_RDMA_REMOTE_WRITE)
#define PLUGIN(call, ...) plugin_result(&table->plugin, table->call(__VA_ARGS__))

/* What another process needs to know of a worker. */
struct end {
    char library[16], device[64];
    struct pool pool;
    tl_rdma_blob address, key;
};

/* This process's way to another's worker. */
struct route {
    struct end end;
    void *endpoint, *channel;
};

static struct end ours;
static struct route theirs, other; /* in a child, `theirs` leads to the parent */
static const tl_rdma *table;
static tl_rdma_traits traits;
static void *worker, *registration;
static bool has_nic;
static size_t batches_pending;
static uint32_t last_number;

static struct {
    size_t count;
    bool has_come[MAX_MESSAGES];
} inbox;

/* A message begins with its number, which seeds the rest. One that is too short for that is
 * numbered by its size. */
static uint8_t *make_message(uint32_t number, size_t size)
{
    uint8_t *bytes = allocate(size);
    fill_pattern(bytes, size, size < sizeof number ? size : number ^ size << 32);
    if (size >= sizeof number)
        memcpy(bytes, &number, sizeof number);
    return bytes;
}

static void on_received(void *owner, const void *message, size_t size)
{
    uint32_t number = (uint32_t)size;
    if (size >= sizeof number)
        memcpy(&number, message, sizeof number);
    require(owner == &inbox && number < MAX_MESSAGES && !inbox.has_come[number]);
    uint8_t *expected = make_message(number, size);
    assert_same_bytes(message, expected, size);
    free(expected);
    inbox.has_come[number] = true;
    inbox.count++;
}

static void on_ended(void *owner, tl_rdma_batch *batch)
{
    require(owner == &inbox && batch->status != TL_PENDING && batches_pending--);
}

static tl_status open_worker(const struct end *end)
{
    struct nics nics;
    struct overlay overlay;
    const char *path;
    assert_ok(nics_find(SYSFS, end->device, &nics));
    assert_ok(rdma_library_start(end->library, &nics, &table, &path));
    assert_ok(overlay_begin(&overlay, table->preferences ?: (const char *const[]){NULL}));
    tl_status status =
        PLUGIN(open, nics.at, &(tl_rdma_events){&inbox, on_received, on_ended}, &traits, &worker);
    overlay_end(&overlay);
    return status;
}

static void deregister(struct node *node, void *argument)
{
    if (registration)
        table->deregister_memory(worker, registration);
    registration = NULL;
}

static void register_pool(unsigned rights)
{
    deregister(NULL, NULL);
    tl_rdma_memory memory = {ours.pool.address, POOL_SIZE, rights};
    assert_ok(PLUGIN(register_memory, worker, &memory, &ours.key, &registration));
}

static void open_end(struct node *node, void *argument)
{
    ours = *(struct end *)argument;
    memset(&inbox, 0, sizeof inbox);
    last_number = sizeof last_number;
    assert_ok(open_worker(&ours));
    pool_map(&ours.pool, POOL_SIZE, (struct placement){HOST});
    register_pool(ALL_RIGHTS);
    ours.address = traits.address;
    *(struct end *)argument = ours;
}

/* Sleeps whenever the plugin lets it, so a lost wake-up fails the test. */
static void work(int other_fd)
{
    tl_rdma_arm_result armed = table->poll(worker) ? TL_RDMA_BUSY : table->arm(worker);
    struct pollfd waited[] = {{traits.fd, POLLIN}, {other_fd, POLLIN}};
    if (armed != TL_RDMA_BUSY)
        require(poll(waited, 2, armed == TL_RDMA_POLLED ? 1 : 2 * PATIENCE / MILLISECOND) > 0 ||
                armed == TL_RDMA_POLLED);
}

#define work_until(condition, fd)                                             \
    for (int64_t give_up_at = clock_now() + PATIENCE; !(condition); work(fd)) \
    require(clock_now() < give_up_at)

static void poll_for(int64_t duration)
{
    for (int64_t until = clock_now() + duration; clock_now() < until; pause_for(100 * MICROSECOND))
        table->poll(worker);
}

static void connect_to(struct route *route)
{
    const tl_rdma_blob *address = &route->end.address;
    assert_ok(PLUGIN(connect, worker, address->bytes, address->size, &route->endpoint));
}

static void *open_channel(const struct route *route)
{
    void *channel;
    const tl_rdma_blob *address = &route->end.address;
    assert_ok(PLUGIN(open_channel, worker, address->bytes, address->size, &channel));
    return channel;
}

static void open_route(struct route *route)
{
    connect_to(route);
    route->channel = open_channel(route);
}

static void close_route(struct route *route, bool is_broken)
{
    if (route->endpoint)
        table->disconnect(route->endpoint);
    if (route->channel)
        table->close_channel(route->channel, is_broken);
    route->endpoint = route->channel = NULL;
}

static void close_end(struct node *node, void *argument)
{
    close_route(&theirs, false);
    close_route(&other, false);
    work_until(!batches_pending, -1);
    table->stop(worker);
    deregister(NULL, NULL);
    table->close(worker);
    pool_unmap(&ours.pool);
}

static void serve_until_next_call(struct node *node, void *argument)
{
    while (!is_readable(STDIN_FILENO, 0))
        work(STDIN_FILENO);
}

/* Has a child that is serving run the function, while this process serves. */
static void call(struct child *child, child_fn *function, void *argument, size_t size)
{
    child_begin(child, function, argument, size);
    child_finish(child, NULL, 0);
    work_until(is_readable(child->channel, 0), child->channel);
    child_finish(child, argument, size);
    if (function != close_end)
        child_begin(child, serve_until_next_call, NULL, 0);
}

static void meet_parent(struct node *node, void *end)
{
    theirs.end = *(struct end *)end;
    open_route(&theirs);
}

static void open_child_end(struct child *child, struct route *route)
{
    route->end = ours;
    child_spawn(child, NULL);
    CALL(child, open_end, &route->end);
    child_begin(child, serve_until_next_call, NULL, 0);
    call(child, meet_parent, &ours, sizeof ours);
    open_route(route);
}

static int open_both(void **state)
{
    open_end(NULL, &ours);
    open_child_end(&them, &theirs);
    return 0;
}

static int close_all(void **state)
{
    struct child *children[] = {&them, &bystander};
    for (size_t i = 0; i < COUNT_OF(children); i++) {
        if (children[i]->pid) {
            child_thaw(children[i]);
            call(children[i], close_end, NULL, 0);
        }
    }
    close_end(NULL, NULL);
    return clean_up(state);
}

/* Reads and writes */

/* Blocks of growing sizes, in the opposite order at the far end. */
static tl_rdma_batch *post(const struct route *route, enum direction direction)
{
    static struct posted {
        tl_rdma_batch batch;
        tl_rdma_operation operations[BLOCKS];
        tl_rdma_blob key;
    } slots[2];
    struct posted *slot = &slots[route == &other];
    const struct end *far = &route->end;
    slot->key = far->key;
    for (uint64_t i = 0, offset = 0; i < BLOCKS; offset += slot->operations[i++].size) {
        uint64_t size = 1 + i * i / 4;
        slot->operations[i] = (tl_rdma_operation){registration,
                                                  slot->key.bytes,
                                                  slot->key.size,
                                                  ours.pool.address + offset,
                                                  far->pool.address + POOL_SIZE - offset - size,
                                                  size};
    }
    slot->batch = (tl_rdma_batch){slot->operations, BLOCKS, direction == WRITE, TL_PENDING};
    batches_pending++;
    table->post(route->endpoint, &slot->batch);
    return &slot->batch;
}

static tl_status finish(const tl_rdma_batch *batch)
{
    work_until(batch->status != TL_PENDING, -1);
    return batch->status;
}

static void check_holds(struct node *node, void *expected)
{
    assert_same_bytes(ours.pool.bytes - GUARD, expected, POOL_SIZE + 2 * GUARD);
}

static void check_untouched(struct node *node, void *argument)
{
    assert_pool_untouched(&ours.pool);
}

/* Applies a batch to copies of the two pools. */
static void imitate(const tl_rdma_batch *batch, const struct route *route, uint8_t *near,
                    uint8_t *far)
{
    for (const tl_rdma_operation *at = batch->operations; at < batch->operations + BLOCKS; at++) {
        uint8_t *here = near + GUARD + (at->local - ours.pool.address);
        uint8_t *there = far + GUARD + (at->remote - route->end.pool.address);
        memcpy(batch->is_write ? there : here, batch->is_write ? here : there, at->size);
    }
}

/* Leaves both pools as it found them. */
static void assert_reads(const struct route *route)
{
    uint8_t *near = pool_pattern(&ours.pool), *far = pool_pattern(&route->end.pool);
    const tl_rdma_batch *batch = post(route, READ);
    assert_ok(finish(batch));
    imitate(batch, route, near, far);
    check_holds(NULL, near);
    pool_fill(&ours.pool, ours.pool.seed);
    free(near);
    free(far);
}

static void read_parent(struct node *node, void *argument)
{
    assert_reads(&theirs);
}

TEST(a_read_lands_every_block_and_nothing_else)
{
    assert_reads(&theirs);
    call(&them, check_untouched, NULL, 0);
}

TEST(a_write_has_landed_when_it_ends)
{
    uint8_t *near = pool_pattern(&ours.pool), *far = pool_pattern(&theirs.end.pool);
    const tl_rdma_batch *batch = post(&theirs, WRITE);
    assert_ok(finish(batch));
    imitate(batch, &theirs, near, far);
    call(&them, check_holds, far, POOL_SIZE + 2 * GUARD);
    check_untouched(NULL, NULL);
    free(near);
    free(far);
}

TEST(disconnecting_takes_back_a_read_from_a_frozen_peer)
{
    assert_reads(&theirs);
    child_freeze(&them);
    const tl_rdma_batch *batch = post(&theirs, READ);
    table->disconnect(theirs.endpoint);
    require(finish(batch) == TL_ERR_CANCELLED || (has_nic && batch->status == TL_OK));
    pool_fill(&ours.pool, random_next());
    child_thaw(&them);
    poll_for(100 * MILLISECOND);
    assert_pool_untouched(&ours.pool);
    connect_to(&theirs);
    assert_reads(&theirs);
}

static bool is_ucx(void)
{
    return !strcmp(ours.library, "ucx");
}

TEST(disconnecting_while_it_connects_is_harmless)
{
    if (!has_nic && is_ucx())
        skip_because("over TCP, UCX may abort when a reader vanishes");
    for (int turns = 0; turns < 300; turns += 1 + turns) {
        const tl_rdma_batch *batch = post(&theirs, READ);
        for (int turn = 0; turn < turns; turn++) {
            table->poll(worker);
            pause_for(200 * MICROSECOND);
        }
        table->disconnect(theirs.endpoint);
        finish(batch);
        connect_to(&theirs);
    }
    pool_fill(&ours.pool, random_next());
    assert_reads(&theirs);
}

TEST(two_endpoints_to_one_worker_close_separately)
{
    other.end = theirs.end;
    connect_to(&other);
    assert_reads(&other);
    assert_reads(&theirs);
    close_route(&other, false);
    assert_reads(&theirs);
}

/* Without one, libfabric's peers send credits, and may crash as they close on an unread one. */
TEST(libfabric_serves_verbs_through_a_shared_receive_queue)
{
    if (!has_nic || is_ucx())
        skip_because("it concerns libfabric's verbs alone");
    char line[256] = "";
    FILE *listing = popen("rdma resource show srq", "r"); /* NOLINT(cert-env33-c) */
    require(listing && fread(line, 1, sizeof line - 1, listing) < sizeof line && !pclose(listing));
    assert_contains(line, "rdma_plugin");
}

/* Keys */

static void assert_refused(enum direction direction)
{
    assert_status(finish(post(&theirs, direction)), TL_ERR_DISCONNECTED);
    call(&them, check_untouched, NULL, 0);
    check_untouched(NULL, NULL);
    table->disconnect(theirs.endpoint);
    connect_to(&theirs);
}

TEST(a_revoked_key_is_refused)
{
    if (!has_nic && is_ucx())
        skip_because("UCX checks no key over TCP");
    assert_reads(&theirs);
    call(&them, deregister, NULL, 0);
    assert_refused(WRITE);
}

struct grant {
    unsigned rights;
    tl_rdma_blob key;
};

static void register_again(struct node *node, void *argument)
{
    struct grant *grant = argument;
    register_pool(grant->rights);
    grant->key = ours.key;
}

static void get_key_for(unsigned rights)
{
    struct grant grant = {rights};
    call(&them, register_again, &grant, sizeof grant);
    theirs.end.key = grant.key;
}

TEST(a_key_allows_only_its_rights)
{
    if (!traits.enforces_rights)
        skip_because("the plugin does not claim to enforce rights here");
    get_key_for(TL_RDMA_LOCAL_WRITE | TL_RDMA_REMOTE_READ);
    assert_reads(&theirs);
    assert_refused(WRITE);
    get_key_for(TL_RDMA_LOCAL_WRITE | TL_RDMA_REMOTE_WRITE);
    assert_refused(READ);
    register_pool(0);
    assert_ok(finish(post(&theirs, WRITE)));
}

TEST(a_short_address_or_key_is_refused)
{
    void *result;
    require(PLUGIN(connect, worker, "", 0, &result) < 0);
    require(PLUGIN(open_channel, worker, "", 0, &result) < 0);
    theirs.end.key.size = 7;
    assert_refused(READ);
}

/* Messages */

static tl_status send_one(void *channel, size_t size)
{
    return PLUGIN(send, channel, make_message(++last_number, size), size);
}

/* Mostly short ones, as notifications are. */
static size_t mixed_size(size_t index)
{
    return index % 64 == 63 ? TL_MAX_RDMA_MESSAGE : 4 + random_below(index % 8 == 7 ? 9000 : 200);
}

static void send_many(void *channel, size_t count)
{
    for (size_t i = 0; i < count; i++)
        assert_ok(send_one(channel, mixed_size(i)));
}

static void send_to_parent(struct node *node, void *count)
{
    send_many(theirs.channel, *(size_t *)count);
}

static void await_messages(struct node *node, void *count)
{
    work_until(inbox.count >= *(size_t *)count, -1);
    assert_int_equal(inbox.count, *(size_t *)count);
}

static void assert_has_received(struct child *child, size_t total)
{
    call(child, await_messages, &total, sizeof total);
}

/* Sends `count` more each way, so that each side has had `total`. */
static void exchange(size_t count, size_t total)
{
    send_many(theirs.channel, count);
    call(&them, send_to_parent, &count, sizeof count);
    await_messages(NULL, &total);
    assert_has_received(&them, total);
}

/* More than sockets and receive queues hold. */
static size_t flood(void)
{
    return has_nic ? 1500 : 20000;
}

TEST(messages_of_every_size_arrive_once)
{
    size_t count = 0;
    for (size_t size = 1; size < 300; size++, count++)
        assert_ok(send_one(theirs.channel, size));
    for (size_t edge = 512; edge <= TL_MAX_RDMA_MESSAGE; edge *= 2) {
        for (size_t size = edge - 33; size <= MIN(edge + 1, TL_MAX_RDMA_MESSAGE); size++, count++)
            assert_ok(send_one(theirs.channel, size));
        assert_has_received(&them, count);
    }
}

TEST(floods_cross_beside_a_read)
{
    const tl_rdma_batch *batch = post(&theirs, READ);
    exchange(flood(), flood());
    assert_ok(finish(batch));
}

TEST(a_worker_can_send_to_itself)
{
    size_t count = 64;
    other.end = ours;
    other.channel = open_channel(&other);
    send_many(other.channel, count);
    await_messages(NULL, &count);
}

TEST(what_a_closed_channel_sent_still_arrives)
{
    for (size_t round = 1; round <= 2; round++) { /* while it connects, and once it has */
        send_many(theirs.channel, flood() / 2);
        table->close_channel(theirs.channel, false);
        theirs.channel = NULL;
        assert_has_received(&them, round * (flood() / 2));
        theirs.channel = open_channel(&theirs);
    }
}

/* That includes the peer's channel, which the libraries put on the same connection. */
TEST(closing_a_channel_disturbs_no_other)
{
    exchange(64, 64);
    for (size_t round = 2; round <= 3; round++) {
        void *second = open_channel(&theirs);
        send_many(theirs.channel, 64);
        table->close_channel(second, round == 3);
        assert_has_received(&them, round * 64);
    }
    table->close_channel(theirs.channel, true);
    theirs.channel = NULL;
    size_t count = 64, total = 128;
    call(&them, send_to_parent, &count, sizeof count);
    await_messages(NULL, &total);
}

TEST(a_broken_channel_can_be_opened_again)
{
    send_many(theirs.channel, 64);
    assert_has_received(&them, 64);
    table->close_channel(theirs.channel, true);
    theirs.channel = open_channel(&theirs);
    send_many(theirs.channel, 64);
    assert_has_received(&them, 128);
}

TEST(closing_an_endpoint_disturbs_no_channel_and_none_of_the_peer)
{
    for (size_t round = 1; round <= 3; round++) {
        assert_reads(&theirs);
        call(&them, read_parent, NULL, 0);
        exchange(64, round * 192 - 128);
        /* The last round cancels a batch. Over TCP, UCX may abort when a reader vanishes. */
        const tl_rdma_batch *batch =
            round == 3 && (has_nic || !is_ucx()) ? post(&theirs, READ) : NULL;
        size_t count = 64;
        call(&them, send_to_parent, &count, sizeof count);
        send_many(theirs.channel, count);
        table->disconnect(theirs.endpoint);
        if (batch)
            finish(batch);
        pool_fill(&ours.pool, ours.pool.seed);
        call(&them, read_parent, NULL, 0);
        exchange(64, round * 192);
        connect_to(&theirs);
    }
}

static void assert_bystander_is_served(void)
{
    send_many(other.channel, 256);
    assert_has_received(&bystander, 256);
    assert_reads(&other);
}

TEST(a_frozen_receiver_holds_up_no_other_and_loses_nothing)
{
    open_child_end(&bystander, &other);
    exchange(1, 1);
    child_freeze(&them);
    send_many(theirs.channel, flood());
    poll_for(50 * MILLISECOND);
    assert_bystander_is_served();
    child_thaw(&them);
    assert_has_received(&them, 1 + flood());
}

static void send_last_number(struct node *node, void *argument)
{
    last_number = MAX_MESSAGES - 2;
    assert_ok(send_one(theirs.channel, TL_MAX_RDMA_MESSAGE));
}

TEST(a_sender_that_freezes_in_mid_flood_holds_up_no_other)
{
    open_child_end(&bystander, &other);
    exchange(1, 1);
    size_t count = flood(), total = 2 + count;
    call(&them, send_to_parent, &count, sizeof count);
    child_freeze(&them);
    call(&bystander, send_last_number, NULL, 0);
    work_until(inbox.has_come[MAX_MESSAGES - 1], -1);
    child_thaw(&them);
    await_messages(NULL, &total);
}

static void send_regardless(struct node *node, void *count)
{
    for (size_t i = 0; i < *(size_t *)count; i++) {
        tl_status status = send_one(theirs.channel, mixed_size(i));
        require(status == TL_OK || status == TL_ERR_DISCONNECTED);
        table->poll(worker);
    }
}

TEST(a_sender_may_be_cut_off_or_die_in_mid_flood)
{
    open_child_end(&bystander, &other);
    exchange(1, 1);
    size_t count = flood() / 2;
    call(&them, send_to_parent, &count, sizeof count);
    table->close_channel(theirs.channel, true);
    theirs.channel = NULL;
    call(&them, send_regardless, &count, sizeof count);
    child_kill(&them);
    call(&bystander, send_last_number, NULL, 0);
    work_until(inbox.has_come[MAX_MESSAGES - 1], -1);
    assert_bystander_is_served();
}

TEST(a_dead_receiver_holds_up_no_other)
{
    open_child_end(&bystander, &other);
    exchange(1, 1);
    child_freeze(&them);
    send_many(theirs.channel, flood() / 2);
    child_kill(&them);
    table->close_channel(open_channel(&theirs), true);
    send_regardless(NULL, &(size_t){200});
    assert_bystander_is_served();
    close_route(&theirs, true);
    assert_reads(&other);
}

TEST(an_idle_worker_sleeps_after_its_peer_has_gone)
{
    exchange(1, 1);
    assert_reads(&theirs);
    child_kill(&them);
    assert_eventually(!table->poll(worker) && table->arm(worker) == TL_RDMA_ARMED &&
                      !is_readable(traits.fd, 200 * MILLISECOND));
    close_route(&theirs, true);
}

/* Registering beside the other calls */

static struct {
    atomic_int listener; /* for the thread's system calls; 0 until it is known */
    atomic_bool is_done, may_stop;
} registrar;

#ifdef SECCOMP_USER_NOTIF_FLAG_CONTINUE
/* Makes this thread's calls into the verbs driver wait until the listener lets them go on. */
static int intercept_driver_calls(void)
{
    struct sock_filter code[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_ioctl, 1, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_write, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_USER_NOTIF),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)};
    prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
    return (int)syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER,
                        &(struct sock_fprog){COUNT_OF(code), code});
}
#else
#define intercept_driver_calls() (-1)
#endif

static void *keep_registering(void *is_slow)
{
    if (is_slow)
        registrar.listener = intercept_driver_calls();
    uint8_t *bytes = allocate(64 * KIB);
    do {
        tl_rdma_memory memory = {(uintptr_t)bytes, 64 * KIB, ALL_RIGHTS};
        tl_rdma_blob key;
        void *made;
        assert_ok(PLUGIN(register_memory, worker, &memory, &key, &made));
        table->deregister_memory(worker, made);
        sched_yield();
    } while (!is_slow && !registrar.may_stop);
    free(bytes);
    registrar.is_done = true;
    return NULL;
}

TEST(other_threads_register_beside_traffic)
{
    pthread_t threads[2];
    registrar.may_stop = false;
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        require(!pthread_create(&threads[i], NULL, keep_registering, NULL));
    for (size_t round = 1; round <= 3; round++) {
        exchange(64, round * 64);
        assert_reads(&theirs);
        call(&them, read_parent, NULL, 0);
    }
    registrar.may_stop = true;
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        pthread_join(threads[i], NULL);
}

/* Traffic runs while each system call of a registration and its end is held. */
TEST(a_slow_registration_holds_up_no_traffic)
{
#ifndef SECCOMP_USER_NOTIF_FLAG_CONTINUE
    skip_because("it was compiled with the headers of a Linux before 5.5");
#else
    if (!has_nic)
        skip_because("over TCP, registering calls no driver");
    pthread_t thread;
    registrar.is_done = false;
    require(!pthread_create(&thread, NULL, keep_registering, &registrar));
    assert_eventually(registrar.listener);
    require(registrar.listener > 0);
    size_t rounds = 0;
    alarm(4 * PATIENCE / SECOND); /* a call that waited for the registration would never return */
    while (!registrar.is_done) {
        struct seccomp_notif held = {0};
        struct pollfd waited = {registrar.listener, POLLIN};
        if (poll(&waited, 1, 10) <= 0 || !(waited.revents & POLLIN))
            continue;
        require(!ioctl(registrar.listener, SECCOMP_IOCTL_NOTIF_RECV, &held));
        exchange(64, ++rounds * 64);
        assert_reads(&theirs);
        struct seccomp_notif_resp answer = {held.id, .flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE};
        require(!ioctl(registrar.listener, SECCOMP_IOCTL_NOTIF_SEND, &answer));
    }
    alarm(0);
    pthread_join(thread, NULL);
    close(registrar.listener);
    require(rounds >= 2);
#endif
}

/* The process */

struct process_state {
    uintptr_t handlers[NSIG];
    uint8_t code[5][16];
    bool has_settings;
};

/* The libraries hook the allocator by rewriting the start of these functions. */
static void get_state(struct node *node, void *argument)
{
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
    theirs.end = ours;
    child_spawn(&them, NULL);
    CALL(&them, get_state, &before);
    CALL(&them, open_end, &theirs.end);
    CALL(&them, get_state, &after);
    DO(&them, close_end);
    assert_same_bytes(&after, &before, sizeof before);
}

static void limit_locked_memory(rlim_t size)
{
    struct __user_cap_header_struct header = {_LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct none[2] = {0};
    require(!setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){size, size}));
    require(!syscall(SYS_capset, &header, none));
}

static void open_with_little(struct node *node, void *end)
{
    limit_locked_memory(8 * MIB); /* the kernel's default */
    assert_fails(open_worker(end), TL_ERR_UNSUPPORTED, "`ulimit -l` is 8192 KiB");
}

TEST(a_worker_does_not_open_without_room_to_pin_its_buffers)
{
    if (!has_nic)
        skip_because("over TCP, nothing is pinned");
    child_spawn(&them, NULL);
    CALL(&them, open_with_little, &ours);
}

#define CONNECTED(test) cmocka_unit_test_setup_teardown(test, open_both, close_all)

int main(int argc, char **argv)
{
    serve_if_child(argc, argv);
    require(argc >= 3);
    snprintf(ours.library, sizeof ours.library, "%s", argv[1]);
    snprintf(ours.device, sizeof ours.device, "%s", argv[2]);
    has_nic = strncmp(ours.device, "tcp", 3) != 0;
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
        CONNECTED(two_endpoints_to_one_worker_close_separately),
        CONNECTED(libfabric_serves_verbs_through_a_shared_receive_queue),
        CONNECTED(a_revoked_key_is_refused),
        CONNECTED(a_key_allows_only_its_rights),
        CONNECTED(a_short_address_or_key_is_refused),
        CONNECTED(messages_of_every_size_arrive_once),
        CONNECTED(floods_cross_beside_a_read),
        CONNECTED(a_worker_can_send_to_itself),
        CONNECTED(what_a_closed_channel_sent_still_arrives),
        CONNECTED(closing_a_channel_disturbs_no_other),
        CONNECTED(a_broken_channel_can_be_opened_again),
        CONNECTED(closing_an_endpoint_disturbs_no_channel_and_none_of_the_peer),
        CONNECTED(a_frozen_receiver_holds_up_no_other_and_loses_nothing),
        CONNECTED(a_sender_that_freezes_in_mid_flood_holds_up_no_other),
        CONNECTED(a_sender_may_be_cut_off_or_die_in_mid_flood),
        CONNECTED(a_dead_receiver_holds_up_no_other),
        CONNECTED(an_idle_worker_sleeps_after_its_peer_has_gone),
        CONNECTED(other_threads_register_beside_traffic),
        CONNECTED(a_slow_registration_holds_up_no_traffic),
        CASE(a_worker_does_not_open_without_room_to_pin_its_buffers),
        CASE(signals_the_allocator_and_the_environment_are_left_alone),
    };
    return RUN_SUITE(tests, "tcp");
}
