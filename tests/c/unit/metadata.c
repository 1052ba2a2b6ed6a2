/* Damaged metadata is refused, and a refused blob changes nothing. A damaged blob may name any
 * address, so an agent that could dial one has no transport but shared memory. */
#include "support/fixture.h"
#include "support/forge.h"

/* From a buffer of exactly that size, so that AddressSanitizer sees any read past it. */
static tl_status load(const void *bytes, size_t size)
{
    void *copy = memcpy(allocate(size), bytes, size);
    tl_peer *added = NULL;
    tl_status status = tl_peer_add(us.agent, copy, size, &added);
    require((added != NULL) == (status == TL_OK));
    tl_peer_release(added);
    free(copy);
    return status;
}

static void assert_peer_is_as_it_was(void)
{
    size_t count;
    assert_int_equal(agent_info(us.agent).peers, 1);
    assert_ok(tl_region_list(peer, NULL, 0, 0, &count));
    assert_int_equal(count, 2);
    assert_int_equal(region_named(peer, "main"), them.node.main.id);
}

/* Newer than what is loaded, so that loading any part of it would show. */
static struct blob open_and_get_newer_metadata(void)
{
    open_pair("", "", 4 * KIB);
    DO(&them, deregister_main);
    return child_metadata(&them);
}

TEST(metadata_of_any_wrong_length_is_refused)
{
    struct blob blob = open_and_get_newer_metadata();
    for (size_t size = 0; size < blob.size; size++)
        assert_fails(load(blob.bytes, size), TL_ERR_METADATA,
                     size < 4 ? "not Towline" : "cut short");
    assert_fails(load(blob.bytes, blob.size + 1), TL_ERR_METADATA, "too long");
    assert_peer_is_as_it_was();
    assert_ptr_equal(add_peer(blob), peer);
    assert_status(tl_region_find(peer, "main", &(tl_region_info){0}, sizeof(tl_region_info)),
                  TL_ERR_NOT_FOUND);
}

TEST(any_flipped_bit_is_noticed)
{
    struct blob blob = open_and_get_newer_metadata();
    for (size_t bit = 0; bit < 8 * blob.size; bit++) {
        blob.bytes[bit / 8] ^= (uint8_t)(1U << bit % 8);
        assert_fails(load(blob.bytes, blob.size), TL_ERR_METADATA,
                     bit < 96 ? "metadata" : "damaged");
        blob.bytes[bit / 8] ^= (uint8_t)(1U << bit % 8);
    }
    assert_peer_is_as_it_was();
}

TEST(foreign_metadata_is_named_as_such)
{
    static const char foreign[] = "another library's metadata, of a fair length";
    struct blob blob = open_and_get_newer_metadata();
    assert_fails(load(foreign, sizeof foreign), TL_ERR_METADATA, "both ends must run Towline");
    blob.bytes[4] = 200;
    forge_checksum(&blob);
    assert_fails(load(blob.bytes, blob.size), TL_ERR_METADATA, "format 200");
    assert_peer_is_as_it_was();
}

TEST(a_region_that_wraps_the_address_space_is_refused)
{
    struct blob blob = open_and_get_newer_metadata();
    blob = forge_region(blob, (tl_region_info){them.node.spare.id, UINT64_MAX - 5, 100});
    assert_fails(load(blob.bytes, blob.size), TL_ERR_METADATA, "malformed in a region");
    assert_peer_is_as_it_was();
}

TEST(mutants_with_a_right_checksum_are_loaded_or_change_nothing)
{
    open_pair("transports=shm", "", 4 * KIB);
    struct blob sound = child_metadata(&them);
    assert_ok(tl_peer_add(us.agent, sound.bytes, sound.size, &peer));
    size_t loaded = 0, refused = 0;
    for (int round = 0; round < ROUNDS(20000, 4000); round++) {
        struct blob mutant = sound;
        for (uint64_t changes = 1 + random_below(3); changes; changes--)
            mutant.bytes[random_below(mutant.size)] = (uint8_t)(random_next() >> random_below(64));
        forge_checksum(&mutant);
        tl_peer *added;
        tl_status status = tl_peer_add(us.agent, mutant.bytes, mutant.size, &added);
        if (status) {
            require(status == TL_ERR_METADATA || status == TL_ERR_DENIED || status == TL_ERR_STALE);
            assert_peer_is_as_it_was();
            refused++;
            continue;
        }
        loaded++;
        assert_ok(tl_peer_remove(added));
        assert_ok(tl_peer_remove(peer));
        tl_peer_release(added);
        tl_peer_release(peer);
        assert_ok(tl_peer_add(us.agent, sound.bytes, sound.size, &peer));
    }
    tl_peer_release(peer);
    require(loaded > 0 && refused > 0);
}

TEST(a_peer_past_the_limit_is_refused_until_one_is_removed)
{
    if (IS_SANITIZED)
        skip_because("so many peers take too long under a sanitizer");
    open_us("", 4 * KIB);
    open_child(&them, "00000", "", 4 * KIB);
    struct blob blob = child_metadata(&them);
    struct contact contact = contact_in(blob);
    char *name = memmem(blob.bytes, blob.size, "00000", 5), digits[16];
    char *incarnation = memmem(blob.bytes, blob.size, contact.identity.incarnation, 16);
    require(name && incarnation);
    for (int number = 0; number <= TL_MAX_PEERS; number++) {
        snprintf(digits, sizeof digits, "%05d", number);
        memcpy(name, digits, 5);
        memcpy(incarnation, &number, sizeof number);
        forge_checksum(&blob);
        assert_status(load(blob.bytes, blob.size), number < TL_MAX_PEERS ? TL_OK : TL_ERR_LIMIT);
    }
    assert_contains(tl_last_error(), "65536 peers");
    tl_peer *first;
    assert_ok(tl_peer_find(us.agent, "00000", &first));
    assert_ok(tl_peer_remove(first));
    tl_peer_release(first);
    assert_ok(load(blob.bytes, blob.size));
}

TEST(the_longest_names_survive_the_trip)
{
    char name[TL_MAX_NAME + 1] = "";
    memset(name, 'n', TL_MAX_NAME);
    tl_agent *agent;
    tl_region_id region;
    assert_ok(agent_create(name, "", &agent));
    assert_ok(tl_register(agent, name, sizeof name, 0, name, &region));
    open_us("", 4 * KIB);
    peer = add_peer(agent_metadata(agent));
    assert_string_equal(tl_peer_name(peer), name);
    assert_int_equal(region_named(peer, name), region);
    tl_agent_release(agent);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        CASE(metadata_of_any_wrong_length_is_refused),
        CASE(any_flipped_bit_is_noticed),
        CASE(foreign_metadata_is_named_as_such),
        CASE(a_region_that_wraps_the_address_space_is_refused),
        CASE(mutants_with_a_right_checksum_are_loaded_or_change_nothing),
        CASE(a_peer_past_the_limit_is_refused_until_one_is_removed),
        CASE(the_longest_names_survive_the_trip),
    };
    return RUN_SUITE(tests, "shm");
}
