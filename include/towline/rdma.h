/* What an RDMA back end provides: a plugin over a library that sends messages, and that reads and
 * writes a peer's registered memory. See plugin.h for plugins and their errors.
 *
 * The core finds the NICs, loads the library, carries addresses and keys, checks bounds and rights,
 * stripes over NICs, and owns deadlines and completion. A worker drives one NIC. From it, an
 * endpoint leads to one worker of a peer for reads and writes, and a channel for messages.
 *
 * No call waits for a peer. One thread at a time makes the calls for a worker, except that memory
 * is registered and deregistered by any thread, beside those calls and without holding them up.
 */
#ifndef TOWLINE_RDMA_H
#define TOWLINE_RDMA_H

#include <towline/plugin.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TL_MAX_NICS 32
#define TL_MAX_RDMA_BLOB 2048
#define TL_MAX_RDMA_MESSAGE 65536

typedef enum tl_nic_kind {
    TL_NIC_VERBS,
    TL_NIC_EFA,
    TL_NIC_TCP /* the library's software provider, on a network interface */
} tl_nic_kind;

typedef struct tl_nic {
    tl_nic_kind kind;
    char name[64];
    unsigned port;
    unsigned gbits; /* per second; 0 if unknown */
} tl_nic;

/* A worker's address or a registration's rkey, packed for a peer. */
typedef struct tl_rdma_blob {
    size_t size;
    uint8_t bytes[TL_MAX_RDMA_BLOB];
} tl_rdma_blob;

typedef struct tl_rdma_traits {
    char version[32];
    tl_rdma_blob address;
    int fd;               /* what to wait on after `arm` */
    bool enforces_rights; /* an rkey allows only what its registration asked for */
} tl_rdma_traits;

typedef enum tl_rdma_place { TL_RDMA_HOST, TL_RDMA_CUDA, TL_RDMA_HIP } tl_rdma_place;

/* Every registration can be the source of a write. */
enum { TL_RDMA_LOCAL_WRITE = 1, TL_RDMA_REMOTE_READ = 2, TL_RDMA_REMOTE_WRITE = 4 };

typedef struct tl_rdma_memory {
    uint64_t address, size; /* not empty */
    unsigned rights;
    tl_rdma_place place;
    int gpu; /* the current device during the call */
} tl_rdma_memory;

typedef struct tl_rdma_operation {
    void *registration; /* of the local memory */
    const void *key;    /* the packed rkey of the remote memory; equal keys have equal pointers */
    size_t key_size;
    uint64_t local, remote, size;
} tl_rdma_operation;

typedef struct tl_rdma_batch tl_rdma_batch;
struct tl_rdma_batch {
    const tl_rdma_operation *operations;
    size_t count; /* not zero */
    bool is_write;

    /* Once it has ended: TL_OK if every byte is at its destination; TL_ERR_CANCELLED if the back
     * end aborted the batch, which is then worth posting again; or TL_ERR_DISCONNECTED, with a
     * static reason. */
    tl_status status;
    const char *reason;

    struct { /* the back end's own state; the core zeroes it */
        tl_rdma_batch *prev, *next;
        void *endpoint, *keys;
        size_t issued, outstanding;
    } own;
};

/* The back end calls these from inside the worker's other calls. They call nothing in it. */
typedef struct tl_rdma_events {
    void *owner;
    /* A message has arrived from some channel. The bytes last until this returns. */
    void (*received)(void *owner, const void *message, size_t size);
    /* Nothing touches the batch or its local memory any more. */
    void (*ended)(void *owner, tl_rdma_batch *batch);
} tl_rdma_events;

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

    /* Creates the NIC's worker, and copies `events`. Errors: TL_ERR_UNSUPPORTED. */
    tl_status (*open)(const tl_nic *nic, const tl_rdma_events *events, tl_rdma_traits *traits,
                      void **worker);
    /* Ends peers' access to the worker, which must have no endpoints or channels. Messages that are
     * on their way get a few turns to leave. */
    void (*stop)(void *worker);
    /* Frees the worker, which must be stopped and have no registrations. */
    void (*close)(void *worker);

    /* Registers memory and packs its rkey, which is slow. Errors: TL_ERR_UNSUPPORTED, with the
     * remedy if the NIC cannot reach that kind of memory at all. */
    tl_status (*register_memory)(void *worker, const tl_rdma_memory *memory, tl_rdma_blob *key,
                                 void **registration);
    /* Ends a registration that no batch uses. When this returns, the NIC refuses its rkey. */
    void (*deregister_memory)(void *worker, void *registration);

    /* Creates an endpoint. Errors: TL_ERR_UNREACHABLE, TL_ERR_PROTOCOL. */
    tl_status (*connect)(void *worker, const void *address, size_t size, void **endpoint);
    /* Closes the endpoint. Its batches end as soon as they can, perhaps at once. Other endpoints'
     * batches may be aborted too; channels, and the peer's own endpoints, are not disturbed. */
    void (*disconnect)(void *endpoint);
    /* Starts a batch, which must stay in place, with its keys, until it has ended. */
    void (*post)(void *endpoint, tl_rdma_batch *batch);

    /* Errors: as for `connect`. Several channels may lead to one address. */
    tl_status (*open_channel)(void *worker, const void *address, size_t size, void **channel);
    /* What was sent still arrives, unless the channel `is_broken`. Other channels go on. */
    void (*close_channel)(void *channel, bool is_broken);
    /* Takes a message from malloc(), which is not empty, and frees it even on failure. Messages
     * arrive once, in any order, or the channel is broken; the core bounds how many are on their
     * way. Errors: TL_ERR_DISCONNECTED, once the channel is known to be broken. */
    tl_status (*send)(void *channel, void *message, size_t size);

    /* Moves batches and messages on, and serves peers. False if there was nothing to do. */
    bool (*poll)(void *worker);
    /* Asks for the descriptor to signal the next event, before the caller sleeps. */
    tl_rdma_arm_result (*arm)(void *worker);
} tl_rdma;

#ifdef __cplusplus
}
#endif

#endif
