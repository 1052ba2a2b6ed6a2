/* A peer on the same host can pass any descriptor, and write anything into the shared area. */
#include "platform/memfd.h"
#include "support/forge.h"
#include "support/raw_link.h"
#include "support/usage.h"
#include "transport/shm/stream.h"

#include <sys/mman.h>
#include <unistd.h>

#define SMALL_POOL (64 * KIB)
#define LENT_ADDRESS 0x10000

static struct contact target;

static void open_target(void)
{
    open_pair("", "", SMALL_POOL);
    target = contact_in(child_metadata(&them));
}

static struct raw_link dial(void)
{
    struct raw_link link = raw_dial(&target, 0);
    raw_open_stream(&link, true);
    return link;
}

static void assert_target_is_unharmed(void)
{
    assert_string_equal(assert_works(&us, peer), "shm");
    DO(&them, check_main_untouched);
}

static void ring_doorbell(const struct raw_link *link)
{
    shm_post(link->stream, (struct shm_message){.kind = SHM_DOORBELL}, -1);
}

/* One that its owner could shrink, and so make the other end's accesses fault. */
static int unsealed_file(size_t size)
{
    int fd = memfd_create("unsealed", MFD_CLOEXEC);
    require(fd >= 0 && ftruncate(fd, (off_t)size) == 0);
    return fd;
}

static int sealed_file(size_t size)
{
    int fd;
    void *mapping;
    assert_ok(memfd_create_mapped("sealed", size, true, &fd, &mapping));
    munmap(mapping, size);
    return fd;
}

TEST(an_unsafe_area_is_refused)
{
    int pipe_ends[2];
    require(pipe(pipe_ends) == 0);
    const int areas[] = {unsealed_file(sizeof(struct shm_area)),
                         sealed_file(sizeof(struct shm_area) - 1), pipe_ends[0], pipe_ends[1], -1};
    open_target();
    for (size_t i = 0; i < COUNT_OF(areas); i++) {
        struct raw_link link = raw_dial(&target, 0);
        require(shm_post(&(tl_stream){.socket = link.socket},
                         (struct shm_message){.kind = SHM_AREA}, areas[i]));
        assert_hung_up(&link);
        if (areas[i] >= 0)
            close(areas[i]);
    }
    assert_target_is_unharmed();
}

TEST(an_unexpected_message_ends_the_link)
{
    open_target();
    struct raw_link unknown = dial(), second_area = dial(), cut_short = dial();
    int area = sealed_file(sizeof(struct shm_area));
    require(shm_post(unknown.stream, (struct shm_message){.kind = 99}, -1));
    require(shm_post(second_area.stream, (struct shm_message){.kind = SHM_AREA}, area));
    require(send(cut_short.socket, "x", 1, MSG_NOSIGNAL) == 1);
    assert_hung_up(&unknown);
    assert_hung_up(&second_area);
    assert_hung_up(&cut_short);
    close(area);
    assert_target_is_unharmed();
}

TEST(a_write_position_outside_the_ring_ends_the_link)
{
    static const uint64_t positions[] = {RING_SIZE + 1, 1ULL << 32, 1ULL << 63, UINT64_MAX};
    open_target();
    for (size_t i = 0; i < COUNT_OF(positions); i++) {
        struct raw_link link = dial();
        link.stream->mine->produced = positions[i];
        ring_doorbell(&link);
        assert_hung_up(&link);
    }
    assert_target_is_unharmed();
}

static struct raw_frame request_for_main(uint8_t type, uint8_t flags)
{
    struct raw_frame request = {{type, flags, .value = SMALL_POOL}};
    raw_add_piece(&request,
                  (struct piece){them.node.main.id, (uintptr_t)them.node.main.bytes, SMALL_POOL});
    return request;
}

/* The target looks at the read position only when it has nearly filled its ring. */
static void ask_for_two_rings_full(struct raw_link *link)
{
    struct raw_frame read = request_for_main(FRAME_READ, 0);
    for (size_t asked = 0; asked < 2 * RING_SIZE; asked += SMALL_POOL)
        raw_send_frame(link, &read);
}

TEST(a_read_position_outside_the_ring_ends_the_link)
{
    static const uint64_t positions[] = {4 * RING_SIZE, 1ULL << 63, UINT64_MAX - RING_SIZE};
    open_target();
    for (size_t i = 0; i < COUNT_OF(positions); i++) {
        struct raw_link link = dial();
        link.stream->mine->consumed = positions[i];
        ask_for_two_rings_full(&link);
        assert_hung_up(&link);
    }
    assert_target_is_unharmed();
}

