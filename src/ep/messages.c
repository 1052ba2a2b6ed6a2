/* What groups send through their agents: control messages, and data for unmapped peers. */
#include "ep/link.h"

#include <stdio.h>

#define FENCE 2

tl_status link_notify(const tl_ep *ep, const struct ep_link *link, enum control_kind kind,
                      uint64_t value, tl_transfer **transfer)
{
    struct ep_control control = control_for(ep, link, kind, value);
    release_transfer(transfer);
    return tl_notify(link->peer, &control, sizeof control, transfer);
}

static void set_gone(const tl_ep *ep, const struct ep_link *link, enum ep_state how)
{
    tl_u64 *gone = &ep->context.signals[link->rank].gone;
    if (!*gone)
        __atomic_store_n(gone, how, __ATOMIC_RELEASE);
}

static void mark_dead(const tl_ep *ep, const struct ep_link *link, const char *cause)
{
    if (!ep->context.signals[link->rank].gone)
        log_write(&agent_context(ep->agent)->log, LOG_WARN, "rank %d is lost: %s", link->rank,
                  cause);
    set_gone(ep, link, EP_DEAD);
}

/* ---- Sending ---- */

/* WRITEs part of our buffer into the peer's, with the sequence number as its notification. */
static tl_status write_buffer(const tl_ep *ep, struct ep_link *link, tl_transfer **transfer,
                              tl_run from, uint64_t to, tl_u64 sequence)
{
    struct ep_control control = control_for(ep, link, CONTROL_SEQUENCE, sequence);
    tl_run there = {to, from.size, 0, 1};
    tl_layout *source = NULL, *destination = NULL;
    release_transfer(transfer);
    tl_status status =
        tl_layout_create(tl_agent_self(ep->agent), link->buffer_id, &from, 1, &source)
            ?: tl_layout_create(link->peer, link->remote_buffer_id, &there, 1, &destination);
    if (!status && !(status = tl_transfer_create(source, destination, transfer)))
        status = tl_transfer_set_notification(*transfer, &control, sizeof control)
                     ?: tl_transfer_post(*transfer);
    tl_layout_release(source);
    tl_layout_release(destination);
    return status;
}

/* A cancelled WRITE never lands after a later one. So once the peer learns of the new epoch,
 * through this WRITE, nothing of the old one can reach its buffer. */
static tl_status send_fence(const tl_ep *ep, struct ep_link *link, tl_u64 sequence)
{
    for (size_t slot = 0; slot < 2; slot++)
        release_transfer(&link->sending[slot]);
    uint64_t offset = offsetof(struct buffer_header, fence);
    return write_buffer(ep, link, &link->sending[FENCE], (tl_run){offset, 8, 0, 1}, offset,
                        sequence);
}

static tl_status send_message(const tl_ep *ep, struct ep_link *link, tl_u64 sequence)
{
    unsigned slot = ep_slot_of(sequence);
    tl_run from = {buffer_slot_offset(ep, !slot), ep->context.signals[link->rank].sizes[slot], 0,
                   1};
    return write_buffer(ep, link, &link->sending[slot], from, buffer_slot_offset(ep, slot),
                        sequence);
}

bool link_forward(tl_ep *ep, struct ep_link *link)
{
    const struct ep_signals *signals = &ep->context.signals[link->rank];
    tl_u64 sequence = __atomic_load_n(&signals->out_word, __ATOMIC_ACQUIRE);
    if (sequence <= link->forwarded || signals->gone)
        return false;
    tl_u64 sent = link->forwarded & ~EP_DELAYED;
    tl_status status = TL_OK;
    if (ep_epoch_start(sequence) > sent)
        status = send_fence(ep, link, sent = ep_epoch_start(sequence));
    while (!status && sent + EP_NEXT_MESSAGE <= sequence)
        status = send_message(ep, link, sent += EP_NEXT_MESSAGE);
    if (!status && (sequence & EP_DELAYED))
        status = link_notify(ep, link, CONTROL_SEQUENCE, sequence, &link->delay);
    link->forwarded = sequence;
    if (status)
        mark_dead(ep, link, tl_last_error());
    return true;
}

/* ---- Receiving ---- */

/* Transfers complete in any order, so a sequence number counts only after all earlier ones. */
static void take_sequence(const tl_ep *ep, struct ep_link *link, tl_u64 sequence)
{
    tl_u64 *latest = sequence & EP_DELAYED                  ? &link->delayed
                     : sequence == ep_epoch_start(sequence) ? &link->landed
                                                            : &link->seen[ep_slot_of(sequence)];
    *latest = MAX(*latest, sequence);
    while (link->seen[ep_slot_of(link->landed + EP_NEXT_MESSAGE)] == link->landed + EP_NEXT_MESSAGE)
        link->landed += EP_NEXT_MESSAGE;
    tl_u64 word = link->delayed == (link->landed | EP_DELAYED) ? link->delayed : link->landed;
    __atomic_store_n(&ep->context.signals[link->rank].in_word, word, __ATOMIC_RELEASE);
}

void link_apply_goodbye(const tl_ep *ep, const struct ep_link *link)
{
    if (link->is_connected && link->goodbye_from == link->remote_buffer_id &&
        link->landed >= link->last_sequence)
        set_gone(ep, link, EP_LEFT);
}

static struct ep_control control_in(const tl_notification *notification)
{
    struct ep_control control = {0};
    memcpy(&control, notification->message, MIN(notification->size, sizeof control));
    return control;
}

