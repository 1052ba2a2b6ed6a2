/* The table of the etcd plugin: keys, leases and watches, and nothing about agents.
 *
 * Calls block, and any number of threads may share a client. Each call tries every endpoint at most
 * once, and may be repeated after TL_ERR_UNREACHABLE without harm.
 */
#pragma once

#include <towline/plugin.h>

#define KEY_SIZE 2048

struct client;
struct feed;

struct client_setup {
    const char *endpoints, *user, *password, *ca, *certificate, *key; /* "" when unset */
    int64_t silence; /* after which an endpoint is passed over */
};

/* What ends a call early. */
struct limits {
    int64_t deadline;
    int stop_flag;               /* TL_ERR_CANCELLED once it is readable; or -1 */
    const tl_patience *patience; /* for its is_interrupted(); or NULL */
};

struct record {
    const char *key;
    const void *value;
    size_t size;
    int64_t lease;
};

struct client_table {
    tl_plugin plugin;
    /* The setup's texts must outlive the client. */
    tl_status (*open)(const struct client_setup *setup, struct client **client);
    void (*close)(struct client *client);

    tl_status (*revoke)(struct client *, const struct limits *, int64_t lease);
    /* The next four give TL_ERR_STALE if the lease is gone. Granting one that exists renews it. */
    tl_status (*grant)(struct client *, const struct limits *, int64_t lease, int64_t seconds);
    tl_status (*renew)(struct client *, const struct limits *, int64_t lease);
    tl_status (*put)(struct client *, const struct limits *, const struct record *);
    /* Gives TL_ERR_BUSY if the key exists under another lease. */
    tl_status (*put_if_free)(struct client *, const struct limits *, const struct record *);
    /* How many keys are under the lease. */
    tl_status (*count_keys)(struct client *, const struct limits *, int64_t lease, size_t *count);
    /* Leaves a key alone that is under another lease. */
    tl_status (*erase)(struct client *, const struct limits *, const char *key, int64_t lease);
    /* The value is to free(), and NULL if there is no such key. */
    tl_status (*get)(struct client *, const struct limits *, const char *key, void **value,
                     size_t *size);

    /* A feed is an etcd watch on a prefix that ends in a slash. One thread at a time uses it. It is
     * tied to one endpoint, and after any error it can only be closed. */
    tl_status (*feed_open)(struct client *, const struct limits *, const char *prefix,
                           struct feed **feed);
    /* TL_PENDING at the limits. */
    tl_status (*feed_next)(struct feed *feed, const struct limits *, char key[KEY_SIZE]);
    /* Probes the feed's endpoint, because a frozen or partitioned one just sends nothing. */
    tl_status (*feed_check)(struct feed *feed, const struct limits *);
    void (*feed_close)(struct feed *feed);
};
