/* How processes that were started apart become a team.
 *
 * A group has one entry in etcd, its **door**: the metadata of the process that will be rank 0.
 * Whoever finds a door knocks, and is welcomed once enough have knocked. Whoever finds none, or one
 * that a dead process has left, publishes its own. The last to publish wins: an earlier host sees
 * that, closes its door and knocks instead, and so do those who were waiting at it. Each attempt
 * has new agents, so nothing from an earlier one can be mistaken for part of it.
 */
#include "platform/error.h"
#include "platform/system.h"
#include "platform/util.h"
#include "sweep/team.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <towline/directory.h>

#define TRY_AGAIN TL_PENDING

struct meeting {
    struct team *team;
    size_t size;
    const char *endpoints;
    char door_name[TL_MAX_NAME + 1];
    int64_t deadline;
    char trouble[TL_MAX_MESSAGE + 1]; /* why the last door did not answer */
};

struct visitor {
    tl_agent *agent;
    tl_directory *directory;
};

static int64_t time_left(const struct meeting *meeting)
{
    return MAX(meeting->deadline - clock_now(), 0);
}

/* Enough for one request, even at the deadline. */
static tl_patience patience_of(const struct meeting *meeting)
{
    return (tl_patience){MAX(time_left(meeting), SECOND)};
}

static tl_status visitor_open(struct visitor *visitor, const struct meeting *meeting,
                              const char *name)
{
    /* Fixed ports are for the agent that carries the data. */
    const tl_option options[] = {{"tcp_port", "0"}, {"advertise", ""}, {"metrics", "off"}};
    tl_status status = tl_agent_create(name, options, COUNT_OF(options), &visitor->agent);
    return status ? status
                  : tl_directory_open(visitor->agent, &(tl_option){"endpoints", meeting->endpoints},
                                      1, &visitor->directory);
}

static void visitor_close(struct visitor *visitor, const struct team *team)
{
    tl_directory_close(visitor->directory);
    tl_directory_release(visitor->directory);
    if (visitor->agent != team->agent)
        tl_agent_release(visitor->agent);
}

/* Gives NULL if there is no door. Unlike a fetch, a watch does not wait for one. */
static tl_status find_door(const struct meeting *meeting, struct visitor *guest, tl_peer **door)
{
    tl_patience patience = patience_of(meeting);
    tl_status status =
        tl_directory_watch(guest->directory, meeting->door_name, NULL, &patience, NULL);
    if (!status)
        status = tl_directory_unwatch(guest->directory, meeting->door_name, NULL);
    if (status || tl_peer_find(guest->agent, meeting->door_name, door))
        *door = NULL;
    return status;
}

static bool has_been_replaced(const struct meeting *meeting, struct visitor *guest, tl_peer *door)
{
    tl_peer *now = NULL;
    tl_status status = tl_directory_fetch(guest->directory, meeting->door_name, NULL,
                                          &(tl_patience){SECOND}, &now);
    bool differs = now != door;
    tl_peer_release(now);
    return differs && status != TL_ERR_UNREACHABLE;
}

static tl_status ping(const struct meeting *meeting, tl_peer *peer)
{
    return message_send(peer, MESSAGE_PING, 0, "", 0, patience_of(meeting).timeout);
}

static tl_status knock(const struct meeting *meeting, tl_agent *agent, tl_peer *door)
{
    void *metadata;
    size_t size;
    tl_status status = tl_metadata_export(agent, &metadata, &size);
    if (status)
        return status;
    status = message_send(door, MESSAGE_KNOCK, 0, metadata, size, patience_of(meeting).timeout);
    free(metadata);
    return status;
}

/* On success, the team takes the agent and the door. */
static tl_status await_welcome(struct meeting *meeting, tl_agent *agent, tl_peer *door)
{
    for (bool is_open = true; time_left(meeting);) {
        struct message *message;
        tl_status status = message_take(agent, is_open ? PING_INTERVAL : 0, &message);
        if (status == TL_PENDING && is_open) {
            is_open = ping(meeting, door) == TL_OK;
            continue;
        }
        if (status)
            return status;
        struct seat seat = {0};
        if (message->type == MESSAGE_WELCOME && message->size == sizeof seat)
            memcpy(&seat, message->bytes, sizeof seat);
        free(message);
        if (seat.rank && seat.rank < seat.size && seat.size <= (size_t)MAX_RANKS) {
            *meeting->team = (struct team){seat.rank, seat.size, agent, {{.peer = door}}};
            return TL_OK;
        }
    }
    return TRY_AGAIN;
}

/* Those that have gone since they knocked lose their places. */
static size_t keep_the_living(const struct meeting *meeting, tl_peer **guests, size_t count)
{
    size_t kept = 0;
    for (size_t i = 0; i < count; i++) {
        if (ping(meeting, guests[i]) == TL_OK)
            guests[kept++] = guests[i];
        else
            tl_peer_release(guests[i]);
    }
    return kept;
}

