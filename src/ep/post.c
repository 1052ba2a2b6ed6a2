/* What passes between groups through their agents: messages and stamps for peers that are not
 * mapped, and the news that a peer has gone. */
#include "agent/service.h"
#include "ep/link.h"

#include <stdio.h>

#define FENCE 2

static struct ep_note note_for(const tl_ep *ep, const struct link *link, enum note_kind kind,
                               uint64_t value)
{
    return (struct ep_note){kind, ep->site.rank, link->box_id, link->their_box_id, value};
}

tl_status link_notify(const tl_ep *ep, const struct link *link, enum note_kind kind, uint64_t value,
                      tl_transfer **transfer)
{
    struct ep_note note = note_for(ep, link, kind, value);
    return tl_notify(link->peer, &note, sizeof note, transfer);
}

tl_status link_say_ready(const tl_ep *ep, struct link *link)
{
    struct ep_ready ready = {note_for(ep, link, NOTE_READY, link->their_box != NULL), ep->host,
                             ep->cores};
    return tl_notify(link->peer, &ready, sizeof ready, &link->greeting);
}

static void set_gone(const tl_ep *ep, const struct link *link, enum ep_state how)
{
    tl_u64 *gone = &ep->site.signals[link->rank].gone;
    if (!*gone)
        __atomic_store_n(gone, how, __ATOMIC_RELEASE);
}

static void bury(const tl_ep *ep, const struct link *link, const char *cause)
{
    if (!ep->site.signals[link->rank].gone)
        log_write(&agent_context(ep->agent)->log, LOG_WARN, "rank %d is lost: %s", link->rank,
                  cause);
    set_gone(ep, link, EP_DEAD);
}

/* ---- Sending ---- */

/* Writes part of our box to part of the peer's, and then tells it the stamp. */
static tl_status write_box(const tl_ep *ep, struct link *link, unsigned which, tl_run from,
                           uint64_t to, tl_u64 stamp)
{
    struct ep_note note = note_for(ep, link, NOTE_STAMP, stamp);
    tl_run there = {to, from.size, 0, 1};
    tl_layout *source = NULL, *destination = NULL;
    tl_transfer_release(link->sending[which]);
    link->sending[which] = NULL;
    tl_status status = tl_layout_create(tl_agent_self(ep->agent), link->box_id, &from, 1, &source);
    if (!status)
        status = tl_layout_create(link->peer, link->their_box_id, &there, 1, &destination);
    if (!status)
        status = tl_transfer_create(source, destination, &link->sending[which]);
    if (!status)
        status = tl_transfer_set_notification(link->sending[which], &note, sizeof note);
    if (!status)
        status = tl_transfer_post(link->sending[which]);
    tl_layout_release(source);
    tl_layout_release(destination);
    return status;
}

/* A cancelled WRITE never lands after a later one. So once the peer hears of the new epoch, through
 * this WRITE, nothing of the old one can reach its box. */
static tl_status send_fence(const tl_ep *ep, struct link *link, tl_u64 stamp)
{
    for (size_t slot = 0; slot < 2; slot++) {
        tl_transfer_release(link->sending[slot]);
        link->sending[slot] = NULL;
    }
    uint64_t offset = offsetof(struct box_head, fence);
    return write_box(ep, link, FENCE, (tl_run){offset, 8, 0, 1}, offset, stamp);
}

static tl_status send_message(const tl_ep *ep, struct link *link, tl_u64 stamp)
{
    unsigned slot = ep_slot_of(stamp);
    tl_run from = {box_slot_offset(ep, !slot), ep->site.signals[link->rank].sizes[slot], 0, 1};
    return write_box(ep, link, slot, from, box_slot_offset(ep, slot), stamp);
}

static tl_status send_delay(const tl_ep *ep, struct link *link, tl_u64 stamp)
{
    tl_transfer_release(link->delay);
    link->delay = NULL;
    return link_notify(ep, link, NOTE_STAMP, stamp, &link->delay);
}

bool link_forward(tl_ep *ep, struct link *link)
{
    const struct ep_signals *signals = &ep->site.signals[link->rank];
    tl_u64 stamp = __atomic_load_n(&signals->out_word, __ATOMIC_ACQUIRE);
    if (stamp <= link->forwarded || signals->gone)
        return false;
    tl_u64 sent = link->forwarded & ~EP_HELD_UP;
    tl_status status = TL_OK;
    if (ep_epoch_start(stamp) > sent)
        status = send_fence(ep, link, sent = ep_epoch_start(stamp));
    while (!status && sent + EP_NEXT_MESSAGE <= stamp)
        status = send_message(ep, link, sent += EP_NEXT_MESSAGE);
    if (!status && (stamp & EP_HELD_UP))
        status = send_delay(ep, link, stamp);
    link->forwarded = stamp;
    if (status)
        bury(ep, link, tl_last_error());
    return true;
}

/* ---- Receiving ---- */

