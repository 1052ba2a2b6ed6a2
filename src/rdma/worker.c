#include "rdma/worker.h"

#include "platform/text.h"

#include <stdalign.h>
#include <sys/epoll.h>

#define LONGEST_NAP (2 * MILLISECOND)
#define LONGEST_DRAIN (100 * MILLISECOND)
/* How often the library is polled while batches are in flight, in case an event is missed. */
#define TICK (20 * MILLISECOND)
/* While the task polls the library, events would only cost the kernel work for each packet. */
#define ONE_EVENT (EPOLLIN | EPOLLONESHOT)

/* It lies behind the message in one allocation, which the library frees. */
struct sending {
    struct command command;
    uint8_t *message;
    size_t size;
};

/* ---- Commands ---- */

static void queue(struct rdma_port *to, struct command *command, int kind)
{
    command->kind = kind;
    command->to = to;
    DL_APPEND(to->worker->commands, command);
    task_wake(&to->worker->task);
}

struct rdma_port *port_open(struct worker *worker, bool is_channel, const void *address,
                            size_t size)
{
    struct rdma_port *port = malloc(sizeof *port + size);
    if (!port)
        return NULL;
    *port = (struct rdma_port){worker, is_channel, .address_size = size};
    memcpy(port->address, address, size);
    worker->ports++;
    return port;
}

void port_close(struct rdma_port *port)
{
    if (port)
        queue(port, &port->closing, COMMAND_CLOSE);
}

void port_post(struct rdma_port *endpoint, struct posting *posting)
{
    tl_rdma_batch *batch = &posting->batch;
    *batch = (tl_rdma_batch){batch->operations, batch->count, batch->is_write, TL_PENDING};
    endpoint->worker->postings++;
    endpoint->worker->all->counts->operations += batch->count;
    queue(endpoint, &posting->command, COMMAND_POST);
}

uint8_t *port_send(struct rdma_port *channel, size_t size)
{
    size_t padded = size + -size % alignof(struct sending);
    uint8_t *message = malloc(padded + sizeof(struct sending));
    if (!message)
        return NULL;
    struct sending *sending = (void *)(message + padded);
    *sending = (struct sending){.message = message, .size = size};
    channel->worker->all->counts->messages++;
    queue(channel, &sending->command, COMMAND_SEND);
    return message;
}

/* ---- With the worker claimed, and without the lock ---- */

/* Without memory the message is lost, which its stream notices as it would a broken channel. */
static void message_received(void *owner, const void *bytes, size_t size)
{
    struct worker *worker = owner;
    struct message *message = size <= TL_MAX_RDMA_MESSAGE ? malloc(sizeof *message + size) : NULL;
    if (!message)
        return;
    memcpy(message->bytes, bytes, message->size = size);
    DL_APPEND(worker->received, message);
}

static void batch_ended(void *owner, tl_rdma_batch *batch)
{
    struct command *command = &CONTAINER_OF(batch, struct posting, batch)->command;
    DL_APPEND(((struct worker *)owner)->ended, command);
}

static void record(struct rdma_port *port, tl_status status)
{
    if (!status || port->has_failed)
        return;
    text_append(port->error, sizeof port->error, "%s", tl_last_error());
    port->has_failed = true;
}

/* False if the port has no connection, and never will. */
static bool connect_once(struct rdma_port *to)
{
    struct worker *worker = to->worker;
    struct backend *backend = &worker->all->backend;
    if (!to->handle && !to->has_failed)
        record(to, to->is_channel ? BACKEND(backend, open_channel, worker->handle, to->address,
                                            to->address_size, &to->handle)
                                  : BACKEND(backend, connect, worker->handle, to->address,
                                            to->address_size, &to->handle));
    return to->handle;
}

static void perform(struct worker *worker, struct command *command)
{
    struct backend *backend = &worker->all->backend;
    struct rdma_port *to = command->to;
    if (command->kind == COMMAND_SEND) {
        struct sending sending = *CONTAINER_OF(command, struct sending, command);
        if (connect_once(to))
            record(to, BACKEND(backend, send, to->handle, sending.message, sending.size));
        else
            free(sending.message);
    } else if (command->kind == COMMAND_POST) {
        tl_rdma_batch *batch = &CONTAINER_OF(command, struct posting, command)->batch;
        if (connect_once(to)) {
            backend->table->post(to->handle, batch);
        } else {
            batch->status = TL_ERR_DISCONNECTED;
            batch->reason = "the peer's NIC cannot be reached";
            batch_ended(worker, batch);
        }
    } else {
        if (to->handle && to->is_channel)
            backend->table->close_channel(to->handle, to->is_broken);
        else if (to->handle)
            backend->table->disconnect(to->handle);
        free(to);
    }
}

