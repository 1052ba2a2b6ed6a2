/* What a back end provides. Programs that only use Towline need towline.h alone.
 *
 * The core owns validation, deadlines, reference counts and completion. It also dials, accepts and
 * authenticates every socket. A transport says where to listen and dial, and turns an
 * authenticated socket into an ordered stream of bytes. No call may block.
 *
 * A table begins with its size, and grows only at its end.
 */
#ifndef TOWLINE_PLUGIN_H
#define TOWLINE_PLUGIN_H

#include <stdbool.h>
#include <sys/socket.h>
#include <sys/uio.h>
#include <towline/towline.h>

#ifdef __cplusplus
extern "C" {
#endif

#define TL_MAX_ROUTES 2048
#define TL_MAX_ADDRESS 40960
#define TL_INCARNATION_SIZE 16

/* A plugin is a shared object, towline-NAME.so, that exports one table, tl_NAME_plugin, which
 * begins with this. It calls nothing in the library, of which a process may hold several copies.
 * So it keeps its own message for each thread, and the core asks for it after a call has failed. */
typedef struct tl_plugin {
    size_t size; /* of the whole table */
    const char *(*last_error)(void);
} tl_plugin;

#define TL_PLUGIN_EXPORT __attribute__((visibility("default")))

/* Scattered memory, consumed from the front as bytes move. No entry is empty. For a polled
 * transport, the entries may go on past `bytes`. */
typedef struct tl_vector {
    struct iovec *next;
    size_t count;
    size_t bytes;
    bool bulk; /* part of a large transfer, so better kept out of the caches */
    /* Some of it maps a file, so touching it can raise SIGBUS. The library's copies then go through
     * the kernel, and report a page that cannot be had by setting `has_faulted`. */
    bool is_file_backed, has_faulted;
} tl_vector;

/* The agent's side of things. It outlives every listener and stream. */
typedef struct tl_site {
    const uint8_t *incarnation;
    const char *interfaces; /* the options of these names; "" when unset */
    const char *advertise;
    const char *socket_dir;
    uint16_t first_port, last_port; /* the option `tcp_port` */
} tl_site;

typedef struct tl_listener {
    int sockets[TL_MAX_ROUTES]; /* listening and non-blocking; the core closes them */
    size_t socket_count;
    uint8_t address[TL_MAX_ADDRESS]; /* travels in the metadata */
    size_t address_size;
    char description[TL_MAX_MESSAGE + 1];
    size_t left_out; /* addresses past TL_MAX_ROUTES, which the core warns of */
} tl_listener;

typedef enum tl_distance {
    TL_SAME_NETWORK, /* this host and this network namespace */
    TL_SAME_HOST,
    TL_OTHER_HOST,
    TL_UNKNOWN_DISTANCE
} tl_distance;

/* A peer as its metadata describes it. The address is untrusted. */
typedef struct tl_remote {
    const uint8_t *incarnation;
    tl_distance distance;
    const uint8_t *address;
    size_t address_size;
} tl_remote;

typedef struct tl_route {
    struct sockaddr_storage address;
    socklen_t address_size;
    int socket_type;
    /* The interface that it leaves by. Routes that name different ones are used side by side. */
    char interface[16];
    bool needs_binding; /* to that interface, because the kernel would choose another */
} tl_route;

/* A region whose pages lie in a sealed file, so that another process can map them. */
typedef struct tl_loan {
    uint64_t id; /* never zero and never reused by its agent */
    int fd;
    uint64_t file_offset;
    uint64_t address;
    uint64_t size;
} tl_loan;

#define TL_EVERY_LOAN 0

typedef struct tl_stream tl_stream;
typedef struct tl_tls tl_tls;
typedef struct tl_tls_link tl_tls_link;

typedef struct tl_transport {
    size_t size;
    const char *name;
    /* Small calls cost no system call, and arrivals are found by calling `receive`. */
    bool is_polled;
    /* A stream buffers so much that notifications and small transfers need one of their own. */
    bool needs_control_stream;
    uint32_t default_streams; /* the most that one transfer gains from */
    uint32_t chunk_bytes;     /* the most payload in one request */
    uint32_t window_bytes;    /* the most unanswered payload on one stream, unless it is long */

    /* May block to look up a name. Errors: TL_ERR_UNSUPPORTED lets the agent start without a
     * transport nobody asked for; after TL_ERR_UNREACHABLE, for a name that does not resolve yet,
     * no socket is open, and the core tries again. */
    tl_status (*listen)(const tl_site *site, tl_listener *listener);
    /* Optional. Removes what `listen` left outside the process. */
    void (*unlisten)(const tl_site *site);
    /* Gives 1 to TL_MAX_ROUTES routes, best first, or fails with the reason that there is none.
     * `*routes` begins as NULL, and is the caller's to free either way. */
    tl_status (*find_routes)(const tl_site *site, const tl_remote *remote, tl_route **routes,
                             size_t *count);

    /* The socket stays the core's, and is closed after the stream. After TL_ERR_SYSTEM, here and in
     * `find_routes`, errno tells a shortage of descriptors from other failures. */
    tl_status (*open)(int socket, bool dialled, tl_stream **stream);
    void (*close)(tl_stream *stream);

    /* Required of a transport that leaves the host. Takes over the link, before any other call. */
    void (*encrypt)(tl_stream *stream, const tl_tls *tls, tl_tls_link *link);
    /* For a transport whose routes name interfaces: whether the other host has stopped
     * acknowledging, which a frozen process does not cause. It may run beside any other call. */
    bool (*is_down)(tl_stream *stream);

    /* One thread at a time makes the next six calls. */

    /* Disarms the stream, and passes on the socket's edge-triggered epoll events, if any. False if
     * it needs a free descriptor, and is to be called again soon with EPOLLIN. */
    bool (*wake)(tl_stream *stream, uint32_t events);
    /* Consumes what fits, and keeps no pointer to it. A broken stream consumes everything: only
     * `receive` reports the loss, after the last byte that did arrive. */
    void (*send)(tl_stream *stream, tl_vector *from);
    /* Pushes out what `send` has held back. */
    void (*flush)(tl_stream *stream);
    /* Fills what has arrived. Errors: TL_ERR_DISCONNECTED, TL_ERR_PROTOCOL. */
    tl_status (*receive)(tl_stream *stream, tl_vector *into);
    /* Arranges for an event on the socket once there is input, or room. False if there is already.
     */
    bool (*arm)(tl_stream *stream, bool for_input, bool for_room);
    /* Gives back what memory it can, after a long time without traffic. */
    void (*trim)(tl_stream *stream);

    /* Optional: the one-copy path. `recall` may run beside any call but `lend` and `close`. */

    /* Lets the other end map the region; lending it again is cheap. False if it cannot. */
    bool (*lend)(tl_stream *stream, const tl_loan *loan);
    /* When this returns, `is_lent` is false at the other end. It takes TL_EVERY_LOAN too. */
    void (*recall)(tl_stream *stream, uint64_t id);
    /* Translates the lender's range. The pointer lasts until the next `wake`; NULL if the loan is
     * unknown, which a `wake` with EPOLLIN may mend, or does not cover the range. */
    const void *(*borrow)(tl_stream *stream, uint64_t id, uint64_t address, uint64_t size);
    /* Asked after a copy: true means that every byte was read before any recall returned. */
    bool (*is_lent)(tl_stream *stream, uint64_t id);

    /* Optional: passing descriptors, which mapping GPU memory needs. */

    /* The descriptor stays the caller's. It may run beside any other call. */
    bool (*pass)(tl_stream *stream, int fd);
    /* The next descriptor that `wake` has received, from FD_OPEN; or -1. */
    int (*take_passed)(tl_stream *stream);

    /* Optional, and called like `flush`. Whether the other end is awake and last ran on the
     * caller's core, so that it cannot go on until the caller gives way. */
    bool (*shares_core)(tl_stream *stream);

    /* Optional: one-sided reads by the dialling end. `conceal` may run beside any call but
     * `expose` and `close`. */

    /* Lets the other end read the region; false if there is no room for it. */
    bool (*expose)(tl_stream *stream, uint64_t key, uint64_t address, uint64_t size);
    /* When this returns, `is_exposed` is false at the other end. It takes TL_EVERY_LOAN too. */
    void (*conceal)(tl_stream *stream, uint64_t key);
    /* Asked before a read, and after it: true then means that every byte was read in time. */
    bool (*is_exposed)(tl_stream *stream, uint64_t key, uint64_t address, uint64_t size);
    /* Copies all of `from`, which has the other end's addresses. Consumes neither vector. */
    bool (*read)(tl_stream *stream, const tl_vector *into, const tl_vector *from);

    /* Optional: links whose round trip is long enough to need more in flight. */

    /* Asked once. The round trip in nanoseconds if the link is long, or else 0. */
    int64_t (*long_round_trip)(tl_stream *stream);
    /* Follows `arm` on a long link. The nanoseconds after which to `wake` the stream with EPOLLOUT,
     * because room will have come without an event; or 0. */
    int64_t (*refill_delay)(tl_stream *stream);
} tl_transport;

typedef struct tl_tls_key tl_tls_key;

/* The table of the tls plugin: TLS 1.3 over any stream socket, between holders of one secret. */
struct tl_tls {
    tl_plugin plugin;
    const char *(*library_version)(void);

    /* Slow on purpose. Any number of threads may use a key; it must outlive its links. */
    tl_status (*key_create)(const char *secret, tl_tls_key **key);
    void (*key_release)(tl_tls_key *key);

    /* Both ends must name the same purpose, so that a link meant for one protocol cannot be led
     * into another. The text and the socket stay the caller's, and outlive the link. */
    tl_status (*open)(const tl_tls_key *key, const char *purpose, int socket, bool dialled,
                      tl_tls_link **link);
    void (*close)(tl_tls_link *link);

    /* One thread at a time makes the next three calls. Each gives TL_PENDING, with the poll()
     * events to wait for, until it is done. Errors: TL_ERR_DISCONNECTED, TL_ERR_PROTOCOL. */

    /* Must succeed before the other two. Errors: TL_ERR_DENIED. */
    tl_status (*handshake)(tl_tls_link *link, short *awaited);
    /* After TL_PENDING, the next call must begin with the bytes that were not consumed. */
    tl_status (*send)(tl_tls_link *link, tl_vector *from, short *awaited);
    tl_status (*receive)(tl_tls_link *link, tl_vector *into, short *awaited);
};

#ifdef __cplusplus
}
#endif

#endif
