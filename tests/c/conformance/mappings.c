/* Registered memory whose pages cannot all be had: the transfer fails, and nobody crashes. */
#include "support/fixture.h"

#include <sys/mman.h>
#include <unistd.h>

#define FILE_SIZE (2 * MIB)
#define KEPT MIB /* by the truncation */

static int file;
static uint8_t *mapping;

static void register_file(struct node *node, void *id)
{
    require((file = memfd_create("shortened", MFD_CLOEXEC)) >= 0 && !ftruncate(file, FILE_SIZE));
    mapping = mmap(NULL, FILE_SIZE, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    require(mapping != MAP_FAILED);
    assert_ok(tl_register(node->agent, mapping, FILE_SIZE, 0, NULL, id));
    require(!ftruncate(file, KEPT));
}

static void unmap_file(struct node *node, void *id)
{
    assert_ok(tl_deregister(node->agent, *(tl_region_id *)id));
    munmap(mapping, FILE_SIZE);
    close(file);
}

/* Between the file and the pools of `other`. A peer may go on with a transfer that has failed here,
 * so one pool is only read, and the other only written. */
static void assert_only_the_missing_pages_fail(tl_peer *owner, tl_region_id id, tl_peer *other,
                                               const struct node *pools)
{
    static const tl_run missing[] = {{KEPT, 8, 0, 1},
                                     {KEPT - 5000, 40000, 0, 1},
                                     {0, 1000, 2000, FILE_SIZE / 2000},
                                     {0, FILE_SIZE, 0, 1}};
    for (size_t i = 0; i < COUNT_OF(missing); i++) {
        tl_layout *in_file = layout_of(owner, id, missing[i]);
        tl_layout *source = layout_of(other, pools->main.id, missing[i]);
        tl_layout *destination = layout_of(other, pools->spare.id, missing[i]);
        assert_fails(run(transfer_of(in_file, destination)), TL_ERR_IO, "truncated");
        assert_fails(run(transfer_of(source, in_file)), TL_ERR_IO, "truncated");
    }
}

TEST(a_truncated_file_of_the_targets_fails_only_what_lies_past_its_end)
{
    connect_pair();
    tl_region_id id;
    CALL(&them, register_file, &id);
    add_peer(child_metadata(&them));
    assert_only_the_missing_pages_fail(peer, id, self, &us);
    refill_main(&us, NULL);
    assert_ok(run(keep_transfer(transfer_between(self, us.main.id, 0, peer, id, 3, KEPT - 3))));
    assert_ok(run(keep_transfer(transfer_between(peer, id, 3, self, us.spare.id, 0, KEPT - 3))));
    assert_same_bytes(us.spare.bytes, us.main.bytes, KEPT - 3);
    assert_int_equal(peer_info(peer).state, TL_PEER_CONNECTED);
    CALL(&them, unmap_file, &id);
}

TEST(a_truncated_file_of_the_initiators_fails_its_transfers_and_copies)
{
    connect_pair();
    tl_region_id id;
    register_file(&us, &id);
    assert_only_the_missing_pages_fail(self, id, peer, &them.node);
    assert_only_the_missing_pages_fail(self, id, self, &us);
    refill_main(&us, NULL);
    assert_ok(run(keep_transfer(transfer_between(self, us.main.id, 0, self, id, 0, KEPT))));
    assert_same_bytes(mapping, us.main.bytes, KEPT);
    assert_works(&us, peer);
    unmap_file(&us, &id);
}

TEST(registering_checks_the_rights_of_every_page)
{
    skip_if_mappings_are_unlisted();
    open_us("", 4 * KIB);
    size_t page = (size_t)getpagesize();
    char *pages = mmap(NULL, 9 * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    tl_region_id id;
    require(pages != MAP_FAILED && !mprotect(pages + 4 * page, page, PROT_READ));
    assert_fails(tl_register(us.agent, pages, 9 * page, 0, NULL, &id), TL_ERR_DENIED, "read-only");
    assert_ok(tl_register(us.agent, pages, 9 * page, TL_REGION_READ_ONLY, NULL, &id));
    assert_ok(tl_deregister(us.agent, id));
    require(!mprotect(pages + 4 * page, page, PROT_NONE));
    assert_fails(tl_register(us.agent, pages, 9 * page, TL_REGION_READ_ONLY, NULL, &id),
                 TL_ERR_DENIED, "cannot read");
    munmap(pages + 4 * page, page);
    assert_status(tl_register(us.agent, pages, 9 * page, 0, NULL, &id), TL_ERR_RANGE);
    munmap(pages, 9 * page);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        CASE(a_truncated_file_of_the_targets_fails_only_what_lies_past_its_end),
        CASE(a_truncated_file_of_the_initiators_fails_its_transfers_and_copies),
        CASE(registering_checks_the_rights_of_every_page),
    };
    return RUN_SUITE(tests, NULL);
}