/* ---- Turns ---- */

static bool is_slow(const struct command *command)
{
    return command->kind == COMMAND_CLOSE || !command->to->is_warm;
}

static void pass_events_on(struct worker *worker)
{
    for (struct command *command; (command = worker->ended);) {
        struct posting *posting = CONTAINER_OF(command, struct posting, command);
        DL_DELETE(worker->ended, command);
        worker->postings--;
        posting->ended(posting);
    }
    for (struct message *message; (message = worker->received);) {
        DL_DELETE(worker->received, message);
        worker->all->received(worker->all, message);
    }
}

enum turn { TURN_FLUSH, TURN_POLL, TURN_SLOW };

/* Drops the lock. False if there was nothing to do. */
static bool take_turn(struct worker *worker, enum turn turn)
{
    struct workers *all = worker->all;
    struct command *taken = NULL, *command;
    size_t closed = 0;
    while ((command = worker->commands) && (turn == TURN_SLOW || !is_slow(command))) {
        DL_DELETE(worker->commands, command);
        DL_APPEND(taken, command);
        command->to->is_warm = true;
        closed += command->kind == COMMAND_CLOSE;
    }
    if (command)
        slow_call_queue(&worker->control, &worker->slow_turn);
    if (!taken && turn != TURN_POLL)
        return false;
    worker->is_claimed = true;
    worker->is_in_slow_turn = turn == TURN_SLOW;
    context_unlock(all->context);
    int64_t start = taken && turn != TURN_SLOW ? clock_now() : 0;
    for (struct command *next, *at = taken; at; at = next) {
        next = at->next;
        perform(worker, at);
    }
    int64_t time = start ? clock_now() - start : 0;
    bool has_worked = turn == TURN_POLL && all->backend.table->poll(worker->handle);
    context_lock(all->context);
    all->counts->posting_time += time;
    worker->ports -= closed;
    has_worked |= taken || worker->ended || worker->received;
    pass_events_on(worker);
    worker->is_claimed = worker->is_in_slow_turn = false;
    if (turn != TURN_POLL)
        task_wake(&worker->task); /* the library has to be armed again */
    if (has_worked && !worker->ports)
        progress_wake_waiters(&all->context->progress);
    return has_worked;
}

void worker_flush(struct worker *worker)
{
    if (worker->commands && !worker->is_claimed)
        take_turn(worker, TURN_FLUSH);
}

/* If the worker is claimed, its task finds the command still queued and asks again. */
static void take_slow_turn(struct slow_call *call)
{
    struct worker *worker = CONTAINER_OF(call, struct worker, slow_turn);
    if (worker->is_claimed)
        task_wake(&worker->task);
    else
        take_turn(worker, TURN_SLOW);
}

static bool run(struct task *task, bool brief)
{
    struct worker *worker = CONTAINER_OF(task, struct worker, task);
    struct workers *all = worker->all;
    if (worker->is_claimed)
        return false;
    int64_t drain_until = worker->drain_until;
    bool has_worked = take_turn(worker, TURN_POLL);
    if (drain_until && drain_until == worker->drain_until &&
        (!has_worked || clock_now() >= drain_until)) {
        worker->drain_until = 0;
        if (!--all->draining)
            all->drained(all);
    }
    task->woken |= worker->drain_until != 0;
    if (has_worked)
        worker->last_active = task->loop->last_active;
    return has_worked;
}

void workers_drain(struct workers *workers)
{
    workers->draining = workers_count(workers);
    for (struct worker *at = workers->at; at < workers->at + workers->draining; at++) {
        at->drain_until = clock_now() + LONGEST_DRAIN;
        task_wake(&at->task);
    }
}

