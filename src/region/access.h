/* The one way to a pointer into registered memory, for a peer's requests and the agent's own.
 *
 * Opening an access checks each piece's key, bounds and rights. A peer's pieces may be ranges of a
 * lease instead, which opening replaces by the memory that they stand for. An open access can be
 * revoked at any time. Its pointers are used only between access_enter() and access_leave(), around
 * a copy, a non-blocking system call or a GPU kernel. So deregistering and cancelling wait for one
 * such call at most, and never for a peer.
 */
#pragma once

#include "region/registry.h"
#include "wire/frames.h"

/* The agent's own transfer, as its accesses see it. */
struct access_owner {
    const struct access_owner_ops *ops;
    unsigned holds; /* the owner cannot end while it has any; each access in use is one */
};

struct access_owner_ops {
    /* The owner's memory has gone, or has faulted. May free the owner, unless it is held. */
    void (*fail)(struct access_owner *owner, tl_status status, const char *cause);
    /* Ends one hold. May free the owner. */
    void (*release)(struct access_owner *owner);
};

struct access {
    struct access *prev, *next;
    struct registry *registry;
    bool is_open, in_use, writes;
    struct access_owner *owner; /* NULL for a peer's request */
    const tl_layout *layout;    /* the owner's, in case the pieces have to be rebound */
    tl_lease *lease;            /* that a peer's request is under, until the lease refuses it */
    enum refusal refusal;       /* once set, only `vector.bytes` may be used */
    struct piece refused;       /* a piece of the region that was refused */
    int gpu;                    /* that all pieces are on, or -1; the host must not touch a GPU's */
    bool is_for_kernel;         /* a GPU's job reads the pieces while the access is in use */
    bool is_awaited;            /* a region was deregistered under that job */
    bool is_swappable, is_divided; /* some piece's region is */
    /* Under ACCESS_TILED the pieces are tiles, and the vector is the staging buffer. */
    bool awaits_staging, is_file_backed;
    struct tiling tiling;
    char *staging; /* STAGING_BYTES, from whoever embeds the access */
    tl_vector vector;
    struct pieces pieces;
    struct iovec parts[MAX_PIECES];
};

enum access_mode {
    ACCESS_WRITE = 1,
    ACCESS_BULK = 2,
    ACCESS_GPU = 4,
    ACCESS_TRUSTED = 8, /* lease-only regions admit it, as they do the agent's own transfers */
    ACCESS_TILED = 16,
    ACCESS_PINNED = 32 /* of host memory, by a GPU's job */
};

/* Resolves `access->pieces`. A refusal fails the owner, if there is one, and gives false. */
bool access_open(struct registry *registry, struct access *access, unsigned mode,
                 struct access_owner *owner);
void access_close(struct access *access);

/* Packs tiles before the vector is read, or unpacks them after it has been written. Drops the lock
 * if the access is tiled, has not been refused, and has not been staged yet. */
void access_stage(struct access *access);

/* Points a closed access at the library's own memory, which cannot be revoked. */
void access_private(struct access *access, void *bytes, size_t size);

/* Makes a closed access stand for `size` bytes that are to be discarded. */
void access_nothing(struct access *access, size_t size);

/* Bracket a use of the pointers, with the lock dropped in between. The access must not be refused.
 * If it has been by the time it is left, leaving may free its owner. */
void access_enter(struct access *access);
void access_leave(struct access *access);

/* Refuses the access, and detaches it from its owner as soon as it is not in use. */
void access_abandon(struct access *access);

/* None of these three waits for an access that is in use. */
void accesses_revoke_region(struct registry *registry, const struct region *region);
void accesses_revoke_lease(struct registry *registry, const tl_lease *lease, enum refusal refusal);
void accesses_revoke_owner(struct registry *registry, const struct access_owner *owner);

/* Whether an access to the region is between access_enter() and access_leave(). */
bool accesses_use_region(const struct registry *registry, uint64_t key);
