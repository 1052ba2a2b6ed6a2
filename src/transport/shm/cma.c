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

/* A random word that readers copy along with the data, and compare with what the owner told them.
 * That proves that the owner's pid has not passed to another process. It also changes at each fork,
 * after which the owner's pages are shared, and reading them would make it copy them. */
static _Atomic uint64_t cookie;

static void change_cookie(void)
{
    cookie++;
}

static void make_cookie(void)
{
    uint64_t random;
    if (!system_random(&random, sizeof random) && !pthread_atfork(change_cookie, NULL, NULL))
        cookie = random;
}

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

bool shm_expose(tl_stream *stream, uint64_t key, uint64_t address, uint64_t size)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, make_cookie);
    struct shm_exposure *entry = cookie ? find(stream, key, 0) : NULL;
    if (!entry)
        return false;
    if (!stream->has_exposed) {
        stream->area->cookie = cookie;
        stream->area->cookie_address = (uintptr_t)&cookie;
    }
    stream->has_exposed = true;
    entry->address = address;
    entry->size = size;
    entry->key = key;
    return true;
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
static pid_t find_owner(int socket)
{
    struct ucred owner;
    bool is_known =
        !getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &owner, &(socklen_t){sizeof owner});
    return is_known && owner.pid ? owner.pid : -1;
}

bool shm_read(tl_stream *stream, const tl_vector *into, const tl_vector *from)
{
    struct iovec local[IOV_MAX], remote[IOV_MAX];
    uint64_t theirs = 0;
    stream->owner = stream->owner ?: find_owner(stream->socket);
    if (stream->owner < 0 || MAX(into->count, from->count) >= IOV_MAX)
        return false;
    memcpy(local, into->next, into->count * sizeof *local);
    memcpy(remote, from->next, from->count * sizeof *remote);
    local[into->count] = (struct iovec){&theirs, sizeof theirs};
    remote[from->count] =
        (struct iovec){(void *)(uintptr_t)stream->area->cookie_address, sizeof theirs};
    ssize_t size =
        process_vm_readv(stream->owner, local, into->count + 1, remote, from->count + 1, 0);
    bool is_whole = size == (ssize_t)(into->bytes + sizeof theirs);
    if (is_whole ? theirs != stream->area->cookie : size < 0 && errno != EFAULT)
        stream->owner = -1;
    return is_whole && stream->owner > 0;
}
