/* A connected TCP socket: its options, and what the kernel knows of it. */
#pragma once

#include <linux/tcp.h>
#include <netinet/in.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/socket.h>

/* The offset of tcpi_snd_wnd, which the headers of Linux before 5.4 lack. */
#define PEER_WINDOW_OFFSET 228

#ifndef TCP_RTO_MIN_US
#define TCP_RTO_MIN_US 45 /* from Linux 6.15; older kernels refuse it */
#endif

/* What the running kernel does not report is 0. */
static inline struct tcp_info tcp_read_info(int socket, uint32_t *peer_window)
{
    union {
        uint32_t words[128];
        struct tcp_info info;
    } report = {0};
    getsockopt(socket, IPPROTO_TCP, TCP_INFO, &report, &(socklen_t){sizeof report});
    *peer_window = report.words[PEER_WINDOW_OFFSET / sizeof *report.words];
    return report.info;
}

#define CUT_AFTER_MS 200

/* A retransmission or a window probe is out, and nothing has come back for far longer than a round
 * trip. The kernel also probes when it has no route. A host whose buffer is full answers only
 * some probes, so there it takes several. */
static inline bool tcp_socket_is_down(int socket)
{
    uint32_t window;
    struct tcp_info info = tcp_read_info(socket, &window);
    bool is_full = window < 2 * info.tcpi_snd_mss;
    return (info.tcpi_retransmits || info.tcpi_probes >= (is_full ? 3 : 1)) &&
           info.tcpi_last_ack_recv >= CUT_AFTER_MS + 4 * info.tcpi_rtt / 1000;
}

#define LONG_LINK_US 1000
#define SHORT_LINK_RTO_US 10000

/* In nanoseconds, from the handshake; 0 if the round trip is short or unknown. */
static inline int64_t tcp_socket_long_round_trip(int socket)
{
    uint32_t least = tcp_read_info(socket, &(uint32_t){0}).tcpi_min_rtt;
    return least >= LONG_LINK_US && least != UINT32_MAX ? (int64_t)least * 1000 : 0;
}

/* A full socket reports room only once a third of its buffer is free. Where the buffer is all in
 * flight, the link would idle meanwhile. Gives the nanoseconds after which to write again, or 0 if
 * plenty is unsent or acknowledgements have stopped. */
static inline int64_t tcp_socket_refill_delay(int socket)
{
    struct tcp_info info = tcp_read_info(socket, &(uint32_t){0});
    uint64_t in_flight = (uint64_t)info.tcpi_unacked * info.tcpi_snd_mss;
    if (info.tcpi_notsent_bytes >= in_flight || info.tcpi_last_ack_recv > 2 * info.tcpi_rtt / 1000)
        return 0;
    return (int64_t)(info.tcpi_min_rtt / 32 + 200) * 1000;
}

static inline void socket_set(int socket, int level, int name, int value)
{
    setsockopt(socket, level, name, &value, sizeof value);
}

static inline void tcp_set_options(int socket)
{
    socket_set(socket, IPPROTO_TCP, TCP_NODELAY, 1);
    /* Reclaims an idle link whose other host has vanished. */
    socket_set(socket, SOL_SOCKET, SO_KEEPALIVE, 1);
    socket_set(socket, IPPROTO_TCP, TCP_KEEPIDLE, 60);
    socket_set(socket, IPPROTO_TCP, TCP_KEEPINTVL, 10);
}
