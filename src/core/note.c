/* Sending notifications. */
#include "core/session.h"

/* What may wait here for one peer that is pushing back. */
#define BACKLOG_BYTES (64 * MIB)

tl_status note_check_size(size_t size)
{
    if (size <= TL_MAX_NOTIFICATION)
        return TL_OK;
    return FAIL(TL_ERR_LIMIT, "a notification holds at most %d bytes, and this one has %zu",
                TL_MAX_NOTIFICATION, size);
}

tl_status session_make_note(struct session *session, const void *message, size_t size,
                            tl_transfer *transfer, struct note **result)
{
    if (session->notes_weight >= BACKLOG_BYTES)
        return FAIL(TL_ERR_LIMIT,
                    "%zu MiB of notifications already wait for '%s', which is not collecting them",
                    BACKLOG_BYTES / MIB, session->contact.name);
    struct note *note = malloc(sizeof *note + size);
    if (!note)
        return FAIL_NO_MEMORY("a notification");
    *note = (struct note){.transfer = transfer, .unattended = !transfer, .size = size};
    memcpy(note->message, message, size);
    session->agent->unattended += note->unattended;
    *result = note;
    return TL_OK;
}

void session_unqueue_note(struct session *session, struct note *note)
{
    DL_DELETE(session->notes, note);
    session->notes_weight -= note_weight(note);
}

void note_free(tl_agent *agent, struct note *note)
{
    agent->unattended -= note->unattended;
    if (note->unattended && !agent->unattended)
        progress_announce(&agent->progress);
    free(note);
}

static tl_status notify_with_handle(tl_peer *peer, const void *message, size_t size,
                                    tl_transfer **result)
{
    tl_transfer *transfer = NULL;
    tl_status status = transfer_create_empty(peer, &transfer);
    if (!status)
        status = tl_transfer_set_notification(transfer, message, size);
    if (!status)
        status = tl_transfer_post(transfer);
    if (status)
        tl_transfer_release(transfer);
    else
        *result = transfer;
    return status;
}

tl_status tl_notify(tl_peer *peer, const void *message, size_t size, tl_transfer **transfer)
{
    REQUIRE(peer);
    REQUIRE(message || !size);
    message = message ? message : "";
    if (transfer)
        return notify_with_handle(peer, message, size, transfer);
    tl_status status = note_check_size(size);
    if (!status)
        status = peer_enter(peer);
    if (status)
        return status;
    tl_agent *agent = peer->agent;
    struct session *session = peer->session;
    struct note *note;
    status = session_make_note(session, message, size, NULL, &note);
    if (!status) {
        progress_enter(&agent->progress, clock_now());
        session_queue_note(session, note);
        session_nudge(session);
        progress_leave(&agent->progress, clock_now());
    }
    agent_unlock(agent);
    return status;
}