/* Hosts that cannot be told apart count as one, which errs towards fewer threads. */
static bool shares_cores(const tl_ep *ep, const tl_notification *notification)
{
    struct ep_ready ready;
    copy_out(&ready, sizeof ready, notification->message, notification->size);
    CPU_AND(&ready.cores, &ready.cores, &ep->cores);
    bool is_elsewhere = ready.host && ep->host && ready.host != ep->host;
    return !is_elsewhere && CPU_COUNT(&ready.cores);
}

/* Returns the notification that the caller must release, or NULL. */
static tl_notification *take_control(tl_ep *ep, tl_notification *notification)
{
    struct ep_control control = control_in(notification);
    if (notification->size < sizeof control || control.rank >= ep->context.ranks)
        return notification;
    if (control.kind == CONTROL_HELLO) {
        tl_notification *older = ep->hellos[control.rank];
        /* The first hello has a connection of its own, so a later one may have overtaken it. */
        if (older && control_in(older).value == control.from_buffer)
            return notification;
        ep->hellos[control.rank] = notification;
        return older;
    }
    struct ep_link *link = ep->links[control.rank];
    if (!link || control.to_buffer != link->buffer_id)
        return notification;
    bool is_from_peer = control.from_buffer == link->remote_buffer_id;
    if (control.kind == CONTROL_READY && !link->is_connected) {
        link->ready_from = control.from_buffer;
        link->peer_has_mapped = control.value;
        link->shares_cores = shares_cores(ep, notification);
    } else if (control.kind == CONTROL_GOODBYE && (!link->is_connected || is_from_peer)) {
        link->goodbye_from = control.from_buffer;
        link->last_sequence = control.value;
    } else if (control.kind == CONTROL_SEQUENCE && is_from_peer) {
        take_sequence(ep, link, control.value);
    }
    link_apply_goodbye(ep, link);
    return notification;
}

/* Under the lock, so that whoever finds none left knows that all have been acted on. */
static bool take_arrived(tl_ep *ep)
{
    tl_notification *taken[16];
    size_t count = COUNT_OF(taken), total = 0;
    while (count == COUNT_OF(taken) &&
           tl_notification_take(ep->agent, 0, taken, COUNT_OF(taken), &count) == TL_OK) {
        for (size_t i = 0; i < count; i++)
            tl_notification_release(take_control(ep, taken[i]));
        total += count;
    }
    return total;
}

bool ep_poll_notifications(tl_ep *ep, int64_t timeout)
{
    size_t none;
    tl_status status = timeout ? tl_notification_take(ep->agent, timeout, NULL, 0, &none) : TL_OK;
    if (status < 0) /* the agent is closed, and callers' loops must not spin */
        nanosleep(&(struct timespec){.tv_nsec = MILLISECOND}, NULL);
    if (status)
        return false;
    pthread_mutex_lock(&ep->link_lock);
    bool took_some = take_arrived(ep);
    pthread_mutex_unlock(&ep->link_lock);
    return took_some;
}

/* ---- Losses ---- */

static void check_link(tl_ep *ep, struct ep_link *link)
{
    tl_peer_info peer = {.state = TL_PEER_REMOVED, .explanation = "the agent is closed"};
    tl_peer_describe(link->peer, &peer, sizeof peer);
    bool is_lost = peer.state != TL_PEER_CONNECTED && peer.state != TL_PEER_CONNECTING;
    if (ep->gpu < 0 && link->remote_buffer &&
        robust_futex_owner_died(&((struct buffer_header *)link->remote_buffer)->liveness)) {
        is_lost = true;
        snprintf(peer.explanation, sizeof peer.explanation, "its process has ended");
    }
    for (size_t i = 0; i < COUNT_OF(link->sending) && !is_lost; i++) {
        if (link->sending[i] && (is_lost = transfer_has_failed(link->sending[i]))) {
            tl_transfer_wait(link->sending[i], 0);
            snprintf(peer.explanation, sizeof peer.explanation, "%s", tl_last_error());
        }
    }
    if (!is_lost)
        return;
    take_arrived(ep); /* the peer's goodbye may be among them */
    mark_dead(ep, link, peer.explanation);
}

void ep_log_losses(tl_ep *ep)
{
    pthread_mutex_lock(&ep->link_lock);
    for (int rank = 0; rank < ep->config.ranks; rank++) {
        struct ep_link *link = ep->links[rank];
        tl_u64 state =
            link ? __atomic_load_n(&ep->context.signals[rank].state, __ATOMIC_RELAXED) : 0;
        if (state == EP_ABSENT || state == link->known_state)
            continue;
        link->known_state = state;
        if (state > EP_MASKED && state < EP_LEFT)
            log_write(&agent_context(ep->agent)->log, LOG_WARN, "rank %d is masked: %s", rank,
                      ep_cause_of_miss(1 + state));
    }
    pthread_mutex_unlock(&ep->link_lock);
}

void ep_check_links(tl_ep *ep)
{
    pthread_mutex_lock(&ep->link_lock);
    take_arrived(ep);
    for (int rank = 0; rank < ep->config.ranks; rank++) {
        struct ep_link *link = ep->links[rank];
        if (link && link->is_connected && !ep->context.signals[rank].gone)
            check_link(ep, link);
    }
    pthread_mutex_unlock(&ep->link_lock);
}
