#include "exec/gpu/gpu.h"
#include "gpu/loans.h"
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

    /* The part of the latest offer whose chunks have not been sent. */
    uint64_t chunks_key, next_chunk, chunks_end;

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

/* Without the lock. */
static tl_status describe(struct lender *lender, bool wants_chunk, int gpu)
{
    struct loan_message *answer = &lender->answer;
    tl_status status;
    if (wants_chunk) {
        struct device_chunk chunk = {0};
        status = lender->chunks_key == answer->key && lender->next_chunk < lender->chunks_end
                     ? device_export_chunk(gpu, lender->next_chunk, &chunk, &lender->answer_fd)
                     : FAIL(TL_ERR_PROTOCOL, "that chunk was not offered");
        answer->address = chunk.address;
        answer->size = chunk.size;
        lender->next_chunk += chunk.size;
        return status;
    }
    status = device_export(answer->address, answer->size, &answer->offer);
    /* Whoever could repeat it to a borrower here could name any of this process's GPU memory. */
    if (!is_from_this_process(lender->watch.fd))
        answer->offer.process = 0;
    lender->chunks_key = !status && answer->offer.sharing == SHARED_BY_CHUNKS ? answer->key : 0;
    lender->next_chunk = answer->offer.base;
    lender->chunks_end = answer->offer.base + answer->offer.size;
    return status;
}

static void answer(struct lender *lender, const struct loan_message *question)
{
    struct context *context = lender->gpu->net->context;
    struct registry *registry = lender->gpu->net->registry;
    struct access *access = &lender->access;
    const struct region *region = region_by_key(&registry->regions, question->key);
    lender->answer = (struct loan_message){LOAN_GONE, question->key};
    if (!region)
        return;
    lender->answer.address = region->address;
    lender->answer.size = region->size;
    access->pieces.at[0] = (struct piece){region->key, region->address, 1};
    access->pieces.bytes = access->pieces.count = 1;
    if (!access_open(registry, access, ACCESS_GPU | ACCESS_TRUSTED, NULL))
        return;
    /* Even a refusal is a loan, so that the borrower hears when to forget it. */
    bool is_noted = loan_of(lender, region->key) || HASH_ADD_NEW(lender->loans, key, region->key);
    tl_status status = is_noted ? TL_OK : FAIL_NO_MEMORY("a loan");
    if (!status && region->unshareable)
        status = FAIL(TL_ERR_UNSUPPORTED, "%s", region->unshareable);
    if (!status) {
        access_enter(access);
        context_unlock(context);
        status = describe(lender, question->kind == LOAN_ASK_CHUNK, access->gpu);
        context_lock(context);
        access_leave(access);
        loan_of(lender, question->key)->was_offered |= !status;
    }
    access_close(access);
    if (status)
        snprintf(lender->answer.reason, sizeof lender->answer.reason, "%.*s", MAX_REASON,
                 tl_last_error());
    lender->answer.kind = status                       ? LOAN_REFUSED
                          : question->kind == LOAN_ASK ? LOAN_OFFER
                                                       : LOAN_CHUNK;
}

static void answer_with_file(struct lender *lender, uint64_t key)
{
    const struct region *region = region_by_key(&lender->gpu->net->registry->regions, key);
    if (region && region->loan.id && !region->loan.file_offset)
        lender->answer_fd = FD_OPEN(fcntl(region->loan.fd, F_DUPFD_CLOEXEC, 0));
    lender->answer = (struct loan_message){lender->answer_fd < 0 ? LOAN_GONE : LOAN_FILE, key};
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
    if (!loan || !fd_send_message(socket, &(struct loan_message){LOAN_RECALL, loan->key},
                                  sizeof(struct loan_message), -1))
        return false;
    lender->due = loan->next_due;
    loan->state = LOAN_RECALL_SENT;
    return true;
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

static bool receive_next(struct lender *lender)
{
    struct loan_message message;
    ssize_t size = recv(lender->watch.fd, &message, sizeof message, MSG_DONTWAIT);
    /* A reset is reported once, ahead of any messages that are still queued. */
    if (size < 0 && (errno == EAGAIN || errno == ECONNRESET))
        return errno == ECONNRESET;
    bool is_whole = size == sizeof message;
    if (is_whole && message.kind == LOAN_RETURNED)
        take_back(lender, message.key);
    else if (is_whole && !lender->answer.kind &&
             (message.kind == LOAN_ASK || message.kind == LOAN_ASK_CHUNK))
        answer(lender, &message);
    else if (is_whole && !lender->answer.kind && message.kind == LOAN_ASK_FILE)
        answer_with_file(lender, message.key);
    else
        task_end(&lender->task);
    return true;
}

static bool run(struct task *task, bool brief)
{
    struct lender *lender = CONTAINER_OF(task, struct lender, task);
    bool worked = receive_next(lender);
    worked |= !task->ended && send_next(lender);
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

void lender_open(struct gpu_executor *gpu, int socket)
{
    static const struct task_ops ops = {run, NULL, destroy};
    struct lender *lender = gpu->lender_count < MAX_LENDERS ? calloc(1, sizeof *lender) : NULL;
    if (!lender) {
        fd_close(&socket);
        return;
    }
    lender->gpu = gpu;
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
                "a peer on this host has had that GPU memory mapped for %g s since it was "
                "recalled, and may be frozen; keep the memory allocated, and deregister it again",
                clock_seconds(patience));
}

static bool has_no_lenders(void *gpu)
{
    return !((struct gpu_executor *)gpu)->lenders;
}

void lenders_close_all(struct gpu_executor *gpu)
{
    struct lender *lender, *next;
    DL_FOREACH (gpu->lenders, lender)
        shutdown(lender->watch.fd, SHUT_WR);
    progress_wait(&gpu->net->context->progress, has_no_lenders, gpu,
                  MIN(RECALL_TIME, gpu->net->context->options.stall_timeout));
    DL_FOREACH_SAFE (gpu->lenders, lender, next)
        task_end(&lender->task);
    progress_sleep(&gpu->net->context->progress, has_no_lenders, gpu, NEVER);
}
