/* A pull, or a load. Each post runs on a thread of its own, which makes the transfers, waits for
 * them and casts. So what follows is that thread's, unless it says otherwise.
 *
 *   pull.c         the public calls, and waiting
 *   publishers.c   agreeing on a version, and confirming it afterwards
 *   relay.c        passing bytes on to the next receiver, and getting them from the one before
 *   load.c         reading safetensors in place of publishers
 *   fetch.c        running a plan
 */
#pragma once

#include "weights/lifetime.h"
#include "weights/messages.h"
#include "weights/plan.h"

/* A relay that is silent for this long counts as frozen. */
#define RELAY_SILENCE (500 * MILLISECOND)

/* The sources of a pull's bytes, and the plan for those. */
struct route {
    struct source *sources;
    size_t source_count;
    struct matches matches;
    struct plan plan;
    bool is_relay;
};

/* What the next receiver in the chain sees of this pull. */
struct relay {
    /* Under the agent's lock. */
    struct callee callee; /* its key is 0 unless it is listed */
    struct held_calls held;
    bool is_wanted;       /* an OPEN waits for the thread to make the manifest */
    tl_status failure;    /* of that */
    struct iovec opening; /* the reply to OPEN */
    const struct caller *child;
    uint64_t child_at; /* the bytes that it has asked for */

    tl_region_id *regions; /* the tensors once more, read-only and open to peers */
    struct iovec manifest;
    tl_region_id manifest_region;
};

struct tl_pull {
    struct lifetime lifetime;
    struct tensors tensors;
    char *name;                                  /* the model's, or the path */
    const struct safetensors_table *safetensors; /* for a load */
    struct route route;                          /* to the publishers, or to the store */
    bool is_planned;
    XXH128_hash_t fingerprint;
    struct buffer staging, scratch;

    /* Under `lifetime.stopping`. */
    pthread_t thread;
    bool has_thread;

    /* One post's. */
    tl_transfer *fence; /* on a GPU's stream, or NULL */
    int64_t posted_at;
    uint64_t id, version;
    struct {
        struct remote_call call;
        int64_t due;
        size_t turn;
        bool has_failed;
    } check;
    struct relay relay;

    /* Under the agent's lock. The thread alone writes `info` while the pull runs. */
    tl_pull_info info;
    bool is_cancelled, is_woken;
    struct completion *watchers;
    char failure[TL_MAX_MESSAGE + 1];
};

/* ---- pull.c ---- */

/* Ends a pull_pause(). With the lock. */
void pull_wake(tl_pull *pull);
/* Waits until the agent's count of ended transfers has passed `seen`, the pull is woken, or the
 * timeout passes. Errors: TL_ERR_CANCELLED, TL_ERR_CLOSED. */
tl_status pull_pause(tl_pull *pull, uint64_t seen, int64_t timeout);
/* The transfer's outcome, or an error as above. TL_ERR_STALLED after `silence` without progress. */
tl_status pull_await(tl_pull *pull, tl_transfer *transfer, int64_t silence);
/* Makes the plan for `pull->route`, whose sources have their manifests. */
tl_status pull_plan(tl_pull *pull, enum source_kind kind, const char *where);

/* Drops the plan and the manifests, and keeps the peers. */
void route_clear(struct route *route);

/* ---- publishers.c ---- */

/* Reads and decodes the manifests of the route's sources. */
tl_status route_open(tl_pull *pull, struct route *route, int64_t silence);
/* Writes the head of a call to a publisher, and returns its end. */
uint8_t *message_head(uint8_t *bytes, enum message type, const tl_pull *pull, uint64_t version);
/* Sends each source a message that matters only to others, and waits a moment at most for the
 * replies. The thread's last error stays. */
void say_farewell(struct source *sources, size_t count, const void *message, size_t size);
/* Asks the publishers in turn whether the version still stands, so that a pull that cannot succeed
 * ends early. Never waits. */
tl_status publishers_check(tl_pull *pull);
tl_status publishers_pull(tl_pull *pull);

/* ---- relay.c ---- */

/* Fetches all bytes, from earlier receivers as far as they can be had there. */
tl_status relay_fetch(tl_pull *pull);
/* Makes the manifest that the next receiver has asked for. */
void relay_prepare(tl_pull *pull);
/* Stops serving; after a success, once the next receiver has finished too, if it is about to. */
void relay_stop(tl_pull *pull, bool has_succeeded);
tl_status relay_deregister(tl_pull *pull);

/* ---- load.c ---- */

tl_status load_run(tl_pull *pull);

/* ---- fetch.c ---- */

/* Runs the route's plan, which starts at `info.bytes_done`. No transfer of it is live afterwards.
 */
tl_status fetch_route(tl_pull *pull, struct route *route);
/* Fills the shards that are tied at the sources. */
tl_status fetch_copies(tl_pull *pull);
