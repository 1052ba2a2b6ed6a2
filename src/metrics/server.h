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
};

struct server_table {
    tl_plugin plugin;
    tl_status (*open)(const struct server_setup *setup, struct server **server);
    /* Returns once the stop flag is readable. The thread must have SIGPIPE blocked. */
    void (*run)(struct server *server);
    void (*close)(struct server *server);
};