TEST(scribbling_on_the_area_harms_nothing_else)
{
    open_target();
    for (int round = 0; round < ROUNDS(60, 15); round++) {
        struct raw_link link = dial();
        ask_for_two_rings_full(&link);
        for (int scribble = 0; scribble < 200; scribble++) {
            struct shm_end *end = &link.stream->area->ends[random_below(2)];
            uint64_t position = random_below(2 * RING_SIZE);
            *(random_below(4) ? &end->consumed : &end->produced) = position;
            end->sleeping = (uint32_t)random_below(4);
            ring_doorbell(&link);
        }
        shutdown(link.socket, SHUT_WR);
        assert_hung_up(&link);
    }
    assert_target_is_unharmed();
}

TEST(an_unsafe_loan_is_never_read)
{
    const struct {
        int fd;
        uint64_t file_offset, size, asked_address;
    } loans[] = {
        {unsealed_file(SMALL_POOL), 0, SMALL_POOL, LENT_ADDRESS},
        {sealed_file(SMALL_POOL - 1), 0, SMALL_POOL, LENT_ADDRESS},
        {sealed_file(SMALL_POOL), 1, SMALL_POOL, LENT_ADDRESS},
        {sealed_file(SMALL_POOL), UINT64_MAX, SMALL_POOL, LENT_ADDRESS},
        {sealed_file(SMALL_POOL), 1, UINT64_MAX, LENT_ADDRESS},
        {sealed_file(SMALL_POOL), 0, SMALL_POOL, LENT_ADDRESS + 1},
        {sealed_file(SMALL_POOL), 0, SMALL_POOL, LENT_ADDRESS - 1},
        {-1, 0, SMALL_POOL, LENT_ADDRESS},
    };
    open_target();
    for (size_t i = 0; i < COUNT_OF(loans); i++) {
        struct raw_link link = dial();
        tl_loan loan = {1, loans[i].fd, loans[i].file_offset, LENT_ADDRESS, loans[i].size};
        require(shm_lend(link.stream, &loan));
        struct raw_frame write = request_for_main(FRAME_WRITE, FRAME_LENT);
        raw_add_piece(&write, (struct piece){loan.id, loans[i].asked_address, SMALL_POOL});
        raw_send_frame(&link, &write);
        assert_int_equal(raw_receive_frame(&link).refusal, REFUSAL_UNMAPPED);
        raw_close(&link);
        if (loan.fd >= 0)
            close(loan.fd);
    }
    assert_target_is_unharmed();
}

#define LOANS 450 /* more recalls than a socket holds */
#define LOAN_SIZE (32 * KIB)
#define LOAN_STRIDE (128 * KIB) /* the kernel may merge mappings of adjacent pages */

TEST(a_borrower_that_was_frozen_unmaps_all_that_was_recalled_meanwhile)
{
    open_target();
    assert_works(&us, peer);
    struct usage baseline = usage_of(&them);
    char *memory;
    tl_region_id ids[LOANS];
    assert_ok(tl_memory_alloc(LOANS * LOAN_STRIDE, (void **)&memory));
    for (size_t i = 0; i < LOANS; i++) {
        assert_ok(tl_register(us.agent, memory + i * LOAN_STRIDE, LOAN_SIZE, 0, NULL, &ids[i]));
        assert_ok(run(keep_transfer(
            transfer_between(self, ids[i], 0, peer, them.node.main.id, 0, LOAN_SIZE))));
    }
    assert_int_equal(usage_of(&them).shared_mappings, baseline.shared_mappings + LOANS);
    child_freeze(&them);
    for (size_t i = 0; i < LOANS; i++)
        assert_ok(tl_deregister(us.agent, ids[i]));
    assert_ok(tl_memory_free(memory));
    child_thaw(&them);
    assert_back_at(&them, baseline);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        CASE(an_unsafe_area_is_refused),
        CASE(an_unexpected_message_ends_the_link),
        CASE(a_write_position_outside_the_ring_ends_the_link),
        CASE(a_read_position_outside_the_ring_ends_the_link),
        CASE(scribbling_on_the_area_harms_nothing_else),
        CASE(an_unsafe_loan_is_never_read),
        CASE(a_borrower_that_was_frozen_unmaps_all_that_was_recalled_meanwhile),
    };
    return RUN_SUITE(tests, "shm");
}
