/* A published model: its tensors, its version, and the pulls in flight.
 *
 * Pulls read the tensors one-sidedly, and ask afterwards whether the version still stands. So a
 * pull's pin only asks an update to wait, and dropping one is always safe. Whatever a call changes
 * is guarded by the agent's lock.
 */
#pragma once

#include "weights/lifetime.h"
#include "weights/memory.h"
#include "weights/messages.h"

#define MAX_CASTERS 4

/* A pull that has begun on the current version. */
struct pin {
    uint64_t id;
    const struct caller *caller;
    UT_hash_handle hh;
    /* Once it has joined a chain of receivers that want the same bytes: */
    struct pin *prev, *next;
    uint8_t fingerprint[FINGERPRINT_SIZE];
    struct iovec offer; /* empty unless it relays */
};

/* Threads that narrow fp32 for pulls, into slots that those read and then return. */
struct casters {
    struct buffer buffer;
    struct cast_slot {
        enum { SLOT_FREE, SLOT_FILLING, SLOT_LENT } state;
        const struct caller *caller;
        uint64_t pull, serial;
        int64_t due; /* from then on, a call that finds no free slot takes this one */
    } slots[CAST_SLOTS];
    uint64_t last_serial;
    struct held_calls queue;
    pthread_cond_t has_work;
    pthread_t threads[MAX_CASTERS];
    unsigned count;
};

struct tl_model {
    struct lifetime lifetime;
    struct callee callee;
    bool is_listed; /* among the agent's callees */
    struct tensors tensors;
    struct iovec manifest;

    uint64_t version;
    /* While DRAINING, new pulls wait and pinned ones go on. */
    enum { MODEL_READY, MODEL_DRAINING, MODEL_WRITING } state;
    bool is_torn; /* the latest update was not complete */
    struct pin *pins, *joined;
    struct held_calls beginning;
    struct casters casters;
    char name[TL_MAX_MODEL_NAME + 1];
};

/* Checks a model's name, and gives its region's. */
tl_status model_region_name(const char *name, char region_name[TL_MAX_NAME + 1]);

/* ---- serve.c, with the lock ---- */

void model_called(struct callee *callee, struct inbound *call);
void model_hung_up(struct callee *callee, const struct caller *caller);
void model_drop_pins(tl_model *model);

/* ---- casters.c ---- */

/* Without the lock. Starting does nothing for a model without fp32. */
tl_status casters_start(tl_model *model);
void casters_join(tl_model *model);

/* With the lock. */
void casters_queue(tl_model *model, struct inbound *call);
void casters_take_return(tl_model *model, struct inbound *call, struct reader *request);
/* Frees the slots that are lent to that pull, or over that link. */
void casters_reclaim(tl_model *model, uint64_t pull, const struct caller *caller);
