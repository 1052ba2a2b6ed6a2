#include "exec/gpu/gpu.h"
#include "gpu/worker.h"
#include "platform/fd.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <sys/epoll.h>
#include <unistd.h>

#define MAX_LENDERS 1024
/* Unmapping waits for the borrower's kernels, and on some drivers for its whole GPU. */
#define RECALL_TIME (2 * SECOND)

struct loan {
    uint64_t key;
    UT_hash_handle hh;
    struct loan *next_due; /* among those whose recall has yet to be sent */
    bool was_offered;      /* else it was refused, and nothing waits for its return */
    enum { LOAN_OUT, LOAN_RECALL_DUE, LOAN_RECALL_SENT } state;
};

struct lender {
    struct task task;
    struct watch watch;
    struct lender *prev, *next;
    struct gpu_executor *gpu;
    struct loan *loans, *due;
    bool is_remote;

    /* The latest offer, and where its first chunk that has not been sent begins. */
    struct device_offer offer;
    uint64_t offer_key, next_chunk;

    /* The driver may block for as long as the application's kernels wait, so only the agent's GPU
     * worker asks it. Meanwhile the lender neither reads nor sends. */
    struct gpu_call call;
    bool is_calling;
    union {
        struct loan_message message;
        struct loan_validation validation;
    } question;

    struct loan_message answer; /* its kind is 0 unless it waits for room in the socket */
    int answer_fd;
    struct access access; /* holds the region while the driver is asked about it */
};

static struct loan *loan_of(const struct lender *lender, uint64_t key)
{
    struct loan *loan;
    HASH_FIND(hh, lender->loans, &key, sizeof key, loan);
    return loan;
}

static bool is_from_this_process(int socket)
{
    struct ucred maker;
    return !getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &maker, &(socklen_t){sizeof maker}) &&
           maker.pid == getpid();
}

/* The answer goes first, so that no recall overtakes the offer that it is about. */
static bool send_next(struct lender *lender)
{
    int socket = lender->watch.fd;
    if (lender->answer.kind) {
        if (!fd_send_message(socket, &lender->answer, sizeof lender->answer, lender->answer_fd))
            return false;
        lender->answer.kind = 0;
        fd_close(&lender->answer_fd);
        return true;
    }
    struct loan *loan = lender->due;
    if (!loan)
        return false;
    struct loan_message recall = {LOAN_RECALL, loan->key, .reason = ""};
    if (!fd_send_message(socket, &recall, sizeof recall, -1))
        return false;
    lender->due = loan->next_due;
    loan->state = LOAN_RECALL_SENT;
    return true;
}

const char *region_unlendable(const struct region *region, bool is_remote)
{
    if (region->unshareable || !is_remote || region->flags & TL_REGION_FABRIC)
        return region->unshareable;
    return "its memory has no fabric handles, or its owner has `encrypt` on";
}

/* ---- Answers, on the GPU's worker ---- */

/* Without the lock. */
static tl_status describe(struct lender *lender, bool wants_chunk)
{
    struct loan_message *answer = &lender->answer;
    struct device_offer *offer = &lender->offer;
    tl_status status;
    if (wants_chunk) {
        if (lender->offer_key != answer->key || lender->next_chunk - offer->base >= offer->size)
            return FAIL(TL_ERR_PROTOCOL, "that chunk was not offered");
        status = device_export_chunk(offer, lender->next_chunk, &answer->chunk, &lender->answer_fd);
        lender->next_chunk += answer->chunk.size;
        return status;
    }
    status = device_export(answer->address, answer->size, lender->is_remote, offer);
    /* Whoever could repeat it to a borrower here could name any of this process's GPU memory. */
    if (lender->is_remote || !is_from_this_process(lender->watch.fd))
        offer->process = 0;
    lender->offer_key = !status && offer->sharing != SHARED_BY_HANDLE ? answer->key : 0;
    lender->next_chunk = offer->base;
    if (!status)
        answer->offer = *offer;
    return status;
}

