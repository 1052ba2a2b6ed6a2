/* A peer that lies about GPU memory cannot make the host touch it, or a kernel stray. */
#include "gpu/job.h"
#include "gpu/loans.h"
#include "platform/fd.h"
#include "standin/control.h"
#include "support/forge.h"
#include "support/leases.h"
#include "support/raw_link.h"

#include <fcntl.h>
#include <unistd.h>

static struct raw_link dial(void)
{
    struct contact target = contact_in(child_metadata(&them));
    struct raw_link link = raw_dial(&target, 0);
    raw_open_stream(&link, true);
    return link;
}

static struct piece piece_of_main(uint64_t offset, uint64_t size)
{
    return (struct piece){them.node.main.id, them.node.main.address + offset, size};
}

static void assert_target_is_unharmed(void)
{
    assert_works(&us, peer);
    DO(&them, check_main_untouched);
}

TEST(a_request_that_takes_gpu_memory_for_the_hosts_is_refused)
{
    connect_pair();
    struct raw_link link = dial();
    for (int type = FRAME_READ; type <= FRAME_WRITE; type++) {
        struct raw_frame request = {{(uint8_t)type, .value = 8}};
        raw_add_piece(&request, piece_of_main(0, 8));
        raw_send_frame(&link, &request);
        raw_send(&link, "12345678", type == FRAME_WRITE ? 8 : 0);
        assert_int_equal(raw_receive_frame(&link).refusal, REFUSAL_BOUNDS);
    }
    raw_close(&link);
    assert_target_is_unharmed();
}

TEST(a_malformed_request_ends_the_link)
{
    enum { SEGMENT = sizeof(struct segment) };
    static const struct {
        uint8_t type, flags, lists;
        uint64_t value, offset, size;
    } cases[] = {
        {FRAME_GPU_WRITE, 0, 0, 0},
        {FRAME_GPU_WRITE, 0, 1, JOB_BYTES + 1, 0, JOB_BYTES + 1},
        {FRAME_GPU_ADD, 0, 1, 4, 5, 4},
        {FRAME_GPU_ADD, 0, 1, 8, 0, 8}, /* the pool is unaligned */
        {FRAME_GPU_WRITE, FRAME_MAPPED, 1, SEGMENT, 0, 1},
        {FRAME_GPU_WRITE, FRAME_MAPPED, 2, SEGMENT + 1, 0, 1},
        {FRAME_GPU_WRITE, FRAME_MAPPED, 2, (uint64_t)SEGMENT * (JOB_SEGMENTS + 1), 0, 1},
    };
    connect_pair();
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct raw_link link = dial();
        struct raw_frame write = {{cases[i].type, cases[i].flags, .value = cases[i].value}};
        for (int list = 0; list < cases[i].lists; list++)
            raw_add_piece(&write, piece_of_main(cases[i].offset, cases[i].size));
        raw_send_frame(&link, &write);
        assert_hung_up(&link);
    }
    assert_target_is_unharmed();
}

TEST(an_addition_under_a_lease_needs_an_aligned_word_behind_it)
{
    connect_pair();
    const tl_run words[] = {{-them.node.main.address % 8, 1, 16, 8}, {0, 8, 0, 1}};
    for (size_t i = 0; i < COUNT_OF(words); i++) {
        struct stub ticket =
            child_grant(&them, (struct terms){words[i], TL_LEASE_WRITE, TL_FOREVER});
        struct raw_link link = dial();
        struct raw_frame add = {{FRAME_GPU_ADD, .value = 8}};
        raw_add_piece(&add, (struct piece){key_in(ticket), 0, 8});
        raw_send_frame(&link, &add);
        raw_send(&link, "12345678", 8);
        assert_target_is_unharmed();
        assert_hung_up(&link);
    }
}

static struct loan_message next_message(int socket)
{
    struct loan_message message;
    require(is_readable(socket, PATIENCE));
    require(recv(socket, &message, sizeof message, 0) == sizeof message);
    return message;
}

/* A mapped WRITE from our main pool, into the region that `to` lies in. */
static void send_list(struct raw_link *link, struct piece to, const struct segment *list,
                      size_t size)
{
    struct raw_frame write = {{FRAME_GPU_WRITE, FRAME_MAPPED, .value = size}};
    raw_add_piece(&write, to);
    raw_add_piece(&write, (struct piece){us.main.id, us.main.address, 1});
    raw_send_frame(link, &write);
    raw_send(link, list, size);
}

/* Plays the lender, and offers our own main pool honestly. */
static int lend_main(struct raw_link *link)
{
    int socket;
    assert_eventually((link->transport->wake(link->stream, 1),
                       (socket = link->transport->take_passed(link->stream)) >= 0));
    struct loan_message loan = next_message(socket);
    require(loan.kind == LOAN_ASK && loan.key == us.main.id);
    loan = (struct loan_message){LOAN_OFFER, us.main.id, us.main.address, us.main.size};
    assert_ok(device_export(loan.address, loan.size, false, &loan.offer));
    require(send(socket, &loan, sizeof loan, 0) == sizeof loan);
    return socket;
}

