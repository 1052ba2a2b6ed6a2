/* How processes that were started apart become a team.
 *
 * A group has one entry in etcd: the metadata of its **leader**, the process that will be rank 0.
 * A process that finds a leader asks to join, and is accepted once enough have asked. A process
 * that finds none, or a dead one, publishes itself as the leader. The last to publish wins: an
 * earlier leader sees that, withdraws and asks to join instead, and so do the processes that were
 * waiting for it. Each attempt has new agents, so no message of an earlier attempt can reach it.
 */
#include "platform/error.h"
#include "platform/system.h"
#include "platform/util.h"
#include "sweep/sweep.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <towline/directory.h>

#define TRY_AGAIN TL_PENDING

struct meeting {
    struct team *team;
    size_t size;
    char leader_name[TL_MAX_NAME + 1];
    int64_t deadline;
    char trouble[TL_MAX_MESSAGE + 1]; /* why the last leader did not answer */
};

struct client {
    tl_agent *agent;
    tl_directory *directory;
};

static int64_t time_left(const struct meeting *meeting)
{
    return MAX(meeting->deadline - clock_now(), 0);
}

/* Allows for one request, even at the deadline. */
static tl_patience patience_of(const struct meeting *meeting)
{
    return (tl_patience){MAX(time_left(meeting), SECOND)};
}

static tl_status client_open(struct client *client, const char *name)
{
    /* Fixed ports are for the agent that carries the data. */
    const tl_option options[] = {{"tcp_port", "0"}, {"advertise", ""}, {"metrics", "off"}};
    const tl_option where = {"endpoints", sweep_etcd_endpoints()};
    return tl_agent_create(name, options, COUNT_OF(options), &client->agent)
               ?: tl_directory_open(client->agent, &where, 1, &client->directory);
}

static void client_close(struct client *client, const struct team *team)
{
    tl_directory_close(client->directory);
    tl_directory_release(client->directory);
    if (client->agent != team->agent)
        tl_agent_release(client->agent);
}

/* Gives NULL if there is no leader. Unlike a fetch, a watch does not wait for the entry. */
static tl_status find_leader(const struct meeting *meeting, struct client *client, tl_peer **leader)
{
    tl_patience patience = patience_of(meeting);
    tl_status status =
        tl_directory_watch(client->directory, meeting->leader_name, NULL, &patience, NULL)
            ?: tl_directory_unwatch(client->directory, meeting->leader_name, NULL);
    if (status || tl_peer_find(client->agent, meeting->leader_name, leader))
        *leader = NULL;
    return status;
}

static bool has_been_replaced(const struct meeting *meeting, struct client *client, tl_peer *leader)
{
    tl_peer *now = NULL;
    tl_status status = tl_directory_fetch(client->directory, meeting->leader_name, NULL,
                                          &(tl_patience){SECOND}, &now);
    bool differs = now != leader;
    tl_peer_release(now);
    return differs && status != TL_ERR_UNREACHABLE;
}

static tl_status ping(const struct meeting *meeting, tl_peer *peer)
{
    return message_send(peer, MESSAGE_PING, 0, "", 0, patience_of(meeting).timeout);
}

static tl_status ask_to_join(const struct meeting *meeting, tl_agent *agent, tl_peer *leader)
{
    void *metadata = NULL;
    size_t size;
    tl_status status =
        tl_metadata_export(agent, &metadata, &size)
            ?: message_send(leader, MESSAGE_JOIN, 0, metadata, size, patience_of(meeting).timeout);
    free(metadata);
    return status;
}

/* On success, the team takes the agent and the leader. */
static tl_status await_acceptance(struct meeting *meeting, tl_agent *agent, tl_peer *leader)
{
    for (bool is_open = true; time_left(meeting);) {
        struct message *message;
        tl_status status = message_take(agent, is_open ? PING_INTERVAL : 0, &message);
        if (status == TL_PENDING && is_open) {
            is_open = ping(meeting, leader) == TL_OK;
            continue;
        }
        if (status)
            return status;
        struct membership membership = {0};
        if (message->type == MESSAGE_ACCEPT && message->size == sizeof membership)
            memcpy(&membership, message->bytes, sizeof membership);
        free(message);
        if (membership.rank && membership.rank < membership.size &&
            membership.size <= (size_t)MAX_RANKS) {
            *meeting->team =
                (struct team){membership.rank, membership.size, agent, {{.peer = leader}}};
            return TL_OK;
        }
    }
    return TRY_AGAIN;
}

/* Processes that have gone since they asked to join lose their places. */
static size_t drop_the_dead(const struct meeting *meeting, tl_peer **joiners, size_t count)
{
    size_t kept = 0;
    for (size_t i = 0; i < count; i++) {
        if (ping(meeting, joiners[i]) == TL_OK)
            joiners[kept++] = joiners[i];
        else
            tl_peer_release(joiners[i]);
    }
    return kept;
}

static void accept_members(struct meeting *meeting, struct client *publisher, tl_peer **joiners)
{
    struct team *team = meeting->team;
    *team = (struct team){0, meeting->size, publisher->agent};
    for (size_t rank = 1; rank < team->size; rank++) {
        struct member *member = &team->members[rank];
        struct membership membership = {rank, team->size};
        member->peer = joiners[rank - 1];
        if (message_send(member->peer, MESSAGE_ACCEPT, 0, &membership, sizeof membership,
                         TL_FOREVER))
            snprintf(member->loss, sizeof member->loss, "%s", tl_last_error());
    }
}