static enum loan_message_kind lend(struct lender *lender, uint64_t key, bool wants_chunk)
{
    struct context *context = lender->gpu->net->context;
    struct registry *registry = lender->gpu->net->registry;
    struct access *access = &lender->access;
    const struct region *region = region_by_key(&registry->regions, key);
    if (!region)
        return LOAN_GONE;
    lender->answer.address = region->address;
    lender->answer.size = region->size;
    access->pieces.at[0] = (struct piece){key, region->address, 1};
    access->pieces.bytes = access->pieces.count = 1;
    if (!access_open(registry, access, ACCESS_GPU | ACCESS_TRUSTED, NULL))
        return LOAN_GONE;
    /* Even a refusal is a loan, so that the borrower hears when to forget it. */
    bool is_noted = loan_of(lender, key) || HASH_ADD_NEW(lender->loans, key, key);
    const char *reason = region_unlendable(region, lender->is_remote);
    tl_status status = !is_noted ? FAIL_NO_MEMORY("a loan")
                       : reason  ? FAIL(TL_ERR_UNSUPPORTED, "%s", reason)
                                 : TL_OK;
    if (!status) {
        access_enter(access);
        context_unlock(context);
        status = describe(lender, wants_chunk);
        context_lock(context);
        access_leave(access);
        loan_of(lender, key)->was_offered |= !status;
    }
    access_close(access);
    if (!status)
        return wants_chunk ? LOAN_CHUNK : LOAN_OFFER;
    if (access->is_swappable && (status == TL_ERR_RANGE || status == TL_ERR_INVALID))
        return LOAN_SWAPPED;
    snprintf(lender->answer.reason, sizeof lender->answer.reason, "%.*s", MAX_REASON,
             tl_last_error());
    return LOAN_REFUSED;
}

/* Keys are never used again, so a region that is there now was there throughout the copy. */
static enum loan_message_kind validate(struct lender *lender,
                                       const struct loan_validation *question)
{
    const struct chunk_name *end = question->chunks + question->count, *chunk;
    for (chunk = question->chunks; chunk < end; chunk++) {
        if (!region_by_key(&lender->gpu->net->registry->regions, chunk->key))
            return LOAN_INVALID;
    }
    context_unlock(lender->gpu->net->context);
    for (chunk = question->chunks; chunk < end && device_chunk_id(chunk->address) == chunk->id;)
        chunk++;
    context_lock(lender->gpu->net->context);
    return chunk == end ? LOAN_VALID : LOAN_CHANGED;
}

static void answer(struct gpu_call *call)
{
    struct lender *lender = CONTAINER_OF(call, struct lender, call);
    const struct loan_message *question = &lender->question.message;
    memset(&lender->answer, 0, sizeof lender->answer);
    lender->answer.key = question->key;
    lender->answer.kind = question->kind == LOAN_VALIDATE
                              ? validate(lender, &lender->question.validation)
                              : lend(lender, question->key, question->kind == LOAN_ASK_CHUNK);
    lender->is_calling = false;
    send_next(lender); /* at once, since a transfer may be waiting for it */
    task_wake(&lender->task);
    progress_wake_waiters(&lender->gpu->net->context->progress);
}

/* ---- The socket ---- */

static void answer_with_file(struct lender *lender, uint64_t key)
{
    const struct region *region = region_by_key(&lender->gpu->net->registry->regions, key);
    if (region && region->loan.id && !region->loan.file_offset && !lender->is_remote)
        lender->answer_fd = FD_OPEN(fcntl(region->loan.fd, F_DUPFD_CLOEXEC, 0));
    memset(&lender->answer, 0, sizeof lender->answer);
    lender->answer.kind = lender->answer_fd < 0 ? LOAN_GONE : LOAN_FILE;
}

static void take_back(struct lender *lender, uint64_t key)
{
    struct loan *loan = loan_of(lender, key);
    if (!loan)
        return;
    if (loan->state == LOAN_RECALL_DUE)
        LL_DELETE2(lender->due, loan, next_due);
    HASH_DEL(lender->loans, loan);
    free(loan);
    progress_wake_waiters(&lender->gpu->net->context->progress);
}

static bool is_sound(const struct lender *lender, size_t size)
{
    const struct loan_validation *validation = &lender->question.validation;
    if (size < loan_validation_size(0) || validation->kind != LOAN_VALIDATE)
        return size == sizeof lender->question.message;
    return validation->count <= MAX_VALIDATED && size == loan_validation_size(validation->count);
}

/* An agent without a worker has no GPU memory, so its answers need no driver. */
static void call_worker(struct lender *lender)
{
    lender->is_calling = true;
    if (lender->gpu->gpus->worker)
        gpu_worker_call(lender->gpu->gpus->worker, &lender->call);
    else
        answer(&lender->call);
}

static bool receive_next(struct lender *lender)
{
    const struct loan_message *message = &lender->question.message;
    ssize_t size = recv(lender->watch.fd, &lender->question, sizeof lender->question, MSG_DONTWAIT);
    /* A reset is reported once, ahead of any messages that are still queued. */
    if (size < 0 && (errno == EAGAIN || errno == ECONNRESET))
        return errno == ECONNRESET;
    uint64_t kind = size > 0 && is_sound(lender, (size_t)size) ? message->kind : 0;
    if (kind == LOAN_RETURNED)
        take_back(lender, message->key);
    else if (lender->answer.kind || !kind || kind > LOAN_VALIDATE)
        task_end(&lender->task);
    else if (kind == LOAN_ASK_FILE)
        answer_with_file(lender, message->key);
    else
        call_worker(lender);
    return true;
}

