#include "gpu/borrowed.h"
#include "platform/error.h"
#include "platform/fd.h"
#include "platform/memfd.h"
#include "platform/text.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>

/* Long enough for the requests that were on their way when an import from another host failed. */
#define REMOTE_FAILURE_TIME (100 * MILLISECOND)

tl_status borrower_open(int socket, bool is_remote, int64_t patience, struct borrower **result)
{
    struct borrower *borrower = malloc(sizeof *borrower);
    if (!borrower) {
        fd_close(&socket);
        return FAIL_NO_MEMORY("mapping GPU memory");
    }
    *borrower = (struct borrower){socket, patience, is_remote};
    *result = borrower;
    return TL_OK;
}

bool borrower_is_remote(const struct borrower *borrower)
{
    return borrower->is_remote;
}

struct borrowed *borrower_find(const struct borrower *borrower, uint64_t key, int gpu)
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
    free(borrowed->chunks);
    borrowed->chunks = NULL;
    borrowed->chunk_count = 0;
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
    free(borrower->idle.chunks);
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

void borrower_send(struct borrower *borrower, const void *message, size_t size)
{
    while (!borrower->has_ended && !fd_send_message(borrower->socket, message, size, -1)) {
        if (errno == EAGAIN)
            await(borrower, POLLOUT);
        else
            borrower->has_ended = true;
    }
}

static void tell(struct borrower *borrower, enum loan_message_kind kind, uint64_t key)
{
    struct loan_message message;
    memset(&message, 0, sizeof message);
    message.kind = kind;
    message.key = key;
    borrower_send(borrower, &message, sizeof message);
}

/* On every GPU, because one message returns the loan for them all. */
static void end_loan(struct borrower *borrower, uint64_t key, enum refusal why)
{
    for (int gpu = 0; gpu < TL_MAX_GPUS; gpu++) {
        struct borrowed *borrowed = borrower_find(borrower, key, gpu);
        if (borrowed && borrowed->end != REFUSAL_RECALLED)
            borrowed->end = why;
        borrower->has_returns |= borrowed != NULL;
    }
}

/* An allocator swaps many regions at once, so one change ends the loans of all chunks. */
static void take_verdict(struct borrower *borrower, uint64_t kind)
{
    borrower->asking->refusal = kind == LOAN_VALID     ? REFUSAL_NONE
                                : kind == LOAN_INVALID ? REFUSAL_RECALLED
                                                       : REFUSAL_SWAPPED;
    borrower->asking = NULL;
    for (const struct borrowed *at = borrower->table; at && kind == LOAN_CHANGED;
         at = at->hh.next) {
        if (at->chunk_count && !at->end)
            end_loan(borrower, at->name.key, REFUSAL_SWAPPED);
    }
}

/* Takes recalls and verdicts until another answer comes, which gives true, or nothing is left. */
static bool listen_for(struct borrower *borrower, struct loan_message *message, int *fd)
{
    while (!borrower->has_ended) {
        ssize_t size = fd_receive_message(borrower->socket, message, sizeof *message, fd);
        if (size != sizeof *message) {
            borrower->has_ended = size >= 0 || errno != EAGAIN;
            fd_close(fd);
            break;
        }
        if (message->kind == LOAN_RECALL)
            end_loan(borrower, message->key, REFUSAL_RECALLED);
        else if (borrower->asking && message->kind >= LOAN_VALID)
            take_verdict(borrower, message->kind);
        else
            return true;
        fd_close(fd);
    }
    return false;
}

void borrower_listen(struct borrower *borrower)
{
    struct loan_message unasked;
    int fd;
    if (!listen_for(borrower, &unasked, &fd))
        return;
    borrower->has_ended = true;
    fd_close(&fd);
}

enum refusal borrower_unanswered(void)
{
    return FAIL(REFUSAL_UNMAPPED, "the memory's owner does not answer requests to map it");
}

