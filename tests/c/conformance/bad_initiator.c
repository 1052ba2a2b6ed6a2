/* An initiator that breaks the protocol loses its link. The target survives, and serves others. */
#include "support/forge.h"
#include "support/leases.h"
#include "support/raw_link.h"

#define SMALL_POOL (64 * KIB)

static struct contact target;

static void open_target(const char *options)
{
    open_pair("", options, SMALL_POOL);
    target = contact_in(child_metadata(&them));
    assert_works(&us, peer);
}

static struct raw_link dial(uint8_t lane)
{
    struct raw_link link = raw_dial(&target, lane);
    raw_open_stream(&link, true);
    return link;
}

static void assert_target_is_unharmed(void)
{
    assert_works(&us, peer);
    DO(&them, check_main_untouched);
}

static struct piece piece_of_main(uint64_t offset, uint64_t size)
{
    return (struct piece){them.node.main.id, (uintptr_t)them.node.main.bytes + offset, size};
}

/* A payload that is slow to arrive draws signs of life first. */
static enum refusal next_refusal(struct raw_link *link)
{
    struct frame answer;
    while ((answer = raw_receive_frame(link)).type == FRAME_ACK)
        continue;
    assert_int_equal(answer.type, FRAME_DONE);
    return answer.refusal;
}

TEST(strangers_are_turned_away)
{
    open_target("");
    for (int round = 0; round < 20; round++) {
        uint8_t noise[HELLO_SIZE];
        fill_pattern(noise, sizeof noise, random_next());
        struct raw_link link = raw_connect(&target);
        size_t size = round % 2 ? sizeof noise : 1 + random_below(sizeof noise - 1);
        require(send(link.socket, noise, size, MSG_NOSIGNAL) == (ssize_t)size);
        if (size < sizeof noise)
            shutdown(link.socket, SHUT_WR);
        assert_hung_up(&link);
    }
    assert_target_is_unharmed();
}

TEST(silent_strangers_do_not_keep_a_peer_out)
{
    struct raw_link silent[300];
    open_pair("", "", SMALL_POOL);
    target = contact_in(child_metadata(&them));
    for (size_t i = 0; i < COUNT_OF(silent); i++)
        silent[i] = raw_connect(&target);
    assert_target_is_unharmed();
    assert_hung_up(&silent[0]);
    for (size_t i = 1; i < COUNT_OF(silent); i++)
        raw_close(&silent[i]);
}

TEST(a_malformed_or_unexpected_frame_ends_the_link)
{
    static const struct frame headers[] = {
        {0},
        {200},
        {FRAME_DATA, .value = 8},
        {FRAME_DONE},
        {FRAME_ACK},
        {FRAME_USE},
        {FRAME_READ},
        {FRAME_WRITE, .value = 8},
        {FRAME_PING, .refusal = REFUSAL_ABANDONED},
        {FRAME_PING, .body_size = MAX_BODY_SIZE + 1},
        {FRAME_NOTIFY, .value = TL_MAX_NOTIFICATION + 1},
        {FRAME_NOTIFY, .value = UINT64_MAX},
    };
    open_target("");
    for (size_t i = 0; i < COUNT_OF(headers); i++) {
        struct raw_link link = dial(0);
        raw_send_header(&link, headers[i]);
        assert_hung_up(&link);
    }
    struct raw_link data_lane = dial(1);
    raw_send_header(&data_lane, (struct frame){.type = FRAME_NOTIFY});
    assert_hung_up(&data_lane);
    assert_target_is_unharmed();
    assert_child_not_notified();
}

TEST(a_list_that_does_not_match_its_frame_ends_the_link)
{
    static const struct {
        uint8_t flags;
        uint64_t stated, listed;
    } cases[] = {
        {0, 9, 8},          {0, 7, 8}, {0, 0, 0}, {0, MAX_REQUEST_BYTES + 1, MAX_REQUEST_BYTES + 1},
        {FRAME_LENT, 8, 8}, /* lacks its second list */
    };
    open_target("");
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct raw_link link = dial(0);
        struct raw_frame write = {{FRAME_WRITE, cases[i].flags, .value = cases[i].stated}};
        raw_add_piece(&write, piece_of_main(0, cases[i].listed));
        raw_send_frame(&link, &write);
        assert_hung_up(&link);
    }
    assert_target_is_unharmed();
}

