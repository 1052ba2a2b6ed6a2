/* A memory view with an element of each kind, and a host thread that serves its ring. */
#pragma once

#include "../rig.h"

#include <pthread.h>
#include <sched.h>

#define ELEMENT_SIZE 8192

/* Every command to BROKEN fails. */
enum { MAPPED, PROXIED, HOLE, BROKEN, ELEMENTS };

/* In pinned memory, with all that the thread touches. */
struct view_host {
    tl_proxy_ring ring;
    tl_proxy_progress progress[ELEMENTS];
    tl_view_element elements[ELEMENTS];
    tl_u64 source[ELEMENT_SIZE / 8], proxied[ELEMENT_SIZE / 8];
    tl_u64 serving, stopping; /* it takes no command until the first is set */
    pthread_t thread;
};

struct viewer {
    tl_u64 failed_line;
    tl_u32 scope, rounds;
    tl_device_view view;
    struct view_host *host;
    tl_u64 mapped[ELEMENT_SIZE / 8];
};

static void carry_out(struct view_host *host, const tl_proxy_command *command, tl_u64 sequence)
{
    require(command->element == PROXIED || command->element == BROKEN);
    tl_proxy_progress *progress = &host->progress[command->element];
    char *to = (char *)host->proxied + command->offset;
    if (command->element == BROKEN && !progress->failed)
        __atomic_store_n(&progress->failed, sequence, __ATOMIC_RELEASE);
    else if (command->element == PROXIED && command->operation == TL_PROXY_PUT)
        memcpy(to, (const void *)command->source, command->amount);
    else if (command->element == PROXIED)
        __atomic_fetch_add((tl_u64 *)to, command->amount, __ATOMIC_RELEASE);
    __atomic_store_n(&progress->ended, sequence, __ATOMIC_RELEASE);
}

static void *serve_ring(void *argument)
{
    struct view_host *host = (struct view_host *)argument;
    for (tl_u64 ticket = 0;;) {
        tl_proxy_command *command = &host->ring.commands[ticket % TL_PROXY_SLOTS];
        bool stopping = __atomic_load_n(&host->stopping, __ATOMIC_ACQUIRE);
        if (__atomic_load_n(&host->serving, __ATOMIC_ACQUIRE) &&
            __atomic_load_n(&command->sequence, __ATOMIC_ACQUIRE) == ticket + 1) {
            carry_out(host, command, ++ticket);
            __atomic_store_n(&host->ring.consumed, ticket, __ATOMIC_RELEASE);
        } else if (stopping) {
            return NULL;
        } else {
            sched_yield();
        }
    }
}

/* The mapped element is in the GPU's copy of the viewer, so a kernel has to fill in its address. */
KERNEL map_view(void *argument)
{
    struct viewer *viewer = (struct viewer *)argument;
    viewer->host->elements[MAPPED].address = (tl_u64)viewer->mapped;
}

static struct viewer *open_view(unsigned scope, bool serving)
{
    struct viewer *viewer = NEW(viewer);
    struct view_host *host = viewer->host = NEW(view_host);
    const tl_u32 routes[] = {TL_ROUTE_MAPPED, TL_ROUTE_PROXY, TL_ROUTE_HOLE, TL_ROUTE_PROXY};
    for (int i = 0; i < ELEMENTS; i++) {
        host->elements[i].route = routes[i];
        host->elements[i].size = i == HOLE ? 0 : ELEMENT_SIZE;
    }
    tl_device_view view = {ELEMENTS, host->elements, &host->ring, host->progress, 0, 0};
    viewer->view = view;
    viewer->scope = scope;
    host->serving = serving;
    scramble(host->source, ELEMENT_SIZE);
    RUN(map_view, 1, 1, viewer);
    require(pthread_create(&host->thread, NULL, serve_ring, host) == 0);
    return viewer;
}

/* Stops the thread, and checks that every claim became a ticket, and every ticket a command. */
static void close_view(struct viewer *viewer, tl_u64 commands)
{
    __atomic_store_n(&viewer->host->serving, 1, __ATOMIC_RELEASE);
    __atomic_store_n(&viewer->host->stopping, 1, __ATOMIC_RELEASE);
    pthread_join(viewer->host->thread, NULL);
    if (viewer->failed_line)
        fail_at("the view's kernel", (int)viewer->failed_line, "%s", "an expectation is false");
    require(viewer->view.claims == commands && viewer->view.tickets == commands);
    require(viewer->host->ring.consumed == commands);
}
