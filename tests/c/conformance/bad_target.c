/* A target that breaks the protocol fails its transfers. The initiator survives, and never reports
 * a success that it was not given. */
#include "platform/fd.h"
#include "support/forge.h"
#include "support/leases.h"
#include "support/raw_link.h"

#define SIZE 1000

static struct contact impostor;
static struct stub ticket;
static int listener = -1;

/* Leaves `peer` pointing at a listener of the test's own, which knows the token. */
static void open_impostor(void)
{
    open_pair("", "", 64 * KIB);
    impostor = contact_in(child_metadata(&them));
    ticket = child_grant(&them, (struct terms){{0, SIZE, 0, 1}, TL_LEASE_READ, TL_FOREVER});
    DO(&them, close_node);
    fd_close(&listener);
    listener = raw_listen(&impostor);
}

static struct raw_link post_and_take_request(tl_transfer *transfer)
{
    assert_ok(tl_transfer_post(transfer));
    struct raw_link link = raw_accept(listener);
    raw_welcome(&link, &impostor);
    raw_open_stream(&link, false);
    uint8_t payload[SIZE];
    if (raw_receive_frame(&link).type == FRAME_WRITE)
        raw_receive(&link, payload, sizeof payload);
    return link;
}

static void assert_initiator_still_works(void)
{
    open_child(&bystander, "bystander", "", 64 * KIB);
    assert_works(&us, add_peer(child_metadata(&bystander)));
}

TEST(a_wrong_answer_to_the_greeting_fails_the_dial)
{
    open_impostor();
    tl_transfer *write = main_transfer(WRITE, 0, SIZE);
    for (size_t size = 1; size <= WELCOME_SIZE; size += WELCOME_SIZE - 1) {
        assert_ok(tl_transfer_post(write));
        struct raw_link link = raw_accept(listener);
        const char answer[WELCOME_SIZE] = "HTTP/1.1 400 Bad Request";
        require(send(link.socket, answer, size, MSG_NOSIGNAL) == (ssize_t)size);
        raw_close(&link);
        assert_fails(tl_transfer_wait(write, PATIENCE), TL_ERR_UNREACHABLE,
                     size == 1 ? "hung up" : "not this version of Towline");
    }
    assert_ok(tl_transfer_post(write));
    struct raw_link link = raw_accept(listener);
    raw_welcome(&link, &(struct contact){0});
    assert_fails(tl_transfer_wait(write, PATIENCE), TL_ERR_DENIED, "wrong token");
    char data;
    require(recv(link.socket, &data, 1, 0) == 0);
    raw_close(&link);
}

TEST(an_answer_that_was_not_asked_for_fails_the_transfer)
{
    static const struct {
        enum direction direction;
        struct frame answer;
    } cases[] = {
        {READ, {FRAME_DONE}},
        {READ, {FRAME_DATA, .value = SIZE + 1}},
        {READ, {FRAME_DATA, .value = SIZE - 1}},
        {READ, {FRAME_DATA, .value = SIZE + (1ULL << 32)}},
        {READ, {FRAME_DATA, FRAME_LENT, .value = SIZE}},
        {READ, {FRAME_ACK, .value = 1}},
        {READ, {FRAME_WRITE}},
        {READ, {FRAME_NOTIFY}},
        {READ, {FRAME_USE}},
        {WRITE, {FRAME_DATA, .value = SIZE}},
        {WRITE, {FRAME_DONE, .refusal = 99}},
        {WRITE, {FRAME_DONE, .body_size = UINT32_MAX}},
        {WRITE, {0}},
    };
    open_impostor();
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        tl_transfer *transfer = main_transfer(cases[i].direction, 0, SIZE);
        struct raw_link link = post_and_take_request(transfer);
        raw_send_header(&link, cases[i].answer);
        assert_fails(tl_transfer_wait(transfer, PATIENCE), TL_ERR_PROTOCOL, "broke the protocol");
        assert_hung_up(&link);
    }
    assert_initiator_still_works();
    assert_pool_untouched(&us.main);
}

TEST(a_read_needs_all_its_data_and_then_a_verdict)
{
    open_impostor();
    tl_transfer *read = main_transfer(READ, 0, SIZE);
    for (size_t sent = SIZE - 1; sent <= SIZE; sent++) {
        struct raw_link link = post_and_take_request(read);
        raw_send_header(&link, (struct frame){FRAME_DATA, .value = SIZE});
        raw_send(&link, us.spare.bytes, sent);
        raw_close(&link);
        assert_ends(read, TL_ERR_DISCONNECTED);
    }
}