TEST(a_request_outside_a_region_is_refused_and_the_link_goes_on)
{
    open_target("");
    uint64_t key = them.node.main.id;
    const struct {
        struct piece piece;
        enum refusal refusal;
    } cases[] = {
        {piece_of_main(SMALL_POOL - 7, 8), REFUSAL_BOUNDS},
        {piece_of_main((uint64_t)-1, 8), REFUSAL_BOUNDS},
        {{key, 0, 8}, REFUSAL_BOUNDS},
        {{key, UINT64_MAX - 3, 8}, REFUSAL_BOUNDS},
        {{key, (uintptr_t)them.node.spare.bytes, 8}, REFUSAL_BOUNDS},
        {{0, (uintptr_t)them.node.main.bytes, 8}, REFUSAL_GONE},
    };
    struct raw_link link = dial(0);
    for (size_t i = 0; i < 2 * COUNT_OF(cases); i++) {
        struct raw_frame request = {{i % 2 ? FRAME_WRITE : FRAME_READ, .value = 8}};
        raw_add_piece(&request, cases[i / 2].piece);
        raw_send_frame(&link, &request);
        if (i % 2)
            raw_send(&link, "intruder", 8);
        struct frame answer = raw_receive_frame(&link);
        assert_int_equal(answer.type, FRAME_DONE);
        assert_int_equal(answer.refusal, cases[i / 2].refusal);
    }
    raw_close(&link);
    assert_target_is_unharmed();
}

static void add_tiles(struct raw_frame *frame, struct grid grid, uint64_t start, struct piece tile)
{
    uint8_t *next = frame->body;
    write_u16(&next, 0x8000 | grid.rank); /* by hand, so that the rank can be too high */
    write_u64(&next, grid.size);
    write_u64(&next, start);
    for (unsigned axis = 0; axis < grid.rank; axis++) {
        write_u64(&next, grid.axes[axis].count);
        write_u64(&next, grid.axes[axis].stride);
    }
    pieces_encode(&next, &(struct pieces){1, tile.size, {tile}});
    frame->header.body_size = (uint32_t)(next - frame->body);
    frame->header.value = tile.size;
}

TEST(a_malformed_or_boundless_grid_ends_the_link)
{
    static struct axis many[TL_MAX_AXES + 1];
    for (size_t i = 0; i < COUNT_OF(many); i++)
        many[i].count = 1;
    const struct {
        struct grid grid;
        uint64_t bytes;
    } cases[] = {
        {{0, 1, many}, 8},
        {{8, TL_MAX_AXES + 1, many}, 8},
        {{8, 1, &(struct axis){0, 8}}, 8},
        {{1, 1, &(struct axis){UINT64_MAX, 0}}, MAX_PIECES + 1},
        {{1, TL_MAX_AXES, many}, MAX_REQUEST_BYTES},
        {{1, 0, many}, MAX_REQUEST_BYTES},
    };
    open_target("");
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        struct raw_link link = dial(0);
        struct raw_frame write = {{FRAME_WRITE}};
        add_tiles(&write, cases[i].grid, 0, piece_of_main(0, cases[i].bytes));
        raw_send_frame(&link, &write);
        assert_hung_up(&link);
    }
    assert_target_is_unharmed();
}

static enum refusal refusal_of_write(struct raw_link *link, const struct raw_frame *write)
{
    raw_send_frame(link, write);
    raw_send(link, us.main.bytes, write->header.value);
    return next_refusal(link);
}

