/* Fabric handles between hosts, which two processes that use TCP stand for. */
#include "exec/gpu/gpu.h"
#include "gpu_transfers/rig.h"
#include "support/network.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

static void open_hosts(const char *our_options, const char *their_options)
{
    if (!choose_if_possible("gpu_fabric"))
        skip_because("only CUDA has fabric handles");
    open_pair(our_options, their_options, POOL_SIZE);
}

TEST(another_domain_falls_back_once_and_says_why)
{
    for (enum direction direction = READ; direction <= WRITE; direction++) {
        open_hosts("", "");
        standin_inject(STANDIN_OTHER_DOMAIN, true);
        CALL(&them, inject_there, &(enum standin_fault){STANDIN_OTHER_DOMAIN});
        for (int again = 0; again < 2; again++)
            move_main_and_compare(direction, 0);
        assert_contains(peer_info(peer).explanation, "does not go over NVLink: ");
        assert_contains(peer_info(peer).explanation, "IMEX channel");
        assert_ok(tl_deregister(us.agent, us.main.id));
        DO(&them, deregister_main);
        start_over();
    }
}

static void set_apart(struct node *node, void *is_apart)
{
    standin_inject(STANDIN_OTHER_DOMAIN, *(bool *)is_apart);
}

/* Ends the minute for which the link maps nothing after a failure. */
static void let_mapping_be_tried(void)
{
    context_lock(peer->context);
    const struct lane *lane = &session_of(peer->endpoint)->initiators[0]->lane;
    for (struct lane_extension *at = lane->extensions; at; at = at->next) {
        if (at->ops->close == lane_jobs_close)
            ((struct lane_jobs *)at)->mapping_retry_at = clock_now();
    }
    context_unlock(peer->context);
}

TEST(a_region_that_could_not_be_imported_is_mapped_at_the_next_try)
{
    for (enum direction direction = READ; direction <= WRITE; direction++) {
        open_hosts("", "");
        for (int step = 0; step < 2; step++) {
            bool is_apart = !step;
            set_apart(&us, &is_apart);
            CALL(&them, set_apart, &is_apart);
            move_main_and_compare(direction, 0);
        }
        pause_for(100 * MILLISECOND);
        let_mapping_be_tried();
        move_main_and_compare(direction, POOL_SIZE);
        assert_ok(tl_deregister(us.agent, us.main.id));
        DO(&them, deregister_main);
        start_over();
    }
}

TEST(an_owner_that_encrypts_or_forbids_mapping_gives_no_handle)
{
    const char *options[] = {"gpu_ipc=off", "encrypt=on secret=correct-horse-battery-staple"};
    for (size_t i = 0; i < COUNT_OF(options); i++) {
#ifndef HAS_TLS_PLUGIN
        if (i)
            skip_because("this build has no TLS");
#endif
        open_hosts(options[i], options[i]);
        move_main_and_compare(READ, 0);
        move_main_and_compare(WRITE, 0);
        start_over();
    }
}

/* The target's first job waits for loans that travel behind the requests. */
TEST(many_first_writes_do_not_block_the_loans_that_they_need)
{
    enum { COUNT = 40 };
    open_hosts("", "");
    tl_transfer *writes[COUNT];
    for (size_t i = 0; i < COUNT; i++)
        assert_ok(tl_transfer_post(writes[i] = main_transfer(WRITE, i * KIB, KIB)));
    for (size_t i = 0; i < COUNT; i++) {
        assert_ends(writes[i], TL_OK);
        assert_int_equal(transfer_info(writes[i]).bytes_mapped, KIB);
    }
}

TEST(deregistering_has_the_other_host_unmap)
{
    open_hosts("", "");
    move_main_and_compare(READ, POOL_SIZE);
    require(standin_count(STANDIN_CHUNK_MAPPINGS));
    DO(&them, deregister_main);
    assert_int_equal(standin_count(STANDIN_CHUNK_MAPPINGS), 0);
    assert_works(&us, peer);
}

/* The owner may have lost the link, taken that for the end of the loan, and reused the memory. */
TEST(a_read_succeeds_only_when_the_owner_has_answered_after_the_copy)
{
    open_hosts("", "");
    move_main_and_compare(READ, POOL_SIZE);
    standin_hold_work(true);
    tl_transfer *read = main_transfer(READ, 0, POOL_SIZE);
    assert_ok(tl_transfer_post(read));
    assert_eventually(standin_count(STANDIN_PENDING_WORK));
    child_freeze(&them);
    standin_hold_work(false);
    assert_status(tl_transfer_wait(read, 100 * MILLISECOND), TL_PENDING);
    child_kill(&them);
    require(tl_transfer_wait(read, PATIENCE) < 0);
    assert_eventually(!standin_count(STANDIN_CHUNK_MAPPINGS));
}

TEST(a_view_maps_another_host_of_its_domain)
{
    open_hosts("", "");
    tl_layout *theirs = layout_of(peer, them.node.main.id, (tl_run){0, MIB, 0, 1});
    for (int is_apart = 0; is_apart < 2; is_apart++) {
        standin_inject(STANDIN_OTHER_DOMAIN, is_apart);
        tl_view *view;
        tl_view_info info;
        assert_ok(tl_view_create(us.agent, 1, &theirs, 1, &view));
        assert_ok(tl_view_describe(view, &info, sizeof info));
        assert_int_equal(info.proxied, is_apart);
        tl_view_release(view);
    }
    DO(&them, deregister_main);
}

static void deregister_when_given_up(struct node *node, void *unused)
{
    assert_status(tl_deregister(node->agent, node->main.id), TL_ERR_BUSY);
    assert_eventually(tl_deregister(node->agent, node->main.id) != TL_ERR_BUSY);
}

static bool is_tcp_info_whole(void)
{
    struct tcp_info info;
    socklen_t size = sizeof info;
    int probe = socket(AF_INET, SOCK_STREAM, 0);
    require(!getsockopt(probe, IPPROTO_TCP, TCP_INFO, &info, &size));
    close(probe);
    return size > offsetof(struct tcp_info, tcpi_rtt);
}

/* The program stays in this test's network namespace. */
TEST(an_owner_gives_up_a_borrower_whose_host_has_vanished)
{
    if (!is_tcp_info_whole())
        skip_because("TCP_INFO, which finds a cut link, is cut short, as under qemu-user");
    enter_new_network();
    open_hosts("", "stall_timeout=100ms");
    move_main_and_compare(READ, POOL_SIZE);
    run_in(NULL, "ip link set lo down");
    DO(&them, deregister_when_given_up);
    run_in(NULL, "ip link set lo up");
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        CASE(another_domain_falls_back_once_and_says_why),
        CASE(a_region_that_could_not_be_imported_is_mapped_at_the_next_try),
        CASE(an_owner_that_encrypts_or_forbids_mapping_gives_no_handle),
        CASE(many_first_writes_do_not_block_the_loans_that_they_need),
        CASE(deregistering_has_the_other_host_unmap),
        CASE(a_read_succeeds_only_when_the_owner_has_answered_after_the_copy),
        CASE(a_view_maps_another_host_of_its_domain),
        CASE(an_owner_gives_up_a_borrower_whose_host_has_vanished),
    };
    return RUN_SUITE(tests, "gpu_ipc");
}
