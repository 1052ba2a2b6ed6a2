/* The table of the http plugin, which serves one page at /metrics. */
#pragma once

#include <towline/plugin.h>

struct server;

struct server_setup {
    const int *sockets; /* listening and non-blocking; they stay the caller's */
    size_t socket_count;
    int stop_flag;
    char *(*render)(void *argument); /* the page, to free(); or NULL */
    void *argument;
    /* The library's own, from platform/fd.h, for scrapers' connections. */
    void (*delay_forks)(void), (*allow_forks)(void);
    bool (*adopt)(int fd);
    void (*close)(int *fd);
};

struct server_table {
    tl_plugin plugin;
    /* Opens one pipe and no other descriptor. Without room for it, libevent ends the process. */
    tl_status (*open)(const struct server_setup *setup, struct server **server);
    /* Returns once the stop flag is readable. The thread must have SIGPIPE blocked. */
    void (*run)(struct server *server);
    void (*close)(struct server *server);
};
