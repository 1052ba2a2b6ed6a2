/* Agents in containers. Every test begins in a network namespace of its own, and starts its peers
 * under unshare(1). */
#include "discovery/listener/peercred.h"
#include "support/address.h"
#include "support/fixture.h"
#include "support/network.h"

#include <dirent.h>
#include <fcntl.h>
#include <grp.h>
#include <sched.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>

static void open_spawned(struct child *child, const char *name, const char *options)
{
    struct config config = config_for(name, options, POOL_SIZE);
    child_open(child, &config);
}

struct exchange {
    struct blob metadata;
    char transport[8];
};

static void exchange(struct node *node, void *argument)
{
    struct exchange *with = argument;
    tl_peer *other;
    assert_ok(tl_peer_add(node->agent, with->metadata.bytes, with->metadata.size, &other));
    snprintf(with->transport, sizeof with->transport, "%s", assert_works(node, other));
    tl_peer_release(other);
}

static void assert_reaches(struct child *initiator, struct child *target, const char *transport)
{
    struct exchange with = {child_metadata(target)};
    CALL(initiator, exchange, &with);
    assert_string_equal(with.transport, transport);
}

struct user {
    uid_t id;
    bool taken;
};

static void become_user(struct node *node, void *argument)
{
    (void)node;
    struct user *user = argument;
    user->taken = !setgroups(0, NULL) && !setgid(user->id) && !setuid(user->id);
}

/* Otherwise the child stays who it is, which is not the machine's root either. */
static void change_user_if_root(struct child *child, uid_t id)
{
    struct user user = {id};
    CALL(child, become_user, &user);
    if (!user.taken)
        print_message("not root, so both processes have the same user\n");
}

static void lock_down(struct node *node, void *argument)
{
    (void)node;
    (void)argument;
    require(prctl(PR_SET_DUMPABLE, 0) == 0);
    require(setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){0, 0}) == 0);
}

/* LeakSanitizer needs ptrace to check a process as it exits. */
static void leave_without_checks(struct node *node, void *argument)
{
    close_node(node, argument);
    _exit(0);
}

static void assert_children_share_memory(const char *options)
{
    static const char *const setups[] = {"shm_mapped", "shm"};
    for (size_t i = 0; i < COUNT_OF(setups); i++) {
        choose_setup(setups[i]);
        open_spawned(&them, "them", options);
        open_spawned(&bystander, "bystander", options);
        assert_reaches(&them, &bystander, "shm");
        assert_reaches(&bystander, &them, "shm");
        DO(&them, close_node);
        DO(&bystander, close_node);
    }
    child_begin(&them, leave_without_checks, NULL, 0);
    child_begin(&bystander, leave_without_checks, NULL, 0);
}

TEST(unrelated_users_share_memory)
{
    child_spawn(&them, NULL);
    child_spawn(&bystander, NULL);
    change_user_if_root(&them, 61001);
    change_user_if_root(&bystander, 61002);
    assert_children_share_memory("");
}

TEST(locked_down_containers_share_memory)
{
#define CONTAINER "unshare", "--pid", "--ipc", "--mount", "--mount-proc", "--kill-child"
    if (!succeeds(COMMAND(CONTAINER, "true")))
        skip_because("this machine forbids PID, IPC or mount namespaces");
    child_spawn(&them, COMMAND(CONTAINER));
    child_spawn(&bystander, COMMAND(CONTAINER));
    change_user_if_root(&them, 61001);
    change_user_if_root(&bystander, 61002);
    DO(&them, lock_down);
    DO(&bystander, lock_down);
    assert_children_share_memory("");
}

static size_t count_sockets(const char *directory)
{
    DIR *listing = opendir(directory);
    require(listing);
    size_t count = 0;
    for (struct dirent *entry; (entry = readdir(listing));)
        count += entry->d_type != DT_DIR;
    closedir(listing);
    return count;
}

TEST(separate_networks_share_memory_through_a_directory)
{
    enter_new_network();
    char directory[] = "/tmp/towline-test-XXXXXX", option[64];
    require(mkdtemp(directory) && chmod(directory, 01777) == 0);
    snprintf(option, sizeof option, "socket_dir=%s", directory);

    open_child(&them, "killed", option, 4 * KIB);
    child_kill(&them);
    assert_int_equal(count_sockets(directory), 1);
    open_us(option, 4 * KIB); /* sweeps up what the killed agent left */
    assert_int_equal(count_sockets(directory), 1);
    node_close(&us);

    spawn_in_own_network(&them);
    spawn_in_own_network(&bystander);
    change_user_if_root(&them, 61001);
    change_user_if_root(&bystander, 61002);
    assert_children_share_memory(option);
    assert_int_equal(rmdir(directory), 0);
}

