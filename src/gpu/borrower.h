/* Maps one peer's GPU memory, a region at a time as it is needed, and keeps it mapped until it is
 * recalled. One thread uses a borrower, without the agent's lock. Its calls may wait for the peer.
 */
#pragma once

#include "wire/frames.h"

/* The addresses that a segment may name, and what turns them into this process's. */
struct window {
    uint64_t address, size, shift;
};

static inline bool window_covers(const struct window *window, uint64_t address, uint64_t size)
{
    return size <= window->size && address - window->address <= window->size - size;
}

struct borrower;

/* Passes one end of a new socket pair over the stream, for the peer's lender. Called with the lock
 * held. Each wait for the peer ends after `patience`, or TL_FOREVER. */
tl_status borrower_open(const tl_transport *transport, tl_stream *stream, int64_t patience,
                        struct borrower **borrower);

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

/* Unmaps and returns what was recalled. No kernel may be using any of its mappings. */
void borrower_settle(struct borrower *borrower);

/* Whether borrower_map() would neither wait for the peer nor unmap anything. */
bool borrower_has_all(const struct borrower *borrower, const struct pieces *regions, int gpu);

/* Fills a window for each region. Unless borrower_has_all(), no kernel may be using its mappings.
 * Gives REFUSAL_RECALLED, or REFUSAL_UNMAPPED with the reason as the last error. */
enum refusal borrower_map(struct borrower *borrower, const struct pieces *regions, int gpu,
                          struct window *windows);

/* Asked after a copy: REFUSAL_NONE means that every byte was read before its region was given up.
 */
enum refusal borrower_confirm(struct borrower *borrower, const struct pieces *regions, int gpu);