static bool arm(struct task *task)
{
    struct worker *worker = CONTAINER_OF(task, struct worker, task);
    struct workers *all = worker->all;
    if (worker->is_claimed)
        return true;
    tl_rdma_arm_result armed = all->backend.table->arm(worker->handle);
    if (armed == TL_RDMA_BUSY)
        return false;
    watch_renew(&worker->watch, ONE_EVENT);
    int64_t now = clock_now(), when = worker->postings ? now + TICK : NEVER;
    if (armed == TL_RDMA_POLLED && (all->may_be_targets || worker->ports))
        when = now + MIN((now - worker->last_active) / 4, LONGEST_NAP);
    if (when != NEVER && (!worker->timer.running || when < worker->timer.when))
        timer_start(&all->context->progress.timers, &worker->timer, when);
    return true;
}

/* ---- Life ---- */

void workers_warn_unpinned(struct workers *workers, bool is_on_gpu, const char *what,
                           const char *reason)
{

    if (!workers->has_warned[is_on_gpu])
        log_write(
            &workers->context->log, LOG_WARN,
            "cannot register %s with the NICs, so RDMA copies its bytes, which is slower: %s%s",
            what, reason, is_on_gpu ? "" : "; raise `ulimit -l`, or grant CAP_IPC_LOCK");
    workers->has_warned[is_on_gpu] = true;
}

static void library_is_ready(struct watch *watch, uint32_t events)
{
    task_wake(&CONTAINER_OF(watch, struct worker, watch)->task);
}

static void timer_rang(struct timer *timer)
{
    task_wake(&CONTAINER_OF(timer, struct worker, timer)->task);
}

static void destroy(struct task *task)
{
    struct worker *worker = CONTAINER_OF(task, struct worker, task);
    watch_stop(&worker->watch);
    timer_stop(&worker->all->context->progress.timers, &worker->timer);
    worker->all->running--;
}

tl_status workers_open(struct workers *workers, const char *library, const struct nics *nics)
{
    tl_rdma_events events[TL_MAX_NICS];
    for (size_t i = 0; i < COUNT_OF(events); i++)
        events[i] = (tl_rdma_events){&workers->at[i], message_received, batch_ended};
    return backend_open(&workers->backend, library, nics, events);
}

/* Each task starts on the first loop, where a caller that waits drives it, and moves to another
 * once that loop is saturated. */
tl_status workers_start(struct workers *workers)
{
    static const struct task_ops ops = {run, arm, destroy};
    struct loop *first = workers->context->progress.loops;
    tl_status status = TL_OK;
    for (; workers->running < workers_count(workers); workers->running++) {
        unsigned number = workers->running;
        struct worker *worker = &workers->at[number];
        *worker = (struct worker){
            workers,
            number,
            workers->backend.workers[number],
            .task = {.ops = &ops, .loop = first, .home = first, .watch = &worker->watch},
            .watch = {.fd = workers->backend.traits[number].fd, .ready = library_is_ready},
            .timer.fire = timer_rang,
            .slow_turn.run = take_slow_turn};
        status = status ?: watch_start(first, &worker->watch, ONE_EVENT);
    }
    context_unlock(workers->context);
    for (unsigned nic = 0; nic < workers->running && !status; nic++)
        status = slow_thread_start(&workers->at[nic].control, workers->context);
    context_lock(workers->context);
    for (unsigned nic = 0; nic < workers->running; nic++)
        task_wake(&workers->at[nic].task);
    return status;
}

static bool are_unused(void *argument)
{
    const struct workers *workers = argument;
    for (const struct worker *at = workers->at; at < workers->at + workers->running; at++) {
        if (at->ports || at->postings)
            return false;
    }
    return true;
}

static bool have_ended(void *workers)
{
    return !((struct workers *)workers)->running;
}

void workers_stop(struct workers *workers)
{
    struct progress *progress = &workers->context->progress;
    progress_sleep(progress, are_unused, workers, NEVER);
    for (struct worker *at = workers->at; at < workers->at + workers_count(workers); at++) {
        slow_call_withdraw(&at->control, &at->slow_turn);
        task_end(&at->task);
    }
    progress_sleep(progress, have_ended, workers, NEVER);
    for (struct worker *at = workers->at; at < workers->at + workers_count(workers); at++)
        slow_thread_stop(&at->control);
    context_unlock(workers->context);
    for (struct worker *at = workers->at; at < workers->at + workers_count(workers); at++) {
        workers->backend.table->stop(at->handle);
        for (struct message *message; (message = at->received); free(message))
            at->received = message->next;
    }
    context_lock(workers->context);
}
