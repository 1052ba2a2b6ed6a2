#include "gpu/borrower.h"

#include "gpu/loans.h"
#include "platform/containers.h"
#include "platform/error.h"
#include "platform/fd.h"
#include "platform/memfd.h"
#include "platform/text.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <unistd.h>

#define MAX_BORROWED 65536

struct borrowed_name {
    uint64_t key, gpu;
};

struct borrowed {
    struct borrowed_name name;
    UT_hash_handle hh;
    struct device_mapping *mapping; /* NULL if it could not be made */
    struct window window;
    bool is_recalled;
    char reason[MAX_REASON + 1];
};

struct borrower {
    int socket;
    int64_t patience;
    bool has_ended; /* the lender has gone, or is no longer listened to */
    bool has_recalls;
    struct borrowed *table;
};

static int open_pair(int ends[2])
{
    return socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) ? -1 : ends[0];
}

tl_status borrower_open(const tl_transport *transport, tl_stream *stream, int64_t patience,
                        struct borrower **result)
{
    struct borrower *borrower = malloc(sizeof *borrower);
    if (!borrower)
        return FAIL_NO_MEMORY("mapping GPU memory");
    int ends[2] = {-1, -1};
    *borrower = (struct borrower){.socket = FD_OPEN(open_pair(ends)), .patience = patience};
    tl_status status = TL_OK;
    if (borrower->socket < 0 || !transport->pass(stream, ends[1])) {
        status = FAIL(TL_ERR_SYSTEM, "cannot pass a socket to the peer: %m");
        borrower_close(borrower);
    } else {
        *result = borrower;
    }
    if (ends[1] >= 0)
        close(ends[1]);
    return status;
}

static struct borrowed *find(const struct borrower *borrower, uint64_t key, int gpu)
{
    struct borrowed_name name = {key, (uint64_t)gpu};
    struct borrowed *borrowed;
    HASH_FIND(hh, borrower->table, &name, sizeof name, borrowed);
    return borrowed;
}

static void unmap(struct borrowed *borrowed)
{
    if (borrowed->mapping)
        device_mapping_close(borrowed->mapping);
    borrowed->mapping = NULL;
}

static void destroy(struct borrowed *borrowed)
{
    unmap(borrowed);
    free(borrowed);
}

void borrower_close(struct borrower *borrower)
{
    if (!borrower)
        return;
    HASH_DESTROY_ALL(hh, borrower->table, destroy);
    fd_close(&borrower->socket);
    free(borrower);
}

/* Only for reading: the lender must not see an end while anything is mapped. */
void borrower_interrupt(struct borrower *borrower)
{
    shutdown(borrower->socket, SHUT_RD);
}

void borrower_hang_up(struct borrower *borrower)
{
    fd_close(&borrower->socket);
}

int borrower_socket(const struct borrower *borrower)
{
    return borrower->has_ended ? -1 : borrower->socket;
}

/* ---- Messages ---- */

static void await(struct borrower *borrower, short events)
{
    struct pollfd awaited = {borrower->socket, (short)(events | POLLRDHUP)};
    struct timespec patience = clock_timespec(borrower->patience);
    int ready = ppoll(&awaited, 1, borrower->patience < 0 ? NULL : &patience, NULL);
    borrower->has_ended |= !ready || (ready > 0 && !(awaited.revents & events));
}

static void tell(struct borrower *borrower, enum loan_message_kind kind, uint64_t key)
{
    struct loan_message message = {kind, key};
    while (!borrower->has_ended &&
           !fd_send_message(borrower->socket, &message, sizeof message, -1)) {
        if (errno == EAGAIN)
            await(borrower, POLLOUT);
        else
            borrower->has_ended = true;
    }
}

/* On every GPU, because one message returns the loan for them all. */
static void mark_recalled(struct borrower *borrower, uint64_t key)
{
    for (int gpu = 0; gpu < TL_MAX_GPUS; gpu++) {
        struct borrowed *borrowed = find(borrower, key, gpu);
        if (borrowed)
            borrower->has_recalls = borrowed->is_recalled = true;
    }
}

