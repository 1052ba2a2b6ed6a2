#include "sweep/team.h"

#include "platform/error.h"
#include "platform/util.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Changes with any message's layout. */
#define VERSION (0x746c7377ULL << 32 | 1 << 16 | sizeof(struct plan))
#define MOST_BYTES ((size_t)MAX_RANKS * MAX_SHARE)
#define LAST_WORD_TIME SECOND

/* With room for the bytes that `head` announces. */
static tl_status message_create(const struct message *head, struct message **message)
{
    if (head->version != VERSION || head->size > MOST_BYTES || head->rank >= (size_t)MAX_RANKS)
        return FAIL(TL_ERR_PROTOCOL, "run the same version of towline in every process");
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
    memcpy(message->bytes, bytes, size);
    status = tl_notify(peer, message, sizeof *message + size, &delivery);
    if (!status && (status = tl_transfer_wait(delivery, timeout)) == TL_PENDING)
        status = FAIL(TL_ERR_DEADLINE, "it does not answer");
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

/* A loss shows when we next wait for that rank, after whatever it said before it went. */
static void tell(struct team *team, size_t rank, enum message_type type, const void *bytes,
                 size_t size)
{
    struct teammate *mate = &team->mates[rank];
    struct message head = {VERSION, type, team->rank, size};
    int64_t timeout = type == MESSAGE_FAILURE ? LAST_WORD_TIME : TL_FOREVER;
    if (!team->agent) {
        if (write_exactly(mate->pipes.orders, &head, sizeof head))
            write_exactly(mate->pipes.orders, bytes, size);
    } else if (!*mate->loss && message_send(mate->peer, type, team->rank, bytes, size, timeout)) {
        snprintf(mate->loss, sizeof mate->loss, "%s", tl_last_error());
    }
}

static tl_status read_pipe(struct team *team, size_t rank, struct message **message)
{
    int fd = team->mates[rank].pipes.answers;
    struct message head;
    if (read_exactly(fd, &head, sizeof head)) {
        tl_status status = message_create(&head, message);
        if (status || read_exactly(fd, (*message)->bytes, head.size))
            return status;
        free(*message);
    }
    return FAIL(TL_ERR_DISCONNECTED, "rank %zu has ended", rank);
}

/* The next message from anybody, while the ranks in `awaited`, a bit for each, are alive. */
static tl_status hear(struct team *team, uint64_t awaited, struct message **message)
{
    if (!team->agent)
        return read_pipe(team, (size_t)__builtin_ctzll(awaited), message);
    size_t lost = 0;
    while (lost < team->size && !(awaited >> lost & 1 && *team->mates[lost].loss))
        lost++;
    /* After a loss, no waiting: the others' pings would never let the time run out. */
    tl_status status = message_take(team->agent, lost < team->size ? 0 : PING_INTERVAL, message);
    if (status == TL_PENDING && lost < team->size)
        return FAIL(TL_ERR_DISCONNECTED, "rank %zu is lost: %s", lost, team->mates[lost].loss);
    return status;
}

/* Takes `size` bytes from each of those ranks, and puts them at its place in `all`. */
static tl_status collect(struct team *team, uint64_t awaited, size_t size, char *all)
{
    tl_status status = TL_OK;
    for (int64_t pinged_at = clock_now(); awaited && !status;) {
        if (team->agent && clock_now() - pinged_at >= PING_INTERVAL) {
            for (uint64_t rest = awaited; rest; rest &= rest - 1)
                tell(team, (size_t)__builtin_ctzll(rest), MESSAGE_PING, "", 0);
            pinged_at = clock_now();
        }
        struct message *message;
        if ((status = hear(team, awaited, &message))) {
            status = status == TL_PENDING ? TL_OK : status;
            continue;
        }
        size_t rank = message->rank;
        if (message->type == MESSAGE_FAILURE) {
            status = FAIL(TL_ERR_DISCONNECTED, "rank %zu: %s", rank, message->bytes);
        } else if (message->type == MESSAGE_SHARE) {
            if (message->size == size && awaited >> rank & 1)
                memcpy(all + rank * size, message->bytes, size);
            else
                status = FAIL(TL_ERR_PROTOCOL, "rank %zu is out of step", rank);
            awaited &= ~((uint64_t)1 << rank);
        }
        free(message);
    }
    return status;
}

tl_status team_share(struct team *team, const void *ours, size_t size, void *all)
{
    if (team->rank) {
        tell(team, 0, MESSAGE_SHARE, ours, size);
        return collect(team, 1, size * team->size, all);
    }
    memcpy(all, ours, size);
    uint64_t everybody = UINT64_MAX >> (64 - team->size);
    tl_status status = collect(team, everybody - 1, size, all);
    for (size_t rank = 1; rank < team->size && !status; rank++)
        tell(team, rank, MESSAGE_SHARE, all, size * team->size);
    return status;
}

tl_status team_barrier(struct team *team)
{
    char nothing = 0;
    return team_share(team, "", 0, &nothing);
}

tl_status team_start(struct team *team, size_t size, size_t first_far, const char *command)
{
    *team = (struct team){.size = 1};
    tl_status status = TL_OK;
    while (team->size < size && !status) {
        struct seat seat = {team->size, size};
        struct partner *pipes = &team->mates[seat.rank].pipes;
        if ((status = partner_start(pipes, seat.rank >= first_far ? command : NULL)))
            break;
        team->size++;
        if (!(status = partner_ask(pipes, &(struct order){ORDER_SWEEP}, NULL)))
            tell(team, seat.rank, MESSAGE_SHARE, &seat, sizeof seat);
    }
    return status;
}

tl_status team_enlist(struct team *team)
{
    *team = (struct team){.rank = 1, .size = 2};
    team->mates[0].pipes = (struct partner){.orders = STDOUT_FILENO, .answers = STDIN_FILENO};
    struct seat seat = {team->rank, team->size};
    tl_status status = collect(team, 1, sizeof seat, (char *)&seat);
    team->rank = seat.rank;
    team->size = seat.size;
    return status;
}

void team_leave(struct team *team, tl_status outcome)
{
    char error[TL_MAX_MESSAGE + 1];
    snprintf(error, sizeof error, "%s", tl_last_error());
    size_t first = team->rank ? 0 : 1, end = team->rank ? 1 : team->size;
    for (size_t rank = first; rank < end && outcome; rank++)
        tell(team, rank, MESSAGE_FAILURE, error, strlen(error));
    for (size_t rank = first; rank < end; rank++) {
        if (team->agent)
            tl_peer_release(team->mates[rank].peer);
        else if (!team->rank)
            partner_stop(&team->mates[rank].pipes);
    }
    tl_agent_release(team->agent);
    error_set("%s", error);
}