static void welcome(struct meeting *meeting, struct visitor *host, tl_peer **guests)
{
    struct team *team = meeting->team;
    *team = (struct team){0, meeting->size, host->agent};
    for (size_t rank = 1; rank < team->size; rank++) {
        struct teammate *mate = &team->mates[rank];
        struct seat seat = {rank, team->size};
        mate->peer = guests[rank - 1];
        if (message_send(mate->peer, MESSAGE_WELCOME, 0, &seat, sizeof seat, TL_FOREVER))
            snprintf(mate->loss, sizeof mate->loss, "%s", tl_last_error());
    }
}

static tl_status receive_guests(struct meeting *meeting, struct visitor *host,
                                struct visitor *scout, tl_peer *own_door)
{
    tl_peer *guests[MAX_RANKS];
    size_t count = 0;
    tl_status status = TL_OK;
    for (int64_t looked_at = clock_now(); !status && count + 1 < meeting->size;) {
        struct message *message = NULL;
        status = message_take(host->agent, PING_INTERVAL, &message);
        if (!status && message->type == MESSAGE_KNOCK &&
            !(status = tl_peer_add(host->agent, message->bytes, message->size, &guests[count])))
            count = keep_the_living(meeting, guests, count + 1);
        free(message);
        status = status == TL_PENDING ? TL_OK : status;
        if (!status && count + 1 < meeting->size && clock_now() - looked_at >= PING_INTERVAL) {
            looked_at = clock_now();
            if (!time_left(meeting) || has_been_replaced(meeting, scout, own_door))
                status = TRY_AGAIN;
        }
    }
    if (!status)
        welcome(meeting, host, guests);
    while (status && count)
        tl_peer_release(guests[--count]);
    return status;
}

/* The entry goes when the team is whole, so the group is free for the next run. */
static tl_status open_door(struct meeting *meeting, struct visitor *scout)
{
    struct visitor host = {0};
    tl_peer *own_door = NULL;
    void *metadata = NULL;
    size_t size;
    tl_patience patience = patience_of(meeting);
    tl_status status = visitor_open(&host, meeting, meeting->door_name);
    if (!status)
        status = tl_metadata_export(host.agent, &metadata, &size);
    if (!status)
        status = tl_peer_add(scout->agent, metadata, size, &own_door);
    if (!status)
        status = tl_directory_publish(host.directory, &patience);
    if (!status)
        status = receive_guests(meeting, &host, scout, own_door);
    free(metadata);
    tl_peer_release(own_door);
    visitor_close(&host, meeting->team);
    return status;
}

static tl_status visit(struct meeting *meeting, struct visitor *guest)
{
    tl_peer *door;
    tl_status status = find_door(meeting, guest, &door);
    if (status || !door)
        return status ? status : open_door(meeting, guest);
    if (knock(meeting, guest->agent, door) == TL_OK) {
        *meeting->trouble = '\0';
        if (!(status = await_welcome(meeting, guest->agent, door)))
            return TL_OK;
    } else {
        snprintf(meeting->trouble, sizeof meeting->trouble, "%s", tl_last_error());
        status = has_been_replaced(meeting, guest, door) ? TRY_AGAIN : open_door(meeting, guest);
    }
    tl_peer_release(door);
    return status;
}

static tl_status attempt(struct meeting *meeting)
{
    struct visitor guest = {0};
    uint64_t id = 0;
    char name[32];
    tl_status status = system_random(&id, sizeof id);
    snprintf(name, sizeof name, "bench-%016" PRIx64, id);
    if (!status)
        status = visitor_open(&guest, meeting, name);
    if (!status)
        status = visit(meeting, &guest);
    visitor_close(&guest, meeting->team);
    return status;
}

tl_status team_meet(struct team *team, size_t size, const char *endpoints, const char *group,
                    int64_t timeout)
{
    *team = (struct team){.size = 1};
    struct meeting meeting = {team, size, endpoints, .deadline = clock_after(clock_now(), timeout)};
    snprintf(meeting.door_name, sizeof meeting.door_name, "bench:%s", group);
    tl_status status;
    do
        status = attempt(&meeting);
    while (status == TRY_AGAIN && time_left(&meeting));
    if (status != TRY_AGAIN)
        return status;
    return FAIL(TL_ERR_DEADLINE,
                "the group '%s' did not get its %zu processes in %g s; start them with the same "
                "flags, or raise --wait%s%s",
                group, size, clock_seconds(timeout),
                *meeting.trouble ? ". One that is in etcd could not be reached: " : "",
                meeting.trouble);
}
