#include "runner/team.h"

#include "platform/error.h"
#include "platform/util.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Changes with any message's layout. */
#define VERSION (0x746c7377ULL << 32 | 3 << 16 | sizeof(struct plan))
#define MOST_BYTES ((size_t)MAX_RANKS * MAX_SHARE)
#define FAILURE_TIMEOUT SECOND

/* Allocates a message, with room for the bytes that `head` announces. */
static tl_status message_create(const struct message *head, struct message **message)
{
    if (head->version != VERSION || head->size > MOST_BYTES || head->rank >= (size_t)MAX_RANKS)
        return FAIL(TL_ERR_PROTOCOL,
                    "a process printed something that is not Towline's, or is another version; run "
                    "the same towline in every process");
    if (!(*message = calloc(1, sizeof *head + head->size + 1)))
        return FAIL_NO_MEMORY("a message");
    **message = *head;
    return TL_OK;
}

tl_status message_send(tl_peer *peer, enum message_type type, size_t rank, const void *bytes,
                       size_t size, int64_t timeout)
{
    struct message *message;
    tl_transfer *delivery = NULL;
    tl_status status = message_create(&(struct message){VERSION, type, rank, size}, &message);
    if (status)
        return status;
    if (size)
        memcpy(message->bytes, bytes, size);
    status = tl_notify(peer, message, sizeof *message + size, &delivery);
    if (!status && (status = tl_transfer_wait(delivery, timeout)) == TL_PENDING)
        status = FAIL(TL_ERR_DEADLINE, "the process does not answer");
    tl_transfer_release(delivery);
    free(message);
    return status;
}

tl_status message_take(tl_agent *agent, int64_t timeout, struct message **message)
{
    tl_notification *taken;
    size_t count;
    tl_status status = tl_notification_take(agent, timeout, &taken, 1, &count);
    if (status)
        return status;
    struct message head = {0};
    memcpy(&head, taken->message, MIN(taken->size, sizeof head));
    if (head.size != taken->size - sizeof head)
        head.version = 0;
    if (!(status = message_create(&head, message)))
        memcpy(*message, taken->message, taken->size);
    tl_notification_release(taken);
    return status;
}

/* A failure to send shows at the next wait for that rank, after the messages that the rank sent. */
static void send_to(struct team *team, size_t rank, enum message_type type, const void *bytes,
                    size_t size)
{
    struct member *member = &team->members[rank];
    struct message head = {VERSION, type, team->rank, size};
    int64_t timeout = type == MESSAGE_FAILURE ? FAILURE_TIMEOUT : TL_FOREVER;
    if (!team->agent) {
        if (write_exactly(member->pipes.send_fd, &head, sizeof head))
            write_exactly(member->pipes.send_fd, bytes, size);
    } else if (!*member->loss &&
               message_send(member->peer, type, team->rank, bytes, size, timeout)) {
        snprintf(member->loss, sizeof member->loss, "%s", tl_last_error());
    }
}

static tl_status read_pipe(struct team *team, size_t rank, struct message **message)
{
    int fd = team->members[rank].pipes.receive_fd;
    struct message head;
    if (read_exactly(fd, &head, sizeof head)) {
        tl_status status = message_create(&head, message);
        if (status || read_exactly(fd, (*message)->bytes, head.size))
            return status;
        free(*message);
    }
    return FAIL(TL_ERR_DISCONNECTED, "rank %zu: the %sprocess has ended", rank,
                rank == 1 ? "second " : "");
}

/* Takes the next message from any rank. Fails if a rank in the bit mask `awaited` is lost. */
static tl_status receive(struct team *team, uint64_t awaited, struct message **message)
{
    if (!team->agent)
        return read_pipe(team, (size_t)__builtin_ctzll(awaited), message);
    size_t lost = 0;
    while (lost < team->size && !(awaited >> lost & 1 && *team->members[lost].loss))
        lost++;
    /* After a loss, no waiting: the others' pings would never let the time run out. */
    tl_status status = message_take(team->agent, lost < team->size ? 0 : PING_INTERVAL, message);
    if (status == TL_PENDING && lost < team->size)
        return FAIL(TL_ERR_DISCONNECTED, "rank %zu is lost: %s", lost, team->members[lost].loss);
    return status;
}