TEST(a_grid_that_strays_is_refused_whole)
{
    static const uint64_t strides[] = {SMALL_POOL - 7, -1, INT64_MAX, (uint64_t)INT64_MIN};
    open_target("");
    struct raw_link link = dial(0);
    for (size_t i = 0; i < COUNT_OF(strides); i++) {
        struct raw_frame write = {{FRAME_WRITE}};
        struct grid grid = {8, 1, &(struct axis){2, strides[i]}};
        add_tiles(&write, grid, i % 2 ? UINT64_MAX - 15 : 0, piece_of_main(0, 16));
        assert_int_equal(refusal_of_write(&link, &write), REFUSAL_BOUNDS);
        write.header.flags = FRAME_TILED;
        assert_int_equal(refusal_of_write(&link, &write), REFUSAL_BOUNDS);
    }
    /* Tiles that are taken whole: more bytes than one has, and than a count can hold. */
    const struct axis axes[] = {{1ULL << 40, 0}, {1ULL << 40, 0}, {1, 8}};
    const struct grid grids[] = {{8, 1, axes + 2}, {8, 2, axes}};
    for (size_t i = 0; i < COUNT_OF(grids); i++) {
        struct raw_frame write = {{FRAME_WRITE, FRAME_TILED}};
        add_tiles(&write, grids[i], 0, piece_of_main(0, 16));
        assert_int_equal(refusal_of_write(&link, &write), REFUSAL_BOUNDS);
    }
    raw_close(&link);
    assert_target_is_unharmed();
}

static uint64_t lease_bytes_apart(uint64_t uses)
{
    struct terms terms = {{0, 1, 2, SMALL_POOL / 2}, TL_LEASE_WRITE, TL_FOREVER, uses};
    return key_in(child_grant(&them, terms));
}

TEST(a_holder_reaches_nothing_beside_its_lease_and_learns_no_key)
{
    open_target("");
    uint64_t key = lease_bytes_apart(0);
    const struct pieces lists[] = {
        {1, 8, {{key, SMALL_POOL / 2 - 7, 8}}},
        {1, 8, {{key, UINT64_MAX - 3, 8}}},
        {1, 8, {{key, them.node.main.address, 8}}},
        {1, MAX_PIECES + 1, {{key, 0, MAX_PIECES + 1}}},
        {2, MAX_PIECES + 1, {{key, 0, MAX_PIECES}, {key, 0, 1}}},
        {2, 16, {{key, 0, 8}, piece_of_main(0, 8)}},
    };
    struct raw_link link = dial(0);
    for (size_t i = 0; i < COUNT_OF(lists); i++) {
        struct raw_frame write = {{FRAME_WRITE, .value = lists[i].bytes}};
        uint8_t *next = write.body;
        pieces_encode(&next, &lists[i]);
        write.header.body_size = (uint32_t)(next - write.body);
        assert_int_equal(refusal_of_write(&link, &write), REFUSAL_BOUNDS);
    }
    struct raw_frame as_if_on_a_gpu = {{FRAME_GPU_MAP, .value = 1}};
    raw_add_piece(
        &as_if_on_a_gpu,
        (struct piece){
            key_in(child_grant(&them, (struct terms){{0, 8, 0, 1}, TL_LEASE_READ, TL_FOREVER})), 0,
            1});
    raw_send_frame(&link, &as_if_on_a_gpu);
    struct frame answer = raw_receive_frame(&link);
    require(answer.refusal == REFUSAL_BOUNDS && !answer.value);
    raw_close(&link);
    assert_target_is_unharmed();
}

static enum refusal refusal_of_use(struct raw_link *link, uint64_t key, uint8_t number)
{
    raw_send_frame(link, &(struct raw_frame){{FRAME_USE, .body_size = 8, .value = key}, {number}});
    return raw_receive_frame(link).refusal;
}

TEST(a_use_counts_once_and_only_with_the_key)
{
    open_target("");
    uint64_t key = lease_bytes_apart(2);
    struct raw_link link = dial(0);
    assert_int_equal(refusal_of_use(&link, key + 1, 1), REFUSAL_GONE);
    assert_int_equal(refusal_of_use(&link, them.node.main.id, 1), REFUSAL_GONE);
    for (uint8_t number = 0; number < 4; number++)
        assert_int_equal(refusal_of_use(&link, key, number / 2), REFUSAL_NONE);
    assert_int_equal(refusal_of_use(&link, key, 2), REFUSAL_USED_UP);
    assert_int_equal(child_lease_info(&them).uses, 2);
    raw_close(&link);
}

