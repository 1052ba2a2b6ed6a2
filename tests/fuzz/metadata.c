/* What reaches an agent without a link: metadata, tickets, and greetings. Nothing is dialled. */
#include "region/metadata.h"
#include "discovery/listener/messages.h"
#include "fuzz.h"
#include "support/forge.h"
#include "wire/frames.h"

static void find_routes(const struct contact *contact)
{
    for (size_t i = 0; i < MAX_TRANSPORTS; i++) {
        tl_remote remote = {contact->identity.incarnation, TL_SAME_NETWORK,
                            contact->addresses[i].bytes, contact->addresses[i].size};
        tl_route *routes = NULL;
        size_t count;
        if (remote.address_size && known_transports[i]->find_routes)
            known_transports[i]->find_routes(&(tl_site){.socket_dir = "/", .interfaces = ""},
                                             &remote, &routes, &count);
        free(routes);
    }
}

static void use_regions(tl_peer *peer)
{
    tl_region_info regions[8];
    size_t count;
    assert_ok(tl_region_list(peer, regions, sizeof *regions, COUNT_OF(regions), &count));
    for (size_t i = 0; i < MIN(count, COUNT_OF(regions)); i++) {
        tl_layout *layout = NULL;
        tl_run run = {regions[i].address, regions[i].size / 2, regions[i].size / 2, 2};
        tl_layout_create(peer, TL_BY_ADDRESS, &run, 1, &layout);
        tl_layout_release(layout);
    }
}

/* Up to 3 edits of good bytes; or with none, the input itself. Either way the checksum holds. */
static struct blob edited(struct blob blob, struct reader *input)
{
    unsigned edits = read_u8(input) % 4;
    if (!edits) {
        struct reader part = read_part(input, read_u16(input) % (sizeof blob.bytes - 8));
        memcpy(blob.bytes, part.next, blob.size = part.left);
        blob.size += 8;
    }
    while (edits--) {
        size_t at = read_u16(input) % blob.size;
        struct reader part = read_part(input, MIN(read_u8(input) % 16u, blob.size - at));
        memcpy(blob.bytes + at, part.next, part.left);
    }
    forge_checksum(&blob);
    return blob;
}

static void decode_greetings(struct reader input)
{
    uint8_t bytes[HELLO_SIZE] = {0};
    size_t size = MIN(input.left, sizeof bytes);
    memcpy(bytes, input.next, size);
    hello_decode(bytes, &(struct hello){0});
    welcome_decode(bytes, &(struct welcome){0});
    greeting_decode(bytes, MIN(size, GREETING_SIZE), &(struct greeting){0});
    message_header_decode(bytes, &(struct message_header){0});
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    static struct node node, other;
    static struct blob good, ticket = {TL_TICKET_SIZE};
    if (!node.agent) {
        /* Two incarnations of one name are dialled, and the input may name any address. */
        node_open(&node, &(struct config){"reader", "log=off transports=shm", KIB});
        node_open(&other, &(struct config){"other", "", KIB});
        good = agent_metadata(other.agent);
        tl_layout *blocks;
        tl_lease *lease;
        assert_ok(tl_layout_create(tl_agent_self(other.agent), other.main.id,
                                   &(tl_run){0, 8, 16, 4}, 1, &blocks));
        assert_ok(tl_lease_grant(blocks, TL_LEASE_READ, TL_FOREVER, 0, &lease));
        memcpy(ticket.bytes, tl_lease_ticket(lease), ticket.size);
        tl_lease_release(lease);
        tl_layout_release(blocks);
    }
    struct reader input = {bytes, size};
    decode_greetings(input);
    tl_peer *peers[2] = {0};
    for (size_t i = 0; i < COUNT_OF(peers); i++) {
        struct blob blob = edited(good, &input), pass = edited(ticket, &input);
        if (tl_peer_add(node.agent, blob.bytes, blob.size, &peers[i]))
            continue;
        struct contact contact = contact_in(blob);
        find_routes(&contact);
        use_regions(peers[i]);
        tl_layout *layout = NULL;
        tl_layout_redeem(peers[i], pass.bytes, pass.size, NULL, 0, &layout);
        tl_layout_release(layout);
    }
    for (size_t i = 0; i < COUNT_OF(peers); i++) {
        if (peers[i])
            tl_peer_remove(peers[i]);
        tl_peer_release(peers[i]);
    }
    return 0;
}