/* Notes recalls until an answer comes, which gives true, or nothing more has arrived. */
static bool listen_for(struct borrower *borrower, struct loan_message *message, int *fd)
{
    while (!borrower->has_ended) {
        ssize_t size = fd_receive_message(borrower->socket, message, sizeof *message, fd);
        if (size == sizeof *message && message->kind != LOAN_RECALL)
            return true;
        fd_close(fd);
        if (size != sizeof *message) {
            borrower->has_ended = size >= 0 || errno != EAGAIN;
            break;
        }
        mark_recalled(borrower, message->key);
    }
    return false;
}

static void note_recalls(struct borrower *borrower)
{
    struct loan_message unasked;
    int fd;
    if (!listen_for(borrower, &unasked, &fd))
        return;
    borrower->has_ended = true;
    fd_close(&fd);
}

static enum refusal no_answer(void)
{
    return FAIL(REFUSAL_UNMAPPED, "the memory's owner does not answer requests to map it");
}

/* Close the descriptor afterwards, if it is not -1. */
static enum refusal ask(struct borrower *borrower, enum loan_message_kind question, uint64_t key,
                        struct loan_message *answer, int *fd)
{
    tell(borrower, question, key);
    while (!listen_for(borrower, answer, fd)) {
        *fd = -1;
        if (borrower->has_ended)
            return no_answer();
        await(borrower, POLLIN);
    }
    size_t length = strnlen(answer->reason, MAX_REASON);
    if (answer->kind == LOAN_REFUSED && text_is_name(answer->reason, length))
        return FAIL(REFUSAL_UNMAPPED, "%.*s", (int)length, answer->reason);
    if (answer->kind == LOAN_GONE)
        return REFUSAL_RECALLED;
    borrower->has_ended = answer->kind != (question == LOAN_ASK        ? LOAN_OFFER
                                           : question == LOAN_ASK_FILE ? LOAN_FILE
                                                                       : LOAN_CHUNK);
    return borrower->has_ended ? no_answer() : REFUSAL_NONE;
}

/* ---- Mapping ---- */

tl_status borrower_map_file(struct borrower *borrower, uint64_t key, size_t size, void **mapping)
{
    struct loan_message answer;
    int fd;
    enum refusal refusal = ask(borrower, LOAN_ASK_FILE, key, &answer, &fd);
    *mapping = refusal ? NULL : memfd_map_untrusted(fd, 0, size, false);
    fd_close(&fd);
    if (refusal)
        return refusal == REFUSAL_RECALLED ? FAIL(TL_ERR_STALE, "its owner no longer shares it")
                                           : TL_ERR_UNSUPPORTED;
    return *mapping ? TL_OK : FAIL(TL_ERR_UNSUPPORTED, "its memory cannot be mapped here");
}

static enum refusal import_chunks(struct borrower *borrower, struct borrowed *borrowed)
{
    enum refusal refusal = REFUSAL_NONE;
    while (!refusal && device_mapping_wants(borrowed->mapping)) {
        struct loan_message chunk;
        int fd;
        refusal = ask(borrower, LOAN_ASK_CHUNK, borrowed->name.key, &chunk, &fd);
        if (!refusal && device_import_chunk(borrowed->mapping,
                                            (struct device_chunk){chunk.address, chunk.size}, fd))
            refusal = REFUSAL_UNMAPPED;
        fd_close(&fd);
    }
    return refusal;
}

static enum refusal import(struct borrower *borrower, struct borrowed *borrowed)
{
    struct loan_message loan;
    int fd;
    enum refusal refusal = ask(borrower, LOAN_ASK, borrowed->name.key, &loan, &fd);
    fd_close(&fd);
    if (refusal)
        return refusal;
    if (!window_covers(&(struct window){loan.offer.base, loan.offer.size}, loan.address, loan.size))
        return FAIL(REFUSAL_UNMAPPED, "its owner offered less than the region");
    if (device_import(&loan.offer, (int)borrowed->name.gpu, &borrowed->mapping))
        return REFUSAL_UNMAPPED;
    refusal = import_chunks(borrower, borrowed);
    if (!refusal)
        borrowed->window = (struct window){
            loan.address, loan.size, device_mapping_base(borrowed->mapping) - loan.offer.base};
    return refusal;
}