static enum refusal refusal_of_locate(struct raw_link *link, uint64_t key)
{
    raw_send_header(link, (struct frame){FRAME_LOCATE, .value = key});
    struct frame answer = raw_receive_frame(link);
    if (answer.type == FRAME_DATA) {
        uint8_t map[256];
        require(answer.value <= sizeof map);
        raw_receive(link, map, answer.value);
        require(!memmem(map, answer.value, &them.node.main.id, sizeof key));
        answer = raw_receive_frame(link);
    }
    return answer.refusal;
}

TEST(a_map_is_given_only_to_a_reader_of_open_memory_and_holds_no_key)
{
    open_target("");
    struct raw_link link = dial(0);
    struct terms terms = {{0, 8, 16, 100}, TL_LEASE_READ, TL_FOREVER};
    assert_int_equal(refusal_of_locate(&link, them.node.main.id), REFUSAL_GONE);
    assert_int_equal(refusal_of_locate(&link, lease_bytes_apart(0)), REFUSAL_NOT_LEASED);
    uint64_t key = key_in(child_grant(&them, terms));
    assert_int_equal(refusal_of_locate(&link, key), REFUSAL_NONE);

    DO(&them, make_main_lease_only);
    raw_send_frame(&link,
                   &(struct raw_frame){{FRAME_USE, FRAME_MAPPED, .body_size = 8, .value = key}});
    assert_int_equal(raw_receive_frame(&link).refusal, REFUSAL_UNMAPPED);
    assert_int_equal(child_lease_info(&them).uses, 0);
    key = key_in(child_grant(&them, terms));
    assert_int_equal(refusal_of_locate(&link, key), REFUSAL_UNMAPPED);
    raw_send_frame(&link, &(struct raw_frame){{FRAME_LOCATE, .body_size = 1, .value = key}});
    assert_hung_up(&link);
    assert_target_is_unharmed();
}

TEST(a_holder_that_stops_half_way_holds_up_no_revocation)
{
    open_target("");
    struct terms terms = {{0, SMALL_POOL, 0, 1}, TL_LEASE_WRITE, TL_FOREVER};
    struct raw_frame write = {{FRAME_WRITE, .value = SMALL_POOL}};
    raw_add_piece(&write, (struct piece){key_in(child_grant(&them, terms)), 0, SMALL_POOL});
    struct raw_link link = dial(0);
    raw_send_frame(&link, &write);
    raw_send(&link, us.main.bytes, SMALL_POOL / 2);
    assert_works(&us, peer);
    DO(&them, revoke_and_refill);
    raw_send(&link, us.main.bytes, SMALL_POOL / 2);
    assert_int_equal(next_refusal(&link), REFUSAL_REVOKED);
    raw_close(&link);
    assert_target_is_unharmed();
}

static void start_collecting(struct node *node, void *fd)
{
    assert_ok(tl_notification_fd(node->agent, fd));
}

TEST(notifications_past_the_window_end_the_link)
{
    static const uint8_t message[64 * KIB];
    open_target("notification_backlog=5");
    CALL(&them, start_collecting, &(int){0});
    for (size_t size = 0; size <= sizeof message; size += sizeof message) {
        struct raw_link link = dial(0);
        for (size_t left = 10 + (size ? NOTIFY_WINDOW_BYTES / size : NOTIFY_WINDOW); left; left--) {
            raw_send_header(&link, (struct frame){FRAME_NOTIFY, .value = size});
            raw_send(&link, message, size);
        }
        assert_hung_up(&link);
    }
    assert_int_equal(child_info(&them).notifications_waiting, 5);
    assert_target_is_unharmed();
}

