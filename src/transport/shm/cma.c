/* One-sided reads by process_vm_readv (cross-memory attach), which need no thread of the owner's.
 *
 * The owner exposes a region by listing it in the shared area. The reader copies, and then looks
 * whether the region is still listed. A key is never listed twice, so the bytes were read while the
 * region was registered. The reader needs the right to trace the owner, and gains none here.
 */
#include "platform/system.h"
#include "transport/shm/stream.h"

#include <errno.h>
#include <limits.h>

#define PROBES 8

/* The entry that holds `wanted`, among those that `key` may take. Keys are random. */
static struct shm_exposure *find(const tl_stream *stream, uint64_t key, uint64_t wanted)
{
    for (uint64_t probe = 0; probe < PROBES; probe++) {
        struct shm_exposure *entry = &stream->area->exposed[(key + probe) % EXPOSURE_SLOTS];
        if (atomic_load(&entry->key) == wanted)
            return entry;
    }
    return NULL;
}

void shm_expose(tl_stream *stream, uint64_t key, uint64_t address, uint64_t size)
{
    struct shm_exposure *entry = find(stream, key, key) ? NULL : find(stream, key, 0);
    if (!entry)
        return;
    stream->has_exposed = true;
    stream->area->cookie_address = (uintptr_t)&stream->area->cookie;
    entry->address = address;
    entry->size = size;
    entry->key = key;
}

/* Exchanges, not stores: their acquire keeps the owner's later writes to the memory behind them. */
void shm_conceal(tl_stream *stream, uint64_t key)
{
    if (!stream->has_exposed)
        return;
    struct shm_exposure *entry = key == TL_EVERY_LOAN ? NULL : find(stream, key, key);
    if (entry)
        atomic_exchange(&entry->key, 0);
    for (size_t slot = 0; key == TL_EVERY_LOAN && slot < EXPOSURE_SLOTS; slot++)
        atomic_exchange(&stream->area->exposed[slot].key, 0);
}

bool shm_is_exposed(tl_stream *stream, uint64_t key, uint64_t address, uint64_t size)
{
    struct shm_exposure *entry = stream->owner < 0 ? NULL : find(stream, key, key);
    if (!entry)
        return false;
    uint64_t offset = address - entry->address, extent = entry->size;
    /* A read-modify-write, because its release keeps an earlier copy's loads ahead of it. */
    return offset <= extent && size <= extent - offset && atomic_fetch_add(&entry->key, 0) == key;
}

/* The kernel names the process, so that a peer cannot point the reader at another. */
static pid_t find_owner(tl_stream *stream)
{
    struct ucred owner;
    if (getsockopt(stream->socket, SOL_SOCKET, SO_PEERCRED, &owner, &(socklen_t){sizeof owner}) ||
        !owner.pid || system_random(&stream->cookie, sizeof stream->cookie))
        return -1;
    stream->area->cookie = stream->cookie;
    return owner.pid;
}

/* The same call reads the cookie through the owner's mapping of the area, which no fork inherits.
 * That proves that the pid has not passed to another process. */
bool shm_read(tl_stream *stream, const tl_vector *into, const tl_vector *from)
{
    struct iovec local[IOV_MAX], remote[IOV_MAX];
    uint64_t cookie = 0;
    stream->owner = stream->owner ?: find_owner(stream);
    if (stream->owner < 0 || MAX(into->count, from->count) >= IOV_MAX)
        return false;
    memcpy(local, into->next, into->count * sizeof *local);
    memcpy(remote, from->next, from->count * sizeof *remote);
    local[into->count] = (struct iovec){&cookie, sizeof cookie};
    remote[from->count] = (struct iovec){(void *)stream->area->cookie_address, sizeof cookie};
    ssize_t size =
        process_vm_readv(stream->owner, local, into->count + 1, remote, from->count + 1, 0);
    if (size < 0 && errno != EFAULT)
        stream->owner = -1;
    return size == (ssize_t)(into->bytes + sizeof cookie) && cookie == stream->cookie;
}
