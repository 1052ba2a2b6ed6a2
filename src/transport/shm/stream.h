/* A stream between two processes on one host: a ring each way in a sealed memfd, beside a Unix
 * socket that carries descriptors, wakes a sleeper and reports the other end's death.
 *
 * The other end can write anything into the shared area at any time. So each end keeps its own
 * positions privately, checks each position that it reads, and parses only private copies.
 */
#pragma once

#include "transport/trial.h"

#include <stdalign.h>
#include <stdatomic.h>
#include <towline/plugin.h>

#define RING_SIZE (768 * KIB)
#define LOAN_SLOTS 512
#define EXPOSURE_SLOTS 1024

enum { SLEEPING_FOR_INPUT = 1, SLEEPING_FOR_ROOM = 2 };

/* What one end publishes. Fields lie two cache lines apart, because processors fetch those in
 * pairs. */
struct shm_end {
    alignas(2 * CACHE_LINE) _Atomic uint64_t produced;
    alignas(2 * CACHE_LINE) _Atomic uint64_t consumed;
    alignas(2 * CACHE_LINE) _Atomic uint32_t sleeping; /* cleared by whoever wakes this end */
    _Atomic uint32_t cannot_borrow;                    /* for now: new loans would be dropped */
    _Atomic uint32_t recalls; /* counts them, so that none depends on room in the socket */
    alignas(2 * CACHE_LINE) _Atomic uint32_t core; /* that it last ran on, + 1 */
    alignas(2 *
            CACHE_LINE) _Atomic uint64_t lent[LOAN_SLOTS]; /* ids, each in slot id % LOAN_SLOTS */
    _Atomic uint64_t dropped[LOAN_SLOTS]; /* the other end's loans that could not be mapped */
};

/* A region of the accepting end's that the dialler may read by itself; see cma.c. */
struct shm_exposure {
    _Atomic uint64_t key, address, size;
};

struct shm_area {
    union {
        struct {
            struct shm_end ends[2];                  /* the dialler's first */
            _Atomic uint64_t cookie, cookie_address; /* the accepting process's; see cma.c */
            struct shm_exposure exposed[EXPOSURE_SLOTS];
        };
        char largest_page[64 * KIB];
    };
    char rings[2][RING_SIZE];
};

enum shm_message_kind { SHM_DOORBELL = 1, SHM_AREA, SHM_LOAN, SHM_PASSED };

/* Both ends share a kernel, and so a byte order. */
struct shm_message {
    uint64_t kind;
    uint64_t id, file_offset, address, size;
};

struct borrowed {
    uint64_t id, address, size;
    const char *start; /* where `address` is, here */
    void *mapping;
    size_t mapping_size;
};

struct tl_stream {
    int socket;
    bool hung_up;
    bool unread_messages;
    const char *violation; /* set once the other end has broken the protocol */

    struct shm_area *area; /* NULL at the accepting end until the dialler has sent it */
    struct shm_end *mine, *theirs;
    char *outgoing, *incoming;
    uint64_t produced, consumed;
    uint64_t their_produced, their_consumed; /* as last read */
    uint64_t announced_produced, announced_consumed;
    struct trial streaming[2]; /* for short slices, and for whole ones */

    uint64_t *lent;            /* the private truth behind mine->lent; made on first use */
    struct borrowed *borrowed; /* by slot; made on first use */
    uint32_t recalls_heeded;
    bool may_never_borrow; /* a loan was unsafe, or could not be mapped at all */
    int passed[16];
    size_t passed_count;

    bool has_exposed;
    pid_t owner; /* the accepting process: 0 until it is first read, and -1 if it cannot be */
};

/* socket.c */
bool shm_post(tl_stream *stream, struct shm_message message, int fd);
bool shm_pass(tl_stream *stream, int fd);
int shm_take_passed(tl_stream *stream);
bool shm_wake(tl_stream *stream, uint32_t events);
tl_status shm_open_stream(int socket, bool dialled, tl_stream **result);
void shm_close_stream(tl_stream *stream);

/* ring.c */
void shm_send(tl_stream *stream, tl_vector *from);
void shm_flush(tl_stream *stream);
tl_status shm_receive(tl_stream *stream, tl_vector *into);
bool shm_arm(tl_stream *stream, bool for_input, bool for_room);
bool shm_shares_core(tl_stream *stream);
void shm_trim(tl_stream *stream);

/* loans.c */
bool shm_lend(tl_stream *stream, const tl_loan *loan);
void shm_recall(tl_stream *stream, uint64_t id);
const void *shm_borrow(tl_stream *stream, uint64_t id, uint64_t address, uint64_t size);
bool shm_is_lent(tl_stream *stream, uint64_t id);
void shm_loan_arrived(tl_stream *stream, const struct shm_message *message, int fd);
/* Unmaps what has been recalled, and says whether there is room for more. */
void shm_tend_loans(tl_stream *stream);
void shm_end_loans(tl_stream *stream);

/* cma.c */
bool shm_expose(tl_stream *stream, uint64_t key, uint64_t address, uint64_t size);
void shm_conceal(tl_stream *stream, uint64_t key);
bool shm_is_exposed(tl_stream *stream, uint64_t key, uint64_t address, uint64_t size);
bool shm_read(tl_stream *stream, const tl_vector *into, const tl_vector *from);