static tl_status await_members(struct meeting *meeting, struct client *publisher,
                               struct client *watcher, tl_peer *own_entry)
{
    tl_peer *joiners[MAX_RANKS];
    size_t count = 0;
    tl_status status = TL_OK;
    for (int64_t looked_at = clock_now(); !status && count + 1 < meeting->size;) {
        struct message *message = NULL;
        status = message_take(publisher->agent, PING_INTERVAL, &message);
        if (!status && message->type == MESSAGE_JOIN &&
            !(status =
                  tl_peer_add(publisher->agent, message->bytes, message->size, &joiners[count])))
            count = drop_the_dead(meeting, joiners, count + 1);
        free(message);
        status = status == TL_PENDING ? TL_OK : status;
        if (!status && count + 1 < meeting->size && clock_now() - looked_at >= PING_INTERVAL) {
            looked_at = clock_now();
            if (!time_left(meeting) || has_been_replaced(meeting, watcher, own_entry))
                status = TRY_AGAIN;
        }
    }
    if (!status)
        accept_members(meeting, publisher, joiners);
    while (status && count)
        tl_peer_release(joiners[--count]);
    return status;
}

/* The entry goes when the team is whole, so the group is free for the next run. */
static tl_status lead(struct meeting *meeting, struct client *watcher)
{
    struct client publisher = {0};
    tl_peer *own_entry = NULL;
    void *metadata = NULL;
    size_t size;
    tl_patience patience = patience_of(meeting);
    tl_status status = client_open(&publisher, meeting->leader_name)
                           ?: tl_metadata_export(publisher.agent, &metadata, &size)
                           ?: tl_peer_add(watcher->agent, metadata, size, &own_entry)
                           ?: tl_directory_publish(publisher.directory, &patience)
                           ?: await_members(meeting, &publisher, watcher, own_entry);
    free(metadata);
    tl_peer_release(own_entry);
    client_close(&publisher, meeting->team);
    return status;
}

static tl_status join_or_lead(struct meeting *meeting, struct client *client)
{
    tl_peer *leader;
    tl_status status = find_leader(meeting, client, &leader);
    if (status || !leader)
        return status ?: lead(meeting, client);
    if (ask_to_join(meeting, client->agent, leader) == TL_OK) {
        *meeting->trouble = '\0';
        if (!(status = await_acceptance(meeting, client->agent, leader)))
            return TL_OK;
    } else {
        snprintf(meeting->trouble, sizeof meeting->trouble, "%s", tl_last_error());
        status = has_been_replaced(meeting, client, leader) ? TRY_AGAIN : lead(meeting, client);
    }
    tl_peer_release(leader);
    return status;
}

static tl_status attempt(struct meeting *meeting)
{
    struct client client = {0};
    uint64_t id = 0;
    char name[32];
    tl_status status = system_random(&id, sizeof id);
    snprintf(name, sizeof name, "bench-%016" PRIx64, id);
    status = status ?: client_open(&client, name) ?: join_or_lead(meeting, &client);
    client_close(&client, meeting->team);
    return status;
}

static tl_status compare_flags(struct team *team)
{
    for (const struct flag *flag = plan_flags; flag->name; flag++) {
        uint64_t values[MAX_RANKS];
        tl_status status = team_allgather(team, flag->number, sizeof *values, values);
        if (status)
            return status;
        for (size_t rank = 1; rank < team->size; rank++) {
            if (values[rank] != values[0])
                return FAIL(TL_ERR_INVALID,
                            "ranks 0 and %zu differ in --%s; give all the same flags", rank,
                            flag->name);
        }
    }
    return TL_OK;
}

tl_status sweep_meet(struct runner *runner, int64_t timeout)
{
    struct team *team = &runner->team;
    size_t size = plan_ranks(&runner->plan);
    const char *group = sweep_group();
    fprintf(stderr, "towline bench: waiting for the %zu processes of the group '%s'\n", size,
            group);
    *team = (struct team){.size = 1};
    struct meeting meeting = {team, size, .deadline = clock_after(clock_now(), timeout)};
    snprintf(meeting.leader_name, sizeof meeting.leader_name, "bench:%s", group);
    tl_status status;
    do
        status = attempt(&meeting);
    while (status == TRY_AGAIN && time_left(&meeting));
    if (status == TRY_AGAIN)
        return FAIL(
            TL_ERR_DEADLINE,
            "the group '%s' did not get its %zu processes in %g s; start them with the same "
            "flags, or raise --wait%s%s",
            group, size, clock_seconds(timeout),
            *meeting.trouble ? ". One that is in etcd could not be reached: " : "",
            meeting.trouble);
    if (status || (status = compare_flags(team)))
        return status;
    bool is_initiator = plan_assignment(&runner->plan, team->rank).role == INITIATOR;
    fprintf(stderr, "towline bench: this is rank %zu, %s; rank 0 prints the results\n", team->rank,
            is_initiator ? "an initiator" : "a target");
    return TL_OK;
}