/* A failure is remembered too, until the region is recalled: trying is slow. */
static enum refusal borrow(struct borrower *borrower, uint64_t key, int gpu)
{
    if (HASH_COUNT(borrower->table) >= MAX_BORROWED)
        return FAIL(REFUSAL_UNMAPPED, "%d regions of the peer are mapped already", MAX_BORROWED);
    struct borrowed *borrowed =
        HASH_ADD_NEW(borrower->table, name, ((struct borrowed_name){key, (uint64_t)gpu}));
    if (!borrowed)
        return FAIL(REFUSAL_UNMAPPED, "out of memory for a mapping");
    enum refusal refusal = import(borrower, borrowed);
    if (refusal) {
        snprintf(borrowed->reason, sizeof borrowed->reason, "%.*s", MAX_REASON, tl_last_error());
        unmap(borrowed);
    }
    /* The recall of one that is gone has come, or is on its way and would find nothing. */
    if (refusal == REFUSAL_RECALLED)
        mark_recalled(borrower, key);
    return REFUSAL_NONE;
}

void borrower_settle(struct borrower *borrower)
{
    note_recalls(borrower);
    if (borrower->has_ended) {
        HASH_DESTROY_ALL(hh, borrower->table, destroy);
        shutdown(borrower->socket, SHUT_WR);
    }
    if (!borrower->has_recalls)
        return;
    borrower->has_recalls = false;
    struct borrowed *borrowed, *next;
    /* First all of them, because one region can be mapped for several GPUs. */
    HASH_ITER (hh, borrower->table, borrowed, next) {
        if (borrowed->is_recalled)
            unmap(borrowed);
    }
    HASH_ITER (hh, borrower->table, borrowed, next) {
        if (borrowed->is_recalled) {
            tell(borrower, LOAN_RETURNED, borrowed->name.key);
            HASH_DEL(borrower->table, borrowed);
            destroy(borrowed);
        }
    }
}

bool borrower_has_all(const struct borrower *borrower, const struct pieces *regions, int gpu)
{
    for (size_t i = 0; i < regions->count; i++) {
        if (!find(borrower, regions->at[i].key, gpu))
            return false;
    }
    return !borrower->has_recalls && !borrower->has_ended;
}

static enum refusal check(const struct borrower *borrower, const struct borrowed *borrowed)
{
    if (borrower->has_ended)
        return no_answer();
    if (borrowed->is_recalled)
        return REFUSAL_RECALLED;
    return borrowed->mapping ? REFUSAL_NONE : FAIL(REFUSAL_UNMAPPED, "%s", borrowed->reason);
}

enum refusal borrower_map(struct borrower *borrower, const struct pieces *regions, int gpu,
                          struct window *windows)
{
    if (borrower->has_recalls || borrower->has_ended)
        borrower_settle(borrower);
    for (size_t i = 0; i < regions->count; i++) {
        uint64_t key = regions->at[i].key;
        enum refusal refusal = find(borrower, key, gpu) ? REFUSAL_NONE : borrow(borrower, key, gpu);
        const struct borrowed *borrowed = find(borrower, key, gpu);
        if (refusal || (refusal = check(borrower, borrowed)))
            return refusal;
        windows[i] = borrowed->window;
    }
    return REFUSAL_NONE;
}

enum refusal borrower_confirm(struct borrower *borrower, const struct pieces *regions, int gpu)
{
    note_recalls(borrower);
    enum refusal refusal = REFUSAL_NONE;
    for (size_t i = 0; i < regions->count && !refusal; i++)
        refusal = check(borrower, find(borrower, regions->at[i].key, gpu));
    return refusal;
}
