#include "discovery/listener/race.h"

#include "platform/fd.h"

#include <errno.h>
#include <stdio.h>

#define ROOM_RETRY (20 * MILLISECOND)

/* The reason is the thread's last error. */
static void record_failure(struct race *race, size_t address, tl_status status)
{
    const union ip_address *failed = &race->addresses->at[address];
    char shown[ADDRESS_TEXT_SIZE];
    text_append(race->tried, sizeof race->tried, "%s%s (%s)", *race->tried ? ", " : "",
                address_format(failed, address_size(failed), shown), tl_last_error());
    if (status != TL_ERR_DISCONNECTED && !race->verdict) {
        race->verdict = status;
        snprintf(race->reason, sizeof race->reason, "%s", tl_last_error());
    }
}

static void drop(struct race *race, size_t index, tl_status status)
{
    record_failure(race, race->entrants[index].address, status);
    fd_close(&race->sockets[index].fd);
    size_t later = --race->count - index;
    memmove(&race->sockets[index], &race->sockets[index + 1], later * sizeof *race->sockets);
    memmove(&race->entrants[index], &race->entrants[index + 1], later * sizeof *race->entrants);
    race->start_at = 0;
}

static bool is_connected(const struct race *race, size_t index)
{
    return race->sockets[index].events == POLLIN;
}

static void drop_silent(struct race *race, size_t index)
{
    errno = ETIMEDOUT;
    drop(race, index,
         is_connected(race, index)
             ? FAIL(TL_ERR_UNREACHABLE,
                    "the port is open but silent, so its process is frozen or out of file "
                    "descriptors, or it is not a Towline listener (NIXL's, perhaps); both ends "
                    "must run Towline")
             : FAIL(TL_ERR_DISCONNECTED, "%m"));
}

static void make_room(struct race *race)
{
    size_t oldest = stagger_spared(race->count);
    if (clock_now() >= race->entrants[oldest].started_at + stagger_least_wait(race->count))
        drop_silent(race, oldest);
    else
        race->start_at = clock_now() + ROOM_RETRY;
}

static void start_next(struct race *race)
{
    const union ip_address *address = &race->addresses->at[race->next_address];
    bool is_full = race->count == MAX_CANDIDATES;
    int type = SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC;
    int fd = is_full ? -1 : FD_OPEN(socket(address->any.sa_family, type, 0));
    if (fd < 0 && race->count && (is_full || fd_is_shortage(errno))) {
        make_room(race);
    } else if (fd < 0 ||
               (connect(fd, &address->any, address_size(address)) && errno != EINPROGRESS)) {
        record_failure(race, race->next_address++,
                       fd_is_shortage(errno) ? FAIL(TL_ERR_DISCONNECTED, FD_SHORTAGE)
                                             : FAIL(TL_ERR_DISCONNECTED, "%m"));
        fd_close(&fd);
    } else {
        race->sockets[race->count] = (struct pollfd){fd, POLLOUT};
        race->entrants[race->count++] = (struct entrant){race->next_address++, clock_now()};
        race->start_at = clock_now() + stagger_connect(race->count);
    }
}

/* Dialling a free port of this host, the kernel may pick that same port to dial from. */
static bool is_connected_to_itself(int socket)
{
    union ip_address ours = {0}, theirs = {0};
    return getsockname(socket, &ours.any, &(socklen_t){sizeof ours}) == 0 &&
           getpeername(socket, &theirs.any, &(socklen_t){sizeof theirs}) == 0 &&
           memcmp(&ours, &theirs, address_size(&ours)) == 0;
}

static tl_status finish_connecting(struct pollfd *socket)
{
    int error = 0;
    getsockopt(socket->fd, SOL_SOCKET, SO_ERROR, &error, &(socklen_t){sizeof error});
    if (!error && is_connected_to_itself(socket->fd)) {
        /* A reset frees the port at once, for the listener that is to come. */
        setsockopt(socket->fd, SOL_SOCKET, SO_LINGER, &(struct linger){1, 0},
                   sizeof(struct linger));
        error = ECONNREFUSED;
    }
    socket->events = POLLIN;
    errno = error;
    return error ? FAIL(TL_ERR_DISCONNECTED, "%m") : TL_PENDING;
}

static tl_status receive_greeting(struct entrant *entrant, int socket, struct greeting *greeting)
{
    ssize_t got = recv(socket, entrant->greeting + entrant->received,
                       GREETING_SIZE - entrant->received, MSG_DONTWAIT);
    if (got < 0 && errno == EAGAIN)
        return TL_PENDING;
    if (got <= 0)
        return FAIL(TL_ERR_DISCONNECTED, "the connection was closed");
    entrant->received += (size_t)got;
    if (greeting_decode(entrant->greeting, entrant->received, greeting))
        return TL_ERR_PROTOCOL;
    return entrant->received == GREETING_SIZE ? TL_OK : TL_PENDING;
}

static int64_t deadline_of(const struct race *race, size_t index)
{
    return race->entrants[index].started_at +
           (is_connected(race, index) ? race->greeting_time : CONNECT_TIME);
}

static void await_events(struct race *race, int64_t until)
{
    for (size_t i = 0; i < race->count; i++) {
        until = MIN(until, deadline_of(race, i));
        race->sockets[i].revents = 0;
    }
    if (race->next_address < race->addresses->count)
        until = MIN(until, race->start_at);
    struct timespec left = clock_timespec(MAX(until - clock_now(), 0));
    ppoll(race->sockets, race->count, &left, NULL);
}

/* Returns the winner's index, or `count` if there is none yet. */
static size_t take_events(struct race *race, struct greeting *greeting)
{
    size_t i = 0;
    while (i < race->count) {
        struct pollfd *socket = &race->sockets[i];
        tl_status status = TL_PENDING;
        if (socket->revents)
            status = is_connected(race, i)
                         ? receive_greeting(&race->entrants[i], socket->fd, greeting)
                         : finish_connecting(socket);
        if (!status)
            break;
        if (status < 0)
            drop(race, i, status);
        else if (!socket->revents && clock_now() >= deadline_of(race, i))
            drop_silent(race, i);
        else
            i++;
    }
    return i;
}

tl_status race_run(struct race *race, int64_t until, int *socket, struct greeting *greeting)
{
    do {
        while (race->next_address < race->addresses->count && clock_now() >= race->start_at)
            start_next(race);
        if (!race->count)
            return race_abandon(race);
        await_events(race, until);
        size_t winner = take_events(race, greeting);
        if (winner < race->count) {
            *socket = race->sockets[winner].fd;
            race->sockets[winner].fd = -1;
            return TL_OK;
        }
    } while (!race->count || clock_now() < until);
    return TL_PENDING;
}

tl_status race_abandon(struct race *race)
{
    while (race->count)
        drop_silent(race, 0);
    if (race->verdict)
        return FAIL(race->verdict, "%s", race->reason);
    return FAIL(TL_ERR_DISCONNECTED, "no listener answered in time; tried %s", race->tried);
}

void race_close(struct race *race)
{
    while (race->count)
        fd_close(&race->sockets[--race->count].fd);
}
