/* The life that a model and a pull share. Each is a service, so closing the agent stops its
 * threads. Its owner closes it, which also deregisters its memory, and then releases it. */
#pragma once

#include "agent/service.h"

struct lifetime {
    struct service service;
    const struct lifetime_ops *ops;
    tl_agent *agent;
    struct context *context; /* whose lock also guards what the owner's threads share */
    atomic_uint references;
    pthread_mutex_t stopping, closing;
    bool is_stopped; /* set under the agent's lock */
    bool is_closed;
    tl_status closed_as;
};

/* The first two run once each, in this order, and without the agent's lock. */
struct lifetime_ops {
    void (*stop)(struct lifetime *lifetime);
    tl_status (*deregister)(struct lifetime *lifetime);
    void (*destroy)(struct lifetime *lifetime);
};

/* Gives the lifetime one reference, which lifetime_release() takes back whatever happens next. */
void lifetime_init(struct lifetime *lifetime, const struct lifetime_ops *ops, tl_agent *agent);
/* Lists the lifetime among the agent's services. */
tl_status lifetime_start(struct lifetime *lifetime);
/* Takes the agent's lock, unless the agent or the lifetime is closed. `what` is for that error. */
tl_status lifetime_enter(struct lifetime *lifetime, const char *what);

tl_status lifetime_close(struct lifetime *lifetime);
void lifetime_release(struct lifetime *lifetime);

void lifetime_hold(struct lifetime *lifetime);
void lifetime_drop(struct lifetime *lifetime);