TEST(data_after_the_end_does_not_land)
{
    open_impostor();
    tl_transfer *read = main_transfer(READ, 0, SIZE);
    struct raw_link link = post_and_take_request(read);
    raw_send_header(&link, (struct frame){FRAME_DATA, .value = SIZE});
    raw_send(&link, us.spare.bytes, SIZE);
    raw_send_header(&link, (struct frame){.type = FRAME_DONE});
    assert_ends(read, TL_OK);
    assert_same_bytes(us.main.bytes, us.spare.bytes, SIZE);
    refill_main(&us, NULL);
    raw_send_header(&link, (struct frame){FRAME_DATA, .value = SIZE});
    raw_send(&link, us.spare.bytes, SIZE);
    assert_hung_up(&link);
    assert_ends(read, TL_OK);
    assert_pool_untouched(&us.main);
}

TEST(a_read_under_a_lease_needs_its_use_accepted)
{
    static const struct {
        struct frame answer;
        tl_status status;
    } cases[] = {{{FRAME_DONE}, TL_OK},
                 {{FRAME_DONE, .refusal = REFUSAL_EXPIRED}, TL_ERR_LEASE_ENDED},
                 {{FRAME_DATA}, TL_ERR_PROTOCOL},
                 {{FRAME_DATA, .value = SIZE}, TL_ERR_PROTOCOL}};
    open_impostor();
    tl_transfer *read =
        transfer_of(redeem(peer, ticket, (tl_run){0, SIZE, 0, 1}), main_blocks(SIZE, 1));
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct raw_link link = post_and_take_request(read);
        raw_send_header(&link, (struct frame){FRAME_DATA, .value = SIZE});
        raw_send(&link, us.spare.bytes, SIZE);
        raw_send_header(&link, (struct frame){.type = FRAME_DONE});
        assert_int_equal(raw_receive_frame(&link).type, FRAME_USE);
        assert_status(tl_transfer_wait(read, 0), TL_PENDING);
        raw_send_header(&link, cases[i].answer);
        assert_ends(read, cases[i].status);
        raw_close(&link);
        assert_eventually(peer_info(peer).state == TL_PEER_LOST);
    }
}

static void send_random_answer(struct raw_link *link)
{
    static const uint64_t values[] = {0, 1, SIZE, SIZE, SIZE, UINT64_MAX};
    struct raw_frame frame = {{(uint8_t)(FRAME_DATA + random_below(3)), (uint8_t)random_next(),
                               random_below(3) ? 0 : (uint8_t)random_below(REFUSAL_ABANDONED),
                               .value = values[random_below(COUNT_OF(values))]}};
    if (random_below(2))
        raw_add_piece(&frame, (struct piece){random_below(3), random_next(), SIZE});
    raw_send_frame(link, &frame);
    if (frame.header.type == FRAME_DATA && !(frame.header.flags & FRAME_LENT))
        raw_send(link, us.spare.bytes, SIZE);
}

TEST(random_answers_end_each_transfer_and_stay_in_its_range)
{
    open_impostor();
    uint8_t *before = pool_pattern(&us.main);
    tl_transfer *transfers[] = {main_transfer(READ, 0, SIZE), main_transfer(WRITE, 0, SIZE)};
    for (int round = 0; round < ROUNDS(400, 100); round++) {
        tl_transfer *transfer = transfers[round % 2];
        assert_ok(tl_transfer_set_notification(transfer, round % 3 ? NULL : "", 0));
        struct raw_link link = post_and_take_request(transfer);
        for (int answers = 0; answers < 3; answers++)
            send_random_answer(&link);
        shutdown(link.socket, SHUT_WR);
        assert_hung_up(&link);
        assert_int_not_equal(tl_transfer_wait(transfer, PATIENCE), TL_PENDING);
    }
    assert_guards_untouched(&us.main);
    assert_same_bytes(us.main.bytes + SIZE, before + GUARD + SIZE, us.main.size - SIZE);
    assert_initiator_still_works();
    free(before);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        CASE(a_wrong_answer_to_the_greeting_fails_the_dial),
        CASE(an_answer_that_was_not_asked_for_fails_the_transfer),
        CASE(a_read_needs_all_its_data_and_then_a_verdict),
        CASE(data_after_the_end_does_not_land),
        CASE(a_read_under_a_lease_needs_its_use_accepted),
        CASE(random_answers_end_each_transfer_and_stay_in_its_range),
    };
    return RUN_SUITE(tests, NULL);
}
