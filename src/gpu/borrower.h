/* Maps one peer's GPU memory, a region at a time as it is needed, and keeps it mapped until it is
 * recalled. One thread uses a borrower, without the agent's lock. Its calls may wait for the peer.
 */
#pragma once

#include "gpu/loans.h"

/* The addresses that a segment may name, and what turns them into this process's. */
struct window {
    uint64_t address, size, shift;
    bool may_lose_pages; /* chunks of this process, used in place: no mapping keeps their pages */
};

static inline bool window_covers(const struct window *window, uint64_t address, uint64_t size)
{
    return size <= window->size && address - window->address <= window->size - size;
}

struct borrower;

/* Takes over the socket, whose other end leads to the peer's lender. Each wait for the peer ends
 * after `patience`, or TL_FOREVER. */
tl_status borrower_open(int socket, bool is_remote, int64_t patience, struct borrower **borrower);

/* Whether the lender may be on another host. */
bool borrower_is_remote(const struct borrower *borrower);

/* Maps the start of a region of shareable host memory for reading. The mapping is the caller's, for
 * munmap(), and outlives the region. Errors: TL_ERR_STALE, TL_ERR_UNSUPPORTED. */
tl_status borrower_map_file(struct borrower *borrower, uint64_t key, size_t size, void **mapping);

/* Unmaps everything. NULL does nothing. */
void borrower_close(struct borrower *borrower);

/* Ends the borrower's waits, now and later. Any thread may call it. */
void borrower_interrupt(struct borrower *borrower);

/* Ends the loans but keeps the mappings, for a view, which the peer has to trust. */
void borrower_hang_up(struct borrower *borrower);

/* Returns a socket that is readable when borrower_settle() has work; -1 once it never will. */
int borrower_socket(const struct borrower *borrower);

/* Unmaps and returns what was recalled or swapped. No kernel may be using any of its mappings. */
void borrower_settle(struct borrower *borrower);

/* Lets borrower_map() try again what it failed to import from another host a while ago; the
 * initiator spaces such tries out. No kernel may be using the borrower's mappings. */
void borrower_forget_failures(struct borrower *borrower);

/* Whether borrower_map() would neither wait for the peer nor unmap anything. */
bool borrower_has_all(const struct borrower *borrower, const struct pieces *regions, int gpu);

/* Fills a window for each region. Unless borrower_has_all(), no kernel may be using its mappings.
 * Gives REFUSAL_RECALLED, REFUSAL_SWAPPED, or REFUSAL_UNMAPPED with the reason as the last error.
 */
enum refusal borrower_map(struct borrower *borrower, const struct pieces *regions, int gpu,
                          struct window *windows);

/* Asked after a copy. Gives a refusal if a region was given up before every byte had been read. */
enum refusal borrower_confirm(struct borrower *borrower, const struct pieces *regions, int gpu);

/* ---- validation.c ----
 *
 * An allocator can replace the pages under a region's chunks, and a mapping keeps the old ones. So
 * a copy counts only once the owner has said, after it, that the chunks it read are still in place.
 * That also covers a recall from another host, which may be late or lost. */

struct validation {
    struct chunk_name *chunks; /* for free() */
    size_t count, capacity, asked;
    enum refusal refusal;
};

/* Lists the chunks that the segments read. Their sources are in the mappings of `regions`, which
 * borrower_map() has just made sure of. False without memory. */
bool validation_list(struct validation *validation, struct borrower *borrower,
                     const struct pieces *regions, int gpu, const struct segment *segments,
                     size_t count);

/* Asks the lender, and never waits. True once `refusal` has the verdict; until then, the validation
 * must stay where it is. */
bool validation_poll(struct validation *validation, struct borrower *borrower);

/* Whether validation_poll() can get no further until borrower_socket() is readable. */
bool borrower_awaits_verdict(const struct borrower *borrower);

/* Finds swapped regions without a transfer, so that a mapping does not keep a sleeping engine's
 * memory allocated. Returns how soon to call it again, or TL_FOREVER. */
int64_t borrower_validate_idle(struct borrower *borrower);