/* Transfers land in no set order, so a stamp counts only once those before it have come. */
static void take_stamp(const tl_ep *ep, struct link *link, tl_u64 stamp)
{
    tl_u64 *latest = stamp & EP_HELD_UP               ? &link->held_up
                     : stamp == ep_epoch_start(stamp) ? &link->landed
                                                      : &link->seen[ep_slot_of(stamp)];
    *latest = MAX(*latest, stamp);
    while (link->seen[ep_slot_of(link->landed + EP_NEXT_MESSAGE)] == link->landed + EP_NEXT_MESSAGE)
        link->landed += EP_NEXT_MESSAGE;
    tl_u64 word = link->held_up == (link->landed | EP_HELD_UP) ? link->held_up : link->landed;
    __atomic_store_n(&ep->site.signals[link->rank].in_word, word, __ATOMIC_RELEASE);
}

void link_heed_goodbye(const tl_ep *ep, const struct link *link)
{
    if (link->is_met && link->goodbye_from == link->their_box_id &&
        link->landed >= link->last_stamp)
        set_gone(ep, link, EP_LEFT);
}

static struct ep_note note_in(const tl_notification *notification)
{
    struct ep_note note = {0};
    memcpy(&note, notification->message, MIN(notification->size, sizeof note));
    return note;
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

/* Gives back what is to be released. */
static tl_notification *take_note(tl_ep *ep, tl_notification *notification)
{
    struct ep_note note = note_in(notification);
    if (notification->size < sizeof note || note.rank >= ep->site.ranks)
        return notification;
    if (note.kind == NOTE_HELLO) {
        tl_notification *older = ep->hellos[note.rank];
        /* An invitation has a connection of its own, so a later hello may have overtaken it. */
        if (older && note_in(older).value == note.from_box)
            return notification;
        ep->hellos[note.rank] = notification;
        return older;
    }
    struct link *link = ep->links[note.rank];
    if (!link || note.to_box != link->box_id)
        return notification;
    bool is_from_peer = note.from_box == link->their_box_id;
    if (note.kind == NOTE_READY && !link->is_met) {
        link->ready_from = note.from_box;
        link->they_have_mapped = note.value;
        link->shares_cores = shares_cores(ep, notification);
    } else if (note.kind == NOTE_GOODBYE && (!link->is_met || is_from_peer)) {
        link->goodbye_from = note.from_box;
        link->last_stamp = note.value;
    } else if (note.kind == NOTE_STAMP && is_from_peer) {
        take_stamp(ep, link, note.value);
    }
    link_heed_goodbye(ep, link);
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
            tl_notification_release(take_note(ep, taken[i]));
        total += count;
    }
    return total;
}

bool ep_take_notes(tl_ep *ep, int64_t timeout)
{
    size_t none;
    tl_status status = timeout ? tl_notification_take(ep->agent, timeout, NULL, 0, &none) : TL_OK;
    if (status < 0) /* the agent is closed, and callers' loops must not spin */
        nanosleep(&(struct timespec){.tv_nsec = MILLISECOND}, NULL);
    if (status)
        return false;
    pthread_mutex_lock(&ep->linking);
    bool took_some = take_arrived(ep);
    pthread_mutex_unlock(&ep->linking);
    return took_some;
}

/* ---- Losses ---- */

static void check_link(tl_ep *ep, struct link *link)
{
    tl_peer_info peer = {.state = TL_PEER_REMOVED, .explanation = "the agent is closed"};
    tl_peer_describe(link->peer, &peer, sizeof peer);
    bool is_lost = peer.state != TL_PEER_CONNECTED && peer.state != TL_PEER_CONNECTING;
    if (ep->gpu < 0 && link->their_box &&
        life_has_ended(&((struct box_head *)link->their_box)->life)) {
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
    take_arrived(ep); /* its goodbye, if it said one */
    bury(ep, link, peer.explanation);
}

void ep_log_losses(tl_ep *ep)
{
    pthread_mutex_lock(&ep->linking);
    for (int rank = 0; rank < ep->config.ranks; rank++) {
        struct link *link = ep->links[rank];
        tl_u64 state = link ? __atomic_load_n(&ep->site.signals[rank].state, __ATOMIC_RELAXED) : 0;
        if (state == EP_ABSENT || state == link->known_state)
            continue;
        link->known_state = state;
        if (state > EP_MASKED && state < EP_LEFT)
            log_write(&agent_context(ep->agent)->log, LOG_WARN, "rank %d is masked: %s", rank,
                      ep_cause_of_miss(1 + state));
    }
    pthread_mutex_unlock(&ep->linking);
}

void ep_check_links(tl_ep *ep)
{
    pthread_mutex_lock(&ep->linking);
    take_arrived(ep);
    for (int rank = 0; rank < ep->config.ranks; rank++) {
        struct link *link = ep->links[rank];
        if (link && link->is_met && !ep->site.signals[rank].gone)
            check_link(ep, link);
    }
    pthread_mutex_unlock(&ep->linking);
}
