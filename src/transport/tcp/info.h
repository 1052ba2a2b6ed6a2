/* What the kernel knows of a TCP connection, whichever kernel's headers this is built with. */
#pragma once

#include <linux/tcp.h>
#include <netinet/in.h>
#include <stdint.h>
#include <sys/socket.h>

/* The offset of tcpi_snd_wnd, which the headers of Linux before 5.4 lack. */
#define PEER_WINDOW_OFFSET 228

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
