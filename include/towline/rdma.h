/* What an RDMA back end provides. See plugin.h for plugins and their errors.
 *
 * The core finds the NICs, loads the library, carries addresses and keys over its own connections,
 * checks bounds and rights, and owns deadlines and completion. A worker is a UCX worker, or a
 * libfabric domain on each NIC, and an endpoint leads from a worker to one peer. One thread at a
 * time makes the calls for a worker, and no call waits for a peer.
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

/* A worker's address or a region's rkey, packed for a peer. */
typedef struct tl_rdma_blob {
    size_t size;
    uint8_t bytes[TL_MAX_RDMA_BLOB];
} tl_rdma_blob;

typedef struct tl_rdma_traits {
    char version[32];
    tl_rdma_blob address;
    int fd; /* what to wait on after `arm` */
} tl_rdma_traits;

typedef enum tl_rdma_place { TL_RDMA_HOST, TL_RDMA_CUDA, TL_RDMA_HIP } tl_rdma_place;

typedef struct tl_rdma_memory {
    uint64_t address, size; /* not empty */
    bool is_read_only;
    tl_rdma_place place;
    int gpu;          /* the current device during the call */
    uint32_t nearest; /* a hint: a bit for each of the worker's NICs that is near the memory */
} tl_rdma_memory;

typedef struct tl_rdma_operation {
    void *registration, *key; /* of the local memory, and of the remote */
    uint64_t local, remote, size;
} tl_rdma_operation;

typedef struct tl_rdma_batch tl_rdma_batch;
struct tl_rdma_batch {
    const tl_rdma_operation *operations;
    size_t count; /* not zero */
    bool is_write;

    /* TL_PENDING until nothing touches the batch's local memory any more. Then TL_OK if every byte
     * is at its destination; TL_ERR_CANCELLED if the back end aborted the batch, which is then
     * worth posting again; or TL_ERR_DISCONNECTED, with a static reason. */
    tl_status status;
    const char *reason;

    struct { /* the back end's own state; the core zeroes it */
        tl_rdma_batch *prev, *next;
        void *endpoint;
        size_t issued, outstanding;
    } own;
};

typedef enum tl_rdma_arm_result {
    TL_RDMA_BUSY,  /* there is work after all */
    TL_RDMA_ARMED, /* the descriptor becomes readable when there is more */
    TL_RDMA_POLLED /* nothing will announce it, so poll again soon */
} tl_rdma_arm_result;

/* What one copy of a library could drive on this host. */
typedef struct tl_rdma_survey {
    size_t nics;
    bool has_gpu;
} tl_rdma_survey;

typedef struct tl_rdma {
    tl_plugin plugin;

    /* The stem of the library's file name, such as "libucp", and its soname. */
    const char *library, *soname;
    /* "NAME=value", up to a NULL: what the library must find in the environment as it is loaded and
     * started, to leave signals and the allocator alone and to cache no registration. Only for
     * settings that no call of the library can make. */
    const char *const *environment;
    /* Variables for the duration of `open`, which is tried again without them if it fails. May be
     * NULL. */
    const char *const *preferences;
    /* Binds the library, given a handle from dlopen(). It comes before all other calls, and may be
     * repeated with another copy until a worker has opened. */
    tl_status (*start)(void *library);
    /* The copy of the library that a wheel carries, from the plugin's folder; or NULL. */
    const char *carried;
    /* Counts those of `nics` that a copy could drive, without opening any. Needed with `carried`.
     */
    tl_rdma_survey (*survey)(void *library, const tl_nic *nics, size_t count);

    /* Creates a worker on NICs that are all of one kind. Errors: TL_ERR_UNSUPPORTED. */
    tl_status (*open)(const tl_nic *nics, size_t count, tl_rdma_traits *traits, void **worker);
    /* Ends peers' access to the worker, which must have no endpoints. */
    void (*stop)(void *worker);
    /* Frees the worker, which must be stopped and have no registrations. */
    void (*close)(void *worker);

    /* Registers memory and packs its rkey, which is slow. Errors: TL_ERR_UNSUPPORTED. */
    tl_status (*register_memory)(void *worker, const tl_rdma_memory *memory, tl_rdma_blob *key,
                                 void **registration);
    /* Ends a registration that no batch uses. When this returns, the NICs refuse its rkey. */
    void (*deregister_memory)(void *worker, void *registration);

    /* Creates an endpoint to a peer's worker. Errors: TL_ERR_UNREACHABLE, TL_ERR_PROTOCOL. */
    tl_status (*connect)(void *worker, const void *address, size_t size, void **endpoint);
    /* Closes the endpoint. Its batches end as soon as they can, perhaps at once, and other
     * endpoints' batches may be aborted too. */
    void (*disconnect)(void *endpoint);

    /* Unpacks an rkey for one endpoint. Drop the key when no batch uses it, even after the endpoint
     * has gone. Errors: TL_ERR_UNREACHABLE, TL_ERR_PROTOCOL. */
    tl_status (*import_key)(void *endpoint, const void *bytes, size_t size, void **key);
    void (*drop_key)(void *key);

    /* Starts a batch, which must stay in place until it has ended, which may be at once. */
    void (*post)(void *endpoint, tl_rdma_batch *batch);
    /* Moves batches on and serves peers. False if there was nothing to do. */
    bool (*poll)(void *worker);
    /* Asks for the descriptor to signal the next event, before the caller sleeps. */
    tl_rdma_arm_result (*arm)(void *worker);
} tl_rdma;

#ifdef __cplusplus
}
#endif

#endif
