/* Frames from a target that has the token, to a live agent with a transfer. */
#include "script.h"
#include "support/forge.h"

#define SIZE (32 * KIB)

static struct contact impostor;
static tl_region_info theirs;
static int listener;

static void open_impostor(void)
{
    struct node gone;
    choose_setup("shm");
    node_open(&us, &(struct config){"initiator", "log=off transports=shm streams=1", SIZE});
    node_open(&gone, &(struct config){"target", "", SIZE, {SHAREABLE}});
    struct blob metadata = agent_metadata(gone.agent);
    node_close(&gone);
    impostor = contact_in(metadata);
    listener = raw_listen(&impostor);
    assert_ok(tl_peer_add(us.agent, metadata.bytes, metadata.size, &peer));
    assert_ok(tl_region_find(peer, "main", &theirs, sizeof theirs));
    self = tl_agent_self(us.agent);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    if (!us.agent)
        open_impostor();
    struct reader input = {bytes, size};
    uint8_t choice = read_u8(&input);
    uint64_t length = choice & 4 ? SIZE : 40;
    tl_transfer *transfer =
        choice & 1 ? transfer_between(peer, theirs.id, 0, self, us.main.id, 0, length)
                   : transfer_between(self, us.spare.id, 0, peer, theirs.id, 0, length);
    if (choice & 2)
        assert_ok(tl_transfer_set_notification(transfer, "done", 4));
    assert_ok(tl_transfer_post(transfer));
    struct raw_link link = raw_accept(listener);
    raw_welcome(&link, &impostor);
    raw_open_stream(&link, false);
    raw_receive_frame(&link);
    const uint64_t words[SCRIPT_WORDS] = {theirs.address,  theirs.id, length, us.main.id,
                                          us.main.address, 1,         SIZE,   UINT64_MAX};
    send_script(&link, &input, words);
    require(tl_transfer_wait(transfer, PATIENCE) != TL_PENDING);
    tl_transfer_release(transfer);
    assert_eventually(peer_info(peer).state == TL_PEER_LOST);
    assert_guards_untouched(&us.main);
    assert_pool_untouched(&us.spare);
    return 0;
}