static bool run(struct task *task, bool brief)
{
    struct lender *lender = CONTAINER_OF(task, struct lender, task);
    bool worked = !lender->is_calling && receive_next(lender);
    worked |= !lender->is_calling && !task->ended && send_next(lender);
    task->woken |= worked;
    return worked;
}

static void destroy(struct task *task)
{
    struct lender *lender = CONTAINER_OF(task, struct lender, task);
    struct gpu_executor *gpu = lender->gpu;
    watch_stop(&lender->watch);
    fd_close(&lender->watch.fd);
    fd_close(&lender->answer_fd);
    HASH_DESTROY_ALL(hh, lender->loans, free);
    DL_DELETE(gpu->lenders, lender);
    gpu->lender_count--;
    free(lender);
}

static void socket_ready(struct watch *watch, uint32_t events)
{
    task_wake(&CONTAINER_OF(watch, struct lender, watch)->task);
}

void lender_open(struct gpu_executor *gpu, int socket, bool is_remote)
{
    static const struct task_ops ops = {run, NULL, destroy};
    struct lender *lender = gpu->lender_count < MAX_LENDERS ? calloc(1, sizeof *lender) : NULL;
    if (!lender) {
        fd_close(&socket);
        return;
    }
    lender->gpu = gpu;
    lender->is_remote = is_remote;
    lender->call.run = answer;
    lender->answer_fd = -1;
    lender->task = (struct task){
        .ops = &ops, .loop = gpu->net->context->progress.loops, .fed_by_events = true};
    lender->watch = (struct watch){.fd = socket, .ready = socket_ready};
    DL_APPEND(gpu->lenders, lender);
    gpu->lender_count++;
    if (watch_start(lender->task.loop, &lender->watch, EPOLLIN | EPOLLOUT | EPOLLRDHUP))
        task_end(&lender->task);
}

void lenders_recall(struct gpu_executor *gpu, uint64_t key)
{
    struct lender *lender;
    DL_FOREACH (gpu->lenders, lender) {
        struct loan *loan = loan_of(lender, key);
        if (!loan)
            continue;
        loan->state = LOAN_RECALL_DUE;
        LL_PREPEND2(lender->due, loan, next_due);
        task_wake(&lender->task);
    }
}

struct recall {
    const struct gpu_executor *gpu;
    uint64_t key;
};

static bool is_returned(void *argument)
{
    const struct recall *recall = argument;
    const struct lender *lender;
    DL_FOREACH (recall->gpu->lenders, lender) {
        const struct loan *loan = loan_of(lender, recall->key);
        if (loan && loan->was_offered)
            return false;
    }
    return true;
}

bool lenders_have_back(struct gpu_executor *gpu, uint64_t key, int64_t patience)
{
    return progress_wait(&gpu->net->context->progress, is_returned, &(struct recall){gpu, key},
                         patience);
}

tl_status lenders_await(struct gpu_executor *gpu, uint64_t key)
{
    int64_t patience = MIN(RECALL_TIME, gpu->net->context->options.stall_timeout);
    if (lenders_have_back(gpu, key, patience))
        return TL_OK;
    return FAIL(TL_ERR_BUSY,
                "a peer has had that GPU memory mapped for %g s since it was "
                "recalled, and may be frozen; keep the memory allocated, and deregister it again",
                clock_seconds(patience));
}

static bool has_no_lenders(void *gpu)
{
    return !((struct gpu_executor *)gpu)->lenders;
}

static bool none_is_calling(void *gpu)
{
    struct lender *lender;
    DL_SEARCH_SCALAR(((struct gpu_executor *)gpu)->lenders, lender, is_calling, true);
    return !lender;
}

void lenders_close_all(struct gpu_executor *gpu)
{
    struct lender *lender, *next;
    DL_FOREACH (gpu->lenders, lender)
        shutdown(lender->watch.fd, SHUT_WR);
    progress_wait(&gpu->net->context->progress, has_no_lenders, gpu,
                  MIN(RECALL_TIME, gpu->net->context->options.stall_timeout));
    progress_sleep(&gpu->net->context->progress, none_is_calling, gpu, NEVER);
    DL_FOREACH_SAFE (gpu->lenders, lender, next)
        task_end(&lender->task);
    progress_sleep(&gpu->net->context->progress, has_no_lenders, gpu, NEVER);
}
