/* A slot is a buffer that a GPU's kernel packs or unpacks, and that the NIC reaches in place: on
 * the GPU, or without GPUDirect, in pinned host memory. So its bytes go beside a packed stream, and
 * no processor copies them.
 *
 * The initiator offers its slot in a request. The target moves the bytes between that and a slot of
 * its own with one operation, and answers afterwards.
 */
#pragma once

#include "net/lane.h"

struct chunk;

/* NULL unless the lane is a packed stream, and a slot for that GPU is spare now. */
struct chunk *slot_take(struct lane *lane, int gpu);
/* `may_be_in_use` says that the slot was offered, and the peer has not said that it is done. */
void slot_release(struct chunk *slot, bool may_be_in_use);

char *slot_bytes(const struct chunk *slot);
void slot_offer(const struct chunk *slot, uint8_t **body);

/* Takes the peer's offer. False if that is malformed. */
bool slot_take_offer(struct chunk *slot, struct reader *body);
/* Moves that many bytes to the offered slot, or from it. Calls `landed` afterwards, unless the lane
 * has closed or the slot has been released. */
void slot_move(struct chunk *slot, size_t size, bool is_read, void (*landed)(void *owner),
               void *owner);
/* Whether the move had to be repeated, so that the peer's slot `may_be_in_use` even now. */
bool slot_is_tainted(const struct chunk *slot);
