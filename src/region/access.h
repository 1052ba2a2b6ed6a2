/* The one way to a pointer into registered memory, for a peer's requests and the agent's own.
 *
 * Opening an access checks each piece's key, bounds and rights. A peer's pieces may be ranges of a
 * lease instead, which opening replaces by the memory that they stand for. An open access can be
 * revoked at any time; its pointers are used only between access_enter() and access_leave(), around
 * a copy or a non-blocking system call, or a kernel on a GPU. So deregistering and cancelling wait
 * for one such call at most, and never for a peer.
 */
#pragma once

#include "agent/agent.h"
#include "layout/layout.h"
#include "wire/frames.h"

struct access {
    struct access *prev, *next;
    bool is_open, in_use, writes;
    tl_transfer *transfer; /* whose local memory it is; NULL for a peer's request */
    tl_lease *lease;       /* that a peer's request is under, until that refuses it */
    enum refusal refusal;  /* once set, only `vector.bytes` may be used */
    struct piece refused;  /* a piece of the region that was refused */
    int gpu;               /* that all of it is on, or -1; the host must not touch a GPU's */
    /* Under ACCESS_TILED the pieces are tiles, and the vector is the staging buffer. */
    bool awaits_staging, is_file_backed;
    struct tiling tiling;
    char *staging; /* its holder's, of STAGING_BYTES */
    tl_vector vector;
    struct pieces pieces;
    struct iovec parts[MAX_PIECES];
};

enum access_mode {
    ACCESS_WRITE = 1,
    ACCESS_BULK = 2,
    ACCESS_GPU = 4,
    ACCESS_TRUSTED = 8 /* lease-only regions admit it, as they do the agent's own transfers */
    ,
    ACCESS_TILED = 16
};

/* Resolves `access->pieces`. A refusal fails the transfer, if there is one, and gives false. */
bool access_open(tl_agent *agent, struct access *access, unsigned mode, tl_transfer *transfer);

/* Opens the next `bytes` of one of the transfer's layouts, and moves the cursor past them. */
bool access_open_side(tl_agent *agent, struct access *access, unsigned mode, tl_transfer *transfer,
                      const tl_layout *side, struct cursor *cursor, uint64_t bytes);

/* Packs tiles before the vector is read, or unpacks them after it has been written. Drops the lock
 * if the access is tiled, has not been refused, and has not done so yet. */
void access_stage(tl_agent *agent, struct access *access);

/* Memory of the library's own, which cannot be revoked and needs no closing. */
void access_private(struct access *access, void *bytes, size_t size);

/* Stands for `size` bytes that have nowhere to go. */
void access_nothing(struct access *access, size_t size);

void access_close(tl_agent *agent, struct access *access);

/* The access must not be refused. The caller drops the lock in between. */
void access_enter(struct access *access);
void access_leave(tl_agent *agent, struct access *access);

/* The region has left the table. */
void access_revoke_region(tl_agent *agent, const struct region *region);

/* Returns once no thread is using the region's memory; drops the lock meanwhile. */
void access_await_region(tl_agent *agent, uint64_t key);

/* Does not wait: an access in use calls lease_settle() when it is left. */
void access_revoke_lease(tl_agent *agent, const tl_lease *lease, enum refusal refusal);

/* Its transfer goes on without it, but does not end while it is in use. */
void access_abandon(struct access *access);

/* Does not wait: an access in use calls transfer_settle() when it is left. */
void access_revoke_transfer(tl_agent *agent, const tl_transfer *transfer);