TEST(a_list_that_strays_is_refused_whole)
{
    connect_pair();
    uint64_t to = them.node.main.address, from = us.main.address;
    const struct segment strays[] = {
        {to - 1, from, 8},
        {to + POOL_SIZE - 7, from, 8},
        {to, from + POOL_SIZE - 7, 8},
        {to, from - 1, 8},
        {UINT64_MAX - 3, from, 8},
        {to, from, 0},
        {to, from, SEGMENT_BYTES + 1},
        {to, from, 8, 1, 0},
        {to, from, 8, 0, 1},
    };
    struct raw_link link = dial();
    int lender = -1;
    for (size_t i = 0; i < COUNT_OF(strays); i++) {
        struct segment list[] = {{to, from, 8}, strays[i]};
        send_list(&link, piece_of_main(0, 1), list, sizeof list);
        if (lender < 0)
            lender = lend_main(&link);
        assert_int_equal(raw_receive_frame(&link).refusal, REFUSAL_BOUNDS);
    }
    close(lender);
    raw_close(&link);
    assert_target_is_unharmed();
}

TEST(a_list_that_strays_from_its_lease_is_refused_whole)
{
    static const struct segment strays[] = {
        {1000, 1000, 1}, {95, 95, 6}, {UINT64_MAX - 3, UINT64_MAX - 3, 8}, {0, 0, UINT32_MAX}};
    connect_pair();
    struct terms terms = {{0, 100, 200, 10}, TL_LEASE_READ | TL_LEASE_WRITE, TL_FOREVER};
    struct piece leased = {key_in(child_grant(&them, terms)), 0, 1};
    struct raw_link link = dial();
    for (size_t i = 0; i <= COUNT_OF(strays); i++) {
        /* Only a lease is located. */
        bool names_region = i == COUNT_OF(strays);
        struct segment list[] = {{0, 0, 8}, strays[i % COUNT_OF(strays)]};
        struct raw_frame read = {{FRAME_GPU_READ, FRAME_MAPPED, .value = sizeof list}};
        raw_add_piece(&read, names_region ? piece_of_main(0, 1) : leased);
        raw_send_frame(&link, &read);
        raw_send(&link, list, sizeof list);
        assert_int_equal(raw_receive_frame(&link).refusal,
                         names_region ? REFUSAL_GONE : REFUSAL_BOUNDS);
        send_list(&link, leased, list, sizeof list);
        assert_int_equal(raw_receive_frame(&link).refusal, REFUSAL_BOUNDS);
    }
    raw_close(&link);
    assert_target_is_unharmed();
}

TEST(an_owner_that_locates_a_lease_has_no_say_in_where_it_goes)
{
    enum { TOO_LONG, LEFT_OUT, OTHER_DESTINATION, LIES };
    open_pair("", "", POOL_SIZE);
    struct contact impostor = contact_in(child_metadata(&them));
    tl_layout *leased = redeem(peer, child_grant(&them, whole_pool()), (tl_run){0, 8, 0, 1});
    DO(&them, close_node);
    int listener = raw_listen(&impostor);
    uint8_t *expected = pool_pattern(&us.main);
    tl_transfer *read = transfer_of(leased, main_blocks(8, 1));
    for (int lie = 0; lie < LIES; lie++) {
        assert_ok(tl_transfer_post(read));
        struct raw_link link = raw_accept(listener);
        raw_welcome(&link, &impostor);
        raw_open_stream(&link, false);
        struct segment place;
        assert_int_equal(raw_receive_frame(&link).value, sizeof place);
        raw_receive(&link, &place, sizeof place);
        place = (struct segment){us.main.address + 100, us.main.address + 1000, 64};
        struct raw_frame data = {{FRAME_DATA, .value = sizeof place << (lie == TOO_LONG)}};
        raw_add_piece(&data, (struct piece){us.main.id, us.main.address, 1});
        if (lie != LEFT_OUT) {
            raw_send_frame(&link, &data);
            raw_send(&link, &place, sizeof place);
        }
        raw_send_header(&link, (struct frame){.type = FRAME_DONE});
        if (lie == OTHER_DESTINATION) {
            int lender = lend_main(&link);
            assert_int_equal(raw_receive_frame(&link).type, FRAME_USE);
            raw_send_header(&link, (struct frame){.type = FRAME_DONE});
            close(lender);
        }
        assert_ends(read, lie == OTHER_DESTINATION ? TL_OK : TL_ERR_PROTOCOL);
        raw_close(&link);
    }
    memcpy(expected + GUARD, expected + GUARD + 1000, 8);
    assert_same_bytes(us.main.bytes, expected + GUARD, POOL_SIZE);
    free(expected);
    fd_close(&listener);
}