TEST(separate_networks_without_a_way_between_them_say_why)
{
    enter_new_network();
    spawn_in_own_network(&them);
    open_spawned(&them, "them", "");
    open_us("", POOL_SIZE);
    peer = add_peer(child_metadata(&them));
    assert_fails(run(main_transfer(WRITE, 0, 8)), TL_ERR_UNREACHABLE, "TOWLINE_SOCKET_DIR");
    assert_contains(peer_info(peer).explanation, "shm: the peer is in another network namespace");
    assert_contains(peer_info(peer).explanation, "tcp: the peer listens on loopback only");
}

TEST(tcp_works_with_ipv6_alone)
{
    static const char *const options[] = {"transports=tcp", "transports=tcp interfaces=all",
                                          "transports=tcp interfaces=::1 advertise=[::1]"};
    enter_new_network();
    if (access("/proc/net/if_inet6", F_OK))
        skip_because("this kernel has no IPv6");
    require(succeeds(COMMAND("ip", "address", "del", "127.0.0.1/8", "dev", "lo")));
    for (size_t i = 0; i < COUNT_OF(options); i++) {
        open_pair(options[i], options[i], POOL_SIZE);
        assert_string_equal(assert_works(&us, peer), "tcp");
        start_over();
    }
}

static void join_by_veth(void)
{
    enter_new_network();
    spawn_in_own_network(&them);
    add_veth(&them, "veth0", "192.0.2.1/24", "192.0.2.2/24");
}

TEST(joined_networks_use_tcp_at_the_advertised_address)
{
    /* In the last, nothing routes to the first address, so the second must be tried. */
    static const char *const options[] = {"interfaces=veth0", "interfaces=all",
                                          "interfaces=all advertise=198.51.100.1,192.0.2.2"};
    join_by_veth();
    open_us("interfaces=veth0", POOL_SIZE);
    for (size_t i = 0; i < COUNT_OF(options); i++) {
        open_spawned(&them, "them", options[i]);
        peer = add_peer(child_metadata(&them));
        assert_string_equal(assert_works(&us, peer), "tcp");
        assert_contains(peer_info(peer).explanation, "another network namespace");
        struct exchange back = {agent_metadata(us.agent)};
        CALL(&them, exchange, &back);
        assert_string_equal(back.transport, "tcp");
        DO(&them, close_node);
    }
}

TEST(a_list_without_tcp_refuses_to_fall_back)
{
    join_by_veth();
    open_spawned(&them, "them", "interfaces=veth0");
    open_us("transports=shm", POOL_SIZE);
    peer = add_peer(child_metadata(&them));
    assert_fails(run(main_transfer(READ, 0, 8)), TL_ERR_UNREACHABLE, "another network namespace");
}

static void be_denied(struct node *node, void *address)
{
    assert_refused(node->agent, *(struct address *)address, TL_ERR_DENIED, "TOWLINE_SECRET");
}

/* As a caller would that does not check who the listener is. */
static void knock_regardless(struct node *node, void *port)
{
    (void)node;
    struct sockaddr_in address = {AF_INET, htons(*(uint16_t *)port), {htonl(INADDR_LOOPBACK)}};
    uint8_t bytes[MAX(GREETING_SIZE, MESSAGE_HEADER_SIZE + 1)];
    struct greeting greeting;
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    require(fd >= 0 && connect(fd, (struct sockaddr *)&address, sizeof address) == 0);
    require(recv(fd, bytes, GREETING_SIZE, MSG_WAITALL) == GREETING_SIZE);
    assert_ok(greeting_decode(bytes, GREETING_SIZE, &greeting));
    close(fd);
    struct sockaddr_un unix_socket;
    socklen_t size = unix_socket_address(greeting.unix_socket, &unix_socket);
    fd = socket(AF_UNIX, SOCK_STREAM, 0);
    require(fd >= 0 && connect(fd, (struct sockaddr *)&unix_socket, size) == 0);
    message_header_encode(bytes, &(struct message_header){REQUEST_FETCH});
    send(fd, bytes, MESSAGE_HEADER_SIZE, MSG_NOSIGNAL);
    require(recv(fd, bytes, sizeof bytes, 0) <= 0);
    close(fd);
}