/* Close the descriptor afterwards, if it is not -1. */
static enum refusal ask(struct borrower *borrower, enum loan_message_kind question, uint64_t key,
                        struct loan_message *answer, int *fd)
{
    while (borrower->asking && !borrower->has_ended) {
        await(borrower, POLLIN);
        borrower_listen(borrower);
    }
    tell(borrower, question, key);
    while (!listen_for(borrower, answer, fd)) {
        *fd = -1;
        if (borrower->has_ended)
            return borrower_unanswered();
        await(borrower, POLLIN);
    }
    size_t length = strnlen(answer->reason, MAX_REASON);
    if (answer->kind == LOAN_REFUSED && text_is_name(answer->reason, length))
        return FAIL(REFUSAL_UNMAPPED, "%.*s", (int)length, answer->reason);
    if (answer->kind == LOAN_GONE || answer->kind == LOAN_SWAPPED)
        return answer->kind == LOAN_GONE ? REFUSAL_RECALLED : REFUSAL_SWAPPED;
    borrower->has_ended = answer->kind != (question == LOAN_ASK        ? LOAN_OFFER
                                           : question == LOAN_ASK_FILE ? LOAN_FILE
                                                                       : LOAN_CHUNK);
    return borrower->has_ended ? borrower_unanswered() : REFUSAL_NONE;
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

static enum refusal add_chunk(struct borrowed *borrowed, const struct device_chunk *chunk, int fd)
{
    size_t count = borrowed->chunk_count;
    if (!(count & (count - 1))) {
        void *grown = reallocarray(borrowed->chunks, MAX(2 * count, 1), sizeof *borrowed->chunks);
        if (!grown)
            return FAIL(REFUSAL_UNMAPPED, "out of memory for a mapping");
        borrowed->chunks = grown;
    }
    if (device_import_chunk(borrowed->mapping, chunk, fd))
        return REFUSAL_UNMAPPED;
    borrowed->chunks[borrowed->chunk_count++] =
        (struct borrowed_chunk){chunk->address, chunk->size, chunk->id};
    return REFUSAL_NONE;
}

static enum refusal import_chunks(struct borrower *borrower, struct borrowed *borrowed)
{
    enum refusal refusal = REFUSAL_NONE;
    while (!refusal && device_mapping_wants(borrowed->mapping)) {
        struct loan_message answer;
        int fd;
        refusal = ask(borrower, LOAN_ASK_CHUNK, borrowed->name.key, &answer, &fd)
                      ?: add_chunk(borrowed, &answer.chunk, fd);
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
    if (borrower->is_remote && (loan.offer.sharing != SHARED_BY_FABRIC || loan.offer.process))
        return FAIL(REFUSAL_UNMAPPED, "its owner, on another host, offered no fabric handle");
    if (device_import(&loan.offer, (int)borrowed->name.gpu, &borrowed->mapping))
        return REFUSAL_UNMAPPED;
    refusal = import_chunks(borrower, borrowed);
    if (!refusal)
        borrowed->window = (struct window){
            loan.address, loan.size, device_mapping_base(borrowed->mapping) - loan.offer.base,
            .may_lose_pages = loan.offer.sharing != SHARED_BY_HANDLE && !borrowed->chunk_count};
    return refusal;
}

/* A failure is remembered too, because trying is slow: on one host, until the region is recalled.
 */
static enum refusal borrow(struct borrower *borrower, uint64_t key, int gpu)
{
    if (HASH_COUNT(borrower->table) >= MAX_LOANS)
        return FAIL(REFUSAL_UNMAPPED, "%d regions of the peer are mapped already", MAX_LOANS);
    struct borrowed *borrowed =
        HASH_ADD_NEW(borrower->table, name, ((struct borrowed_name){key, (uint64_t)gpu}));
    if (!borrowed)
        return FAIL(REFUSAL_UNMAPPED, "out of memory for a mapping");
    enum refusal refusal = import(borrower, borrowed);
    if (refusal) {
        snprintf(borrowed->reason, sizeof borrowed->reason, "%.*s", MAX_REASON, tl_last_error());
        unmap(borrowed);
        if (borrower->is_remote)
            borrower->forget_at = clock_now() + REMOTE_FAILURE_TIME;
    }
    /* The recall of one that is gone has come, or is on its way and would find nothing. */
    if (refusal == REFUSAL_RECALLED || refusal == REFUSAL_SWAPPED)
        end_loan(borrower, key, refusal);
    return REFUSAL_NONE;
}

/* The lender counts a failed import as a loan, so forgetting one has to return it. */
void borrower_forget_failures(struct borrower *borrower)
{
    if (!borrower->forget_at || clock_now() < borrower->forget_at)
        return;
    borrower->forget_at = 0;
    for (const struct borrowed *at = borrower->table; at; at = at->hh.next) {
        if (!at->mapping && !at->end)
            end_loan(borrower, at->name.key, REFUSAL_SWAPPED);
    }
}

void borrower_settle(struct borrower *borrower)
{
    borrower_listen(borrower);
    if (borrower->has_ended) {
        HASH_DESTROY_ALL(hh, borrower->table, destroy);
        shutdown(borrower->socket, SHUT_WR);
    }
    if (!borrower->has_returns)
        return;
    borrower->has_returns = false;
    struct borrowed *borrowed, *next;
    /* First all of them, because one region can be mapped for several GPUs. */
    HASH_ITER (hh, borrower->table, borrowed, next) {
        if (borrowed->end)
            unmap(borrowed);
    }
    HASH_ITER (hh, borrower->table, borrowed, next) {
        if (borrowed->end) {
            tell(borrower, LOAN_RETURNED, borrowed->name.key);
            HASH_DEL(borrower->table, borrowed);
            destroy(borrowed);
        }
    }
}

bool borrower_has_all(const struct borrower *borrower, const struct pieces *regions, int gpu)
{
    for (size_t i = 0; i < regions->count; i++) {
        if (!borrower_find(borrower, regions->at[i].key, gpu))
            return false;
    }
    return !borrower->has_returns && !borrower->has_ended;
}

static enum refusal check(const struct borrower *borrower, const struct borrowed *borrowed)
{
    if (borrower->has_ended)
        return borrower_unanswered();
    if (borrowed->end)
        return borrowed->end;
    return borrowed->mapping ? REFUSAL_NONE : FAIL(REFUSAL_UNMAPPED, "%s", borrowed->reason);
}

enum refusal borrower_map(struct borrower *borrower, const struct pieces *regions, int gpu,
                          struct window *windows)
{
    if (borrower->has_returns || borrower->has_ended)
        borrower_settle(borrower);
    for (size_t i = 0; i < regions->count; i++) {
        uint64_t key = regions->at[i].key;
        enum refusal refusal =
            borrower_find(borrower, key, gpu) ? REFUSAL_NONE : borrow(borrower, key, gpu);
        const struct borrowed *borrowed = borrower_find(borrower, key, gpu);
        if (refusal || (refusal = check(borrower, borrowed)))
            return refusal;
        windows[i] = borrowed->window;
    }
    return REFUSAL_NONE;
}

enum refusal borrower_confirm(struct borrower *borrower, const struct pieces *regions, int gpu)
{
    borrower_listen(borrower);
    enum refusal refusal = REFUSAL_NONE;
    for (size_t i = 0; i < regions->count && !refusal; i++)
        refusal = check(borrower, borrower_find(borrower, regions->at[i].key, gpu));
    return refusal;
}
