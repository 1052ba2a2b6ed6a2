/* The same-host transport: where its sockets live.
 *
 * An agent listens on an abstract Unix socket, which needs no file system and reaches as far as the
 * network namespace. With `socket_dir` it listens on a file there too. Both are named after the
 * incarnation, which is random, so agents of one name never clash.
 */
#include "platform/address.h"
#include "platform/error.h"
#include "platform/fd.h"
#include "platform/memfd.h"
#include "platform/system.h"
#include "platform/text.h"
#include "transport/builtin.h"
#include "transport/shm/stream.h"

#include <dirent.h>
#include <errno.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#define NAME_SIZE 40

/* Names begin with the host, so that a directory that several hosts mount is swept safely. */
static void host_prefix(char name[NAME_SIZE])
{
    snprintf(name, NAME_SIZE, "towline-%08" PRIx32 "-", (uint32_t)system_place().host);
}

static void socket_name(char name[NAME_SIZE], const uint8_t *incarnation)
{
    host_prefix(name);
    for (size_t i = 0; i < 8; i++)
        text_append(name, NAME_SIZE, "%02x", incarnation[i]);
}

/* In `directory`, or abstract if that is empty. False if the path is too long. */
static bool route_to(tl_route *route, const char *directory, const char *name)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    int length = snprintf(address.sun_path, sizeof address.sun_path, "%s/%s", directory, name);
    if (!*directory)
        address.sun_path[0] = '\0';
    *route = (tl_route){.socket_type = SOCK_SEQPACKET};
    memcpy(&route->address, &address, sizeof address);
    route->address_size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + (size_t)length);
    return length < (int)sizeof address.sun_path;
}

static const char *path_of(const tl_route *route)
{
    return ((const struct sockaddr_un *)&route->address)->sun_path;
}

/* A killed agent leaves its file behind. */
static void sweep(const char *directory)
{
    char prefix[NAME_SIZE];
    host_prefix(prefix);
    DIR *listing = opendir(directory);
    for (struct dirent *entry; listing && (entry = readdir(listing));) {
        tl_route route;
        if (strncmp(entry->d_name, prefix, strlen(prefix)) != 0 || entry->d_type != DT_SOCK ||
            !route_to(&route, directory, entry->d_name))
            continue;
        int probe = FD_OPEN(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
        if (probe >= 0 && connect(probe, (struct sockaddr *)&route.address, route.address_size) &&
            errno == ECONNREFUSED)
            unlink(path_of(&route));
        fd_close(&probe);
    }
    if (listing)
        closedir(listing);
}

static bool listen_at(const tl_route *route, tl_listener *listener)
{
    int fd = address_listen(&route->address, route->address_size, route->socket_type);
    if (fd >= 0)
        listener->sockets[listener->socket_count++] = fd;
    return fd >= 0;
}

static tl_status listen_in_directory(const char *directory, const char *name, tl_listener *listener)
{
    /* The socket gets its name only once it listens, so that no sweep takes it for dead. */
    char draft_name[NAME_SIZE];
    snprintf(draft_name, sizeof draft_name, ".%s", name + 1);
    tl_route draft, final;
    if (!route_to(&draft, directory, draft_name) || !route_to(&final, directory, name))
        return FAIL(TL_ERR_INVALID,
                    "socket_dir '%s' is too long for a socket; the most is %zu bytes", directory,
                    sizeof((struct sockaddr_un){0}).sun_path - strlen(name) - 2);
    sweep(directory);
    /* The token decides who is served, so other containers' users may connect. */
    if (!listen_at(&draft, listener) || chmod(path_of(&draft), 0666) ||
        rename(path_of(&draft), path_of(&final))) {
        error_set("cannot listen in socket_dir '%s': %m", directory);
        unlink(path_of(&draft));
        return TL_ERR_SYSTEM;
    }
    text_append(listener->description, sizeof listener->description, ", %s", path_of(&final));
    return TL_OK;
}

static tl_status shm_listen(const tl_site *site, tl_listener *listener)
{
    int fd;
    void *trial;
    tl_status status = memfd_create_ring("towline-trial", 1, &fd, &trial);
    if (status)
        return status;
    munmap(trial, 1);
    fd_close(&fd);

    char name[NAME_SIZE];
    socket_name(name, site->incarnation);
    tl_route route;
    route_to(&route, "", name);
    if (!listen_at(&route, listener))
        return FAIL(errno == EAFNOSUPPORT || errno == EPERM || errno == EACCES ? TL_ERR_UNSUPPORTED
                                                                               : TL_ERR_SYSTEM,
                    "cannot listen on the Unix socket @%s: %m", name);
    snprintf(listener->description, sizeof listener->description, "@%s", name);
    listener->address_size = strlen(name);
    memcpy(listener->address, name, listener->address_size);
    return *site->socket_dir ? listen_in_directory(site->socket_dir, name, listener) : TL_OK;
}

static void shm_unlisten(const tl_site *site)
{
    char name[NAME_SIZE];
    socket_name(name, site->incarnation);
    tl_route route;
    if (*site->socket_dir && route_to(&route, site->socket_dir, name))
        unlink(path_of(&route));
}

static tl_status shm_find_routes(const tl_site *site, const tl_remote *remote, tl_route **result,
                                 size_t *count)
{
    if (remote->distance == TL_OTHER_HOST)
        return FAIL(TL_ERR_UNREACHABLE, "the peer is on another host");
    char name[NAME_SIZE];
    snprintf(name, sizeof name, "%.*s", (int)remote->address_size, (const char *)remote->address);
    if (strncmp(name, "towline-", strlen("towline-")) != 0 || strchr(name, '/'))
        return FAIL(TL_ERR_METADATA, "its address in the metadata is malformed");
    tl_route *routes = *result = malloc(2 * sizeof *routes);
    if (!routes)
        return FAIL_NO_MEMORY("a peer's addresses");
    *count = 0;
    if (remote->distance != TL_SAME_HOST)
        *count += route_to(&routes[*count], "", name);
    if (*site->socket_dir)
        *count += route_to(&routes[*count], site->socket_dir, name);
    return *count ? TL_OK
                  : FAIL(TL_ERR_UNREACHABLE,
                         "the peer is in another network namespace; set TOWLINE_SOCKET_DIR on both "
                         "sides to a directory that they share");
}

const tl_transport shm_transport = {
    .size = sizeof(tl_transport),
    .name = "shm",
    .is_polled = true,
    .default_streams = 2,
    .chunk_bytes = 1 * MIB,
    .window_bytes = 4 * MIB,
    .listen = shm_listen,
    .unlisten = shm_unlisten,
    .find_routes = shm_find_routes,
    .open = shm_open_stream,
    .close = shm_close_stream,
    .wake = shm_wake,
    .send = shm_send,
    .flush = shm_flush,
    .receive = shm_receive,
    .arm = shm_arm,
    .trim = shm_trim,
    .lend = shm_lend,
    .recall = shm_recall,
    .borrow = shm_borrow,
    .is_lent = shm_is_lent,
    .pass = shm_pass,
    .take_passed = shm_take_passed,
    .shares_core = shm_shares_core,
    .expose = shm_expose,
    .conceal = shm_conceal,
    .is_exposed = shm_is_exposed,
    .read = shm_read,
};
