/* What an RDMA back end provides. See plugin.h for plugins and their errors.
 *
 * The core finds the NICs, loads the library, carries addresses and keys over its own links, checks
 * bounds and rights, and owns deadlines and completion. One thread at a time makes the calls for an
 * engine, and no call waits for a peer.
 */
#ifndef TOWLINE_RDMA_H
#define TOWLINE_RDMA_H

#include <towline/plugin.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TL_MAX_NICS 32
#define TL_MAX_RDMA_BLOB 16384

typedef enum tl_nic_kind {
    TL_NIC_VERBS,
    TL_NIC_EFA,
    TL_NIC_TCP /* the library's software provider, on a network interface */
} tl_nic_kind;

typedef struct tl_nic {
    tl_nic_kind kind;
    char name[64];
    unsigned port;
} tl_nic;

/* An engine's address or a region's key, as it travels. */
typedef struct tl_rdma_blob {
    size_t size;
    uint8_t bytes[TL_MAX_RDMA_BLOB];
} tl_rdma_blob;

typedef struct tl_rdma_traits {
    char version[32];
    tl_rdma_blob address;
    int fd; /* what to wait on after `rest` */
} tl_rdma_traits;

typedef enum tl_rdma_place { TL_RDMA_HOST, TL_RDMA_CUDA, TL_RDMA_HIP } tl_rdma_place;

typedef struct tl_rdma_memory {
    uint64_t address, size; /* not empty */
    bool is_read_only;
    tl_rdma_place place;
    int gpu;          /* which is current during the call */
    uint32_t nearest; /* a bit for each of the engine's NICs; advice */
} tl_rdma_memory;

typedef struct tl_rdma_operation {
    void *pin, *key;
    uint64_t near, far, size;
} tl_rdma_operation;

typedef struct tl_rdma_batch tl_rdma_batch;
struct tl_rdma_batch {
    const tl_rdma_operation *operations;
    size_t count; /* not zero */
    bool is_write;

    /* TL_PENDING until nothing touches its local memory any more. Then TL_OK if every byte is at
     * its destination; TL_ERR_CANCELLED if the back end cut it short, and it is worth sending
     * again; or TL_ERR_DISCONNECTED, with a static reason. */
    tl_status status;
    const char *reason;

    struct { /* zeroed, and the back end's */
        tl_rdma_batch *prev, *next;
        void *link;
        size_t issued, outstanding;
    } own;
};

typedef enum tl_rdma_rest {
    TL_RDMA_BUSY,  /* there is work after all */
    TL_RDMA_ARMED, /* the descriptor becomes readable when there is more */
    TL_RDMA_POLLED /* nothing will announce it, so poll again soon */
} tl_rdma_rest;

typedef struct tl_rdma {
    tl_plugin plugin;

    /* How the file name of the library begins, and its whole name. */
    const char *library, *soname;
    /* "NAME=value", up to a NULL: what the library must find in the environment as it is loaded and
     * started, to leave signals and the allocator alone and to cache no registration. */
    const char *const *environment;
    /* The same for `open`, which is tried again without them if it fails. May be NULL. */
    const char *const *preferences;
    /* Takes a handle from dlopen(). It comes before all other calls. */
    tl_status (*start)(void *library);

    /* The NICs are of one kind. Errors: TL_ERR_UNSUPPORTED. */
    tl_status (*open)(const tl_nic *nics, size_t count, tl_rdma_traits *traits, void **engine);
    /* Peers can do nothing more. It has no links. */
    void (*stop)(void *engine);
    /* It is stopped, and has no pins. */
    void (*close)(void *engine);

    /* Slow. Errors: TL_ERR_UNSUPPORTED. */
    tl_status (*pin)(void *engine, const tl_rdma_memory *memory, tl_rdma_blob *key, void **pin);
    /* No batch uses it. When this returns, a NIC refuses its key. */
    void (*unpin)(void *engine, void *pin);

    /* Errors: TL_ERR_UNREACHABLE, TL_ERR_PROTOCOL. */
    tl_status (*connect)(void *engine, const void *address, size_t size, void **link);
    /* Its batches end as soon as they can, perhaps at once. It may cut short other links' too. */
    void (*disconnect)(void *link);

    /* A key serves one link. Drop it when no batch uses it, even after the link has gone.
     * Errors: TL_ERR_UNREACHABLE, TL_ERR_PROTOCOL. */
    tl_status (*import_key)(void *link, const void *bytes, size_t size, void **key);
    void (*drop_key)(void *key);

    /* The batch stays in place until it has ended, which may be at once. */
    void (*post)(void *link, tl_rdma_batch *batch);
    /* Moves batches on and serves peers. False if it found nothing to do. */
    bool (*poll)(void *engine);
    tl_rdma_rest (*rest)(void *engine);
} tl_rdma;

#ifdef __cplusplus
}
#endif

#endif