static void send_one_segment(struct raw_link *link, struct piece to)
{
    send_list(link, to, &(struct segment){to.address, us.main.address, 8}, sizeof(struct segment));
}

static void register_on_the_other_gpu(struct node *node, void *argument)
{
    struct piece *piece = argument;
    *piece = (struct piece){.address = standin_alloc(1, STANDIN_BLOCK, 8, 0), .size = 1};
    assert_ok(tl_register(node->agent, (void *)piece->address, 8, TL_REGION_ON_GPU(1), NULL,
                          &piece->key));
}

static void check_nothing_is_mapped(struct node *node, void *unused)
{
    (void)node;
    (void)unused;
    assert_int_equal(standin_count(STANDIN_IPC_MAPPINGS), 0);
}

/* An answer can overtake the recall, which is never sent once the loan has been returned. */
TEST(a_loan_is_returned_only_when_no_gpu_maps_it)
{
    open_pair("", "", POOL_SIZE);
    struct piece other = {0};
    CALL(&them, register_on_the_other_gpu, &other);
    struct raw_link link = dial();
    send_one_segment(&link, piece_of_main(0, 1));
    int lender = lend_main(&link);
    assert_int_equal(raw_receive_frame(&link).refusal, REFUSAL_NONE);

    send_one_segment(&link, other);
    assert_int_equal(next_message(lender).kind, LOAN_ASK);
    struct loan_message gone = {LOAN_GONE, us.main.id};
    require(send(lender, &gone, sizeof gone, 0) == sizeof gone);
    assert_int_equal(raw_receive_frame(&link).refusal, REFUSAL_RECALLED);
    assert_int_equal(next_message(lender).kind, LOAN_RETURNED);
    DO(&them, check_nothing_is_mapped);
    close(lender);
    raw_close(&link);
}

static void hold_work(struct node *node, void *is_held)
{
    (void)node;
    if (!*(bool *)is_held)
        assert_eventually(standin_count(STANDIN_PENDING_WORK) > 0);
    standin_hold_work(*(bool *)is_held);
}

TEST(a_copy_whose_lender_left_meanwhile_is_refused_with_a_reason)
{
    open_pair("", "", POOL_SIZE);
    CALL(&them, hold_work, &(bool){true});
    struct raw_link link = dial();
    send_one_segment(&link, piece_of_main(0, 1));
    close(lend_main(&link));
    CALL(&them, hold_work, &(bool){false});
    struct frame done = raw_receive_frame(&link);
    assert_int_equal(done.refusal, REFUSAL_UNMAPPED);
    require(done.body_size > 0);
    raw_close(&link);
}

static struct loan_message ask(int socket, enum loan_message_kind kind, uint64_t key)
{
    struct loan_message message = {kind, key};
    require(send(socket, &message, sizeof message, 0) == sizeof message);
    return next_message(socket);
}

TEST(a_borrower_gets_only_what_its_keys_name)
{
    connect_pair();
    struct raw_link link = dial();
    int ends[2];
    require(!socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends));
    int no_socket = open("/dev/null", O_RDWR);
    require(link.transport->pass(link.stream, no_socket));
    close(no_socket);
    require(link.transport->pass(link.stream, ends[1]));
    close(ends[1]);
    uint64_t key = them.node.main.id;
    assert_int_equal(ask(ends[0], LOAN_ASK, key + 1).kind, LOAN_GONE);
    assert_int_equal(ask(ends[0], LOAN_ASK_CHUNK, key).kind, LOAN_REFUSED);
    struct loan_message loan = ask(ends[0], LOAN_ASK, key);
    assert_int_equal(loan.size, POOL_SIZE);
    assert_int_equal(loan.offer.process, 0);
    char end;
    require(send(ends[0], "noise", 5, 0) == 5);
    require(is_readable(ends[0], PATIENCE) && recv(ends[0], &end, 1, 0) == 0);
    close(ends[0]);
    raw_close(&link);
    assert_target_is_unharmed();
    DO(&them, deregister_main);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        CASE(a_request_that_takes_gpu_memory_for_the_hosts_is_refused),
        CASE(a_malformed_request_ends_the_link),
        CASE(an_addition_under_a_lease_needs_an_aligned_word_behind_it),
        CASE(a_list_that_strays_is_refused_whole),
        CASE(a_list_that_strays_from_its_lease_is_refused_whole),
        CASE(an_owner_that_locates_a_lease_has_no_say_in_where_it_goes),
        CASE(a_loan_is_returned_only_when_no_gpu_maps_it),
        CASE(a_copy_whose_lender_left_meanwhile_is_refused_with_a_reason),
        CASE(a_borrower_gets_only_what_its_keys_name),
    };
    return RUN_SUITE(tests, "gpu_ipc");
}