/* Takes `size` bytes from each awaited rank, and puts them at that rank's place in `all`. */
static tl_status collect(struct team *team, uint64_t awaited, size_t size, char *all)
{
    tl_status status = TL_OK;
    for (int64_t pinged_at = clock_now(); awaited && !status;) {
        if (team->agent && clock_now() - pinged_at >= PING_INTERVAL) {
            for (uint64_t rest = awaited; rest; rest &= rest - 1)
                send_to(team, (size_t)__builtin_ctzll(rest), MESSAGE_PING, "", 0);
            pinged_at = clock_now();
        }
        struct message *message;
        if ((status = receive(team, awaited, &message))) {
            status = status == TL_PENDING ? TL_OK : status;
            continue;
        }
        size_t rank = message->rank;
        if (message->type == MESSAGE_FAILURE) {
            status = FAIL(TL_ERR_DISCONNECTED, "rank %zu: %s", rank, message->bytes);
        } else if (message->type == MESSAGE_DATA) {
            if (message->size != size || !(awaited >> rank & 1))
                status = FAIL(TL_ERR_PROTOCOL, "rank %zu is out of step", rank);
            else if (size)
                memcpy(all + rank * size, message->bytes, size);
            awaited &= ~((uint64_t)1 << rank);
        }
        free(message);
    }
    return status;
}

tl_status team_gather(struct team *team, const void *ours, size_t size, void *all)
{
    if (team->rank) {
        send_to(team, 0, MESSAGE_DATA, ours, size);
        return TL_OK;
    }
    if (size)
        memcpy(all, ours, size);
    uint64_t everybody = UINT64_MAX >> (64 - team->size);
    return collect(team, everybody - 1, size, all);
}

tl_status team_broadcast(struct team *team, void *bytes, size_t size)
{
    if (team->rank)
        return collect(team, 1, size, bytes);
    for (size_t rank = 1; rank < team->size; rank++)
        send_to(team, rank, MESSAGE_DATA, bytes, size);
    return TL_OK;
}

tl_status team_allgather(struct team *team, const void *ours, size_t size, void *all)
{
    return team_gather(team, ours, size, all) ?: team_broadcast(team, all, size * team->size);
}

tl_status team_start(struct team *team, size_t size, size_t first_remote, const char *command)
{
    for (*team = (struct team){.size = 1}; team->size < size; team->size++) {
        struct membership membership = {team->size, size};
        tl_status status = partner_start(&team->members[team->size].pipes,
                                         team->size >= first_remote ? command : NULL);
        if (status)
            return status;
        send_to(team, team->size, MESSAGE_DATA, &membership, sizeof membership);
    }
    return TL_OK;
}

tl_status team_join(struct team *team)
{
    *team = (struct team){.rank = 1, .size = 2};
    team->members[0].pipes = (struct partner){.send_fd = STDOUT_FILENO, .receive_fd = STDIN_FILENO};
    struct membership membership = {team->rank, team->size};
    tl_status status = team_broadcast(team, &membership, sizeof membership);
    team->rank = membership.rank;
    team->size = membership.size;
    return status;
}

void team_leave(struct team *team, const char *failure)
{
    size_t first = team->rank ? 0 : 1, end = team->rank ? 1 : team->size;
    for (size_t rank = first; rank < end && failure; rank++)
        send_to(team, rank, MESSAGE_FAILURE, failure, strlen(failure));
    for (size_t rank = first; rank < end; rank++) {
        if (team->agent)
            tl_peer_release(team->members[rank].peer);
        else if (!team->rank)
            partner_stop(&team->members[rank].pipes);
    }
    tl_agent_release(team->agent);
}
