/* A directory: the agent's entries in etcd, and its watches on those of others.
 *
 * Each half has a thread, started on first use, so that waiting for etcd never delays a transfer.
 * The directory's lock is never held across a call to etcd or the loading of metadata, and is taken
 * before the agent's.
 */
#pragma once

#include "agent/service.h"
#include "discovery/directory/settings.h"
#include "platform/loader.h"

#include <towline/directory.h>

struct directory_thread {
    bool has_started;
    pthread_t thread;
    bool is_failing; /* the thread's own; an outage is logged once */
};

struct tl_directory {
    struct service service;
    atomic_uint references; /* the handle's, and the agent's until it is closed */
    tl_agent *agent;
    struct settings settings;
    const struct client_table *etcd;
    struct client *client;
    int stop_flag;
    pthread_mutex_t closing; /* held throughout, so that a second close waits for the first */

    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool is_closed;

    struct directory_thread renewer;
    int64_t lease;         /* our own choice, and so the same after etcd has lost it */
    bool is_writing;       /* one thread at a time writes to etcd, and it alone uses `entries` */
    bool has_entries;      /* readable without being the writer */
    struct entry *entries; /* by key */

    struct directory_thread watcher;
    int doorbell;
    struct directory_watch *watches; /* by key */
    struct directory_watch *changes; /* oldest first */
};

/* Calls into the plugin. */
#define ETCD(directory, call, ...) \
    plugin_result(&(directory)->etcd->plugin, (directory)->etcd->call(__VA_ARGS__))

/* Takes the lock if the directory is open. */
tl_status directory_enter(tl_directory *directory);

/* With the lock. Does nothing if the thread runs already. */
tl_status directory_start(tl_directory *directory, struct directory_thread *worker,
                          void *(*run)(void *));

/* Sleeps. Errors: TL_ERR_CANCELLED, as for a call to etcd. */
tl_status directory_pause(const struct limits *limits, int64_t duration);

/* Repeats the attempt while it gives TL_ERR_UNREACHABLE or TL_PENDING, and patience lasts. */
tl_status directory_retry(tl_directory *directory, const tl_patience *patience,
                          tl_status (*attempt)(tl_directory *, const struct limits *, void *),
                          void *argument);

/* Logs the start of a thread's outage, with this thread's last error, and its end. */
void directory_report(tl_directory *directory, struct directory_thread *worker, tl_status status,
                      const char *activity);

/* Each is called once, after the threads have ended. */
void entries_revoke(tl_directory *directory);
void entries_free(tl_directory *directory);
void watches_free(tl_directory *directory);