TEST(an_initiator_that_stops_half_way_holds_up_nothing)
{
    open_target("");
    struct raw_link deaf = dial(0), mute = dial(0);
    struct raw_frame request = {{FRAME_READ, .value = SMALL_POOL}};
    raw_add_piece(&request, piece_of_main(0, SMALL_POOL));
    for (int i = 0; i < 500; i++)
        raw_send_frame(&deaf, &request);
    request.header.type = FRAME_WRITE;
    raw_send_frame(&mute, &request);
    assert_works(&us, peer);
    DO(&them, deregister_main);
    raw_send(&mute, us.main.bytes, SMALL_POOL);
    assert_int_equal(next_refusal(&mute), REFUSAL_GONE);
    assert_target_is_unharmed();
    DO(&them, close_node);
    raw_close(&deaf);
    raw_close(&mute);
}

/* Sends a sound frame with a few of its bytes changed. */
static void send_mutant(struct raw_link *link, uint64_t lease_key)
{
    static const uint8_t types[] = {FRAME_READ,   FRAME_WRITE, FRAME_WRITE,
                                    FRAME_NOTIFY, FRAME_PING,  FRAME_USE};
    uint64_t size = 1 + random_below(2000);
    struct raw_frame frame = {
        {types[random_below(COUNT_OF(types))], (uint8_t)random_next(), .value = size}};
    struct piece piece = piece_of_main(random_below(2) ? 0 : SMALL_POOL - size, size);
    if (!random_below(3))
        piece = (struct piece){lease_key, random_below(SMALL_POOL / 2), size};
    const struct axis axes[] = {{1 + random_below(9), random_below(300)}, {3, -random_below(9)}};
    if (random_below(2))
        add_tiles(&frame, (struct grid){4 + random_below(99), 2, axes}, random_below(999), piece);
    else
        raw_add_piece(&frame, piece);
    if (frame.header.flags & FRAME_LENT)
        raw_add_piece(&frame, (struct piece){random_below(3), random_below(2), size});
    uint8_t bytes[HEADER_SIZE + 128];
    size_t length = HEADER_SIZE + frame.header.body_size;
    frame_encode(bytes, &frame.header);
    memcpy(bytes + HEADER_SIZE, frame.body, frame.header.body_size);
    for (uint64_t changes = random_below(3); changes; changes--)
        bytes[random_below(length)] ^= (uint8_t)(1U << random_below(8));
    raw_send(link, bytes, length);
    bool is_carried = frame.header.type == FRAME_WRITE && !(frame.header.flags & FRAME_LENT);
    if (is_carried || frame.header.type == FRAME_NOTIFY)
        raw_send(link, us.main.bytes, size);
}

TEST(mutated_frames_change_nothing_outside_their_region)
{
    open_target("");
    struct terms terms = {{0, 16, 32, SMALL_POOL / 32}, TL_LEASE_READ | TL_LEASE_WRITE, TL_FOREVER};
    uint64_t lease_key = key_in(child_grant(&them, terms));
    for (int round = 0; round < ROUNDS(400, 100); round++) {
        struct raw_link link = dial(0);
        for (int frames = 0; frames < 6; frames++)
            send_mutant(&link, lease_key);
        shutdown(link.socket, SHUT_WR);
        assert_hung_up(&link);
    }
    assert_works(&us, peer);
    DO(&them, check_guards);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        CASE(strangers_are_turned_away),
        CASE(silent_strangers_do_not_keep_a_peer_out),
        CASE(a_malformed_or_unexpected_frame_ends_the_link),
        CASE(a_list_that_does_not_match_its_frame_ends_the_link),
        CASE(a_request_outside_a_region_is_refused_and_the_link_goes_on),
        CASE(a_malformed_or_boundless_grid_ends_the_link),
        CASE(a_grid_that_strays_is_refused_whole),
        CASE(a_holder_reaches_nothing_beside_its_lease_and_learns_no_key),
        CASE(a_use_counts_once_and_only_with_the_key),
        CASE(a_map_is_given_only_to_a_reader_of_open_memory_and_holds_no_key),
        CASE(a_holder_that_stops_half_way_holds_up_no_revocation),
        CASE(notifications_past_the_window_end_the_link),
        CASE(an_initiator_that_stops_half_way_holds_up_nothing),
        CASE(mutated_frames_change_nothing_outside_their_region),
    };
    return RUN_SUITE(tests, NULL);
}