/* The agent comes first, because the other user may not be able to read the plugin. */
static void open_as_another_user(const char *options)
{
    open_child(&them, "them", options, POOL_SIZE);
    struct user user = {61001};
    CALL(&them, become_user, &user);
    if (!user.taken)
        skip_because("only root can start another user's process");
    open_us(options, POOL_SIZE);
}

TEST(another_user_is_denied_metadata_without_a_secret)
{
    open_as_another_user("");
    assert_refused(us.agent, address_of("127.0.0.1", child_listen(&them, "")), TL_ERR_DENIED,
                   "user 61001");
    uint16_t port = 0;
    assert_ok(tl_agent_listen(us.agent, NULL, &port));
    struct address address = address_of("127.0.0.1", port);
    CALL(&them, be_denied, &address);
    CALL(&them, knock_regardless, &port);
    assert_int_equal(agent_info(us.agent).peers + child_info(&them).peers, 0);
    child_begin(&them, leave_without_checks, NULL, 0);
}

TEST(another_user_gets_metadata_with_the_secret)
{
    need_tls();
    open_as_another_user(SECRET);
    assert_meets(&us, &them, address_of("127.0.0.1", child_listen(&them, "")));
    child_begin(&them, leave_without_checks, NULL, 0);
}

TEST(another_network_is_denied_metadata_without_a_secret)
{
    join_by_veth();
    open_spawned(&them, "them", "interfaces=all");
    open_us("interfaces=veth0", POOL_SIZE);
    struct address address = address_of("192.0.2.2", child_listen(&them, ""));
    assert_refused(us.agent, address, TL_ERR_DENIED, "another container");
    assert_contains(tl_last_error(), "TOWLINE_SECRET");
    assert_int_equal(child_info(&them).peers, 0);
    /* An agent's own network may use any of its addresses. */
    open_child(&bystander, "bystander", "interfaces=all", POOL_SIZE);
    assert_meets(&us, &bystander, address_of("192.0.2.1", child_listen(&bystander, "")));
}

TEST(another_network_gets_metadata_with_the_secret)
{
    need_tls();
    join_by_veth();
    open_spawned(&them, "them", "interfaces=veth0 " SECRET);
    open_us("interfaces=veth0 " SECRET, POOL_SIZE);
    assert_meets(&us, &them, address_of("192.0.2.2", child_listen(&them, "")));
}

TEST(metadata_by_address_works_with_ipv6_alone)
{
    static const char *const options[] = {"transports=tcp", "transports=tcp interfaces=all",
                                          ("transports=tcp " SECRET)};
    need_tls();
    enter_new_network();
    if (access("/proc/net/if_inet6", F_OK))
        skip_because("this kernel has no IPv6");
    require(succeeds(COMMAND("ip", "address", "del", "127.0.0.1/8", "dev", "lo")));
    for (size_t i = 0; i < COUNT_OF(options); i++) {
        open_us(options[i], POOL_SIZE);
        open_child(&them, "them", options[i], POOL_SIZE);
        assert_meets(&us, &them, address_of("[::1]", child_listen(&them, "")));
        start_over();
    }
}

/* Anyone else can make namespaces only as root of a user namespace. */
static void restart_as_root_if_possible(int argc, char **argv)
{
    if (geteuid() != 0 && succeeds(COMMAND("unshare", "--map-root-user", "true")))
        execlp("unshare", "unshare", "--map-root-user", argv[0], argc > 1 ? argv[1] : NULL, NULL);
}

int main(int argc, char **argv)
{
    serve_if_child(argc, argv);
    restart_as_root_if_possible(argc, argv);
    const struct CMUnitTest tests[] = {
        CASE(unrelated_users_share_memory),
        CASE(locked_down_containers_share_memory),
        CASE(another_user_is_denied_metadata_without_a_secret),
        CASE(another_user_gets_metadata_with_the_secret),
        CASE(separate_networks_share_memory_through_a_directory),
        CASE(separate_networks_without_a_way_between_them_say_why),
        CASE(tcp_works_with_ipv6_alone),
        CASE(joined_networks_use_tcp_at_the_advertised_address),
        CASE(a_list_without_tcp_refuses_to_fall_back),
        CASE(another_network_is_denied_metadata_without_a_secret),
        CASE(another_network_gets_metadata_with_the_secret),
        CASE(metadata_by_address_works_with_ipv6_alone),
    };
    return RUN_SUITE(tests, "shm");
}
