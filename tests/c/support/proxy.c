#include "support/proxy.h"

#include <netinet/in.h>
#include <netinet/tcp.h>
#include <pthread.h>
#include <unistd.h>

#define MAX_LINKS 32

/* One direction of a link, with a thread of its own. */
struct pump {
    pthread_t thread;
    int from, to;
    bool is_gated, is_holding, has_ended;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t released = PTHREAD_COND_INITIALIZER;

static struct proxy {
    bool is_open, is_forwarding;
    int listener;
    uint16_t target_port;
    pthread_t acceptor;
    size_t allowance;
    size_t link_count;
    struct link {
        struct pump pumps[2]; /* by flow */
    } links[MAX_LINKS];
} proxy;

static struct sockaddr_in loopback(uint16_t port)
{
    return (struct sockaddr_in){
        .sin_family = AF_INET, .sin_port = htons(port), .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
}

static void pass_gate(struct pump *pump, size_t size)
{
    pthread_mutex_lock(&lock);
    while ((pump->is_holding = pump->is_gated && size > proxy.allowance))
        pthread_cond_wait(&released, &lock);
    if (pump->is_gated)
        proxy.allowance -= size;
    pthread_mutex_unlock(&lock);
}

static void *run_pump(void *argument)
{
    struct pump *pump = argument;
    setsockopt(pump->to, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
    char bytes[32 * KIB];
    /* What cannot be delivered is dropped, so that the sender is never left blocked. */
    for (ssize_t size; (size = recv(pump->from, bytes, sizeof bytes, 0)) > 0;) {
        pass_gate(pump, (size_t)size);
        send(pump->to, bytes, (size_t)size, MSG_NOSIGNAL);
    }
    pass_gate(pump, SIZE_MAX); /* the end of the stream is held too */
    shutdown(pump->to, SHUT_WR);
    pthread_mutex_lock(&lock);
    pump->has_ended = true;
    pthread_mutex_unlock(&lock);
    return NULL;
}

static void add_link(int initiator)
{
    struct sockaddr_in address = loopback(proxy.target_port);
    int target = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    require(target >= 0 && connect(target, (struct sockaddr *)&address, sizeof address) == 0);

    pthread_mutex_lock(&lock);
    require(proxy.link_count < MAX_LINKS);
    struct link *link = &proxy.links[proxy.link_count++];
    *link = (struct link){{{.from = initiator, .to = target}, {.from = target, .to = initiator}}};
    for (struct pump *pump = link->pumps; pump < link->pumps + 2; pump++)
        require(pthread_create(&pump->thread, NULL, run_pump, pump) == 0);
    pthread_mutex_unlock(&lock);
}

static void *run_acceptor(void *argument)
{
    for (int fd; (fd = accept4(proxy.listener, NULL, NULL, SOCK_CLOEXEC)) >= 0;)
        add_link(fd);
    return argument;
}

uint16_t proxy_open(void)
{
    proxy = (struct proxy){true, .listener = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)};
    struct sockaddr_in address = loopback(0);
    socklen_t size = sizeof address;
    require(proxy.listener >= 0 && bind(proxy.listener, (struct sockaddr *)&address, size) == 0);
    require(getsockname(proxy.listener, (struct sockaddr *)&address, &size) == 0);
    return ntohs(address.sin_port);
}

void proxy_forward(uint16_t target_port)
{
    proxy.target_port = target_port;
    require(listen(proxy.listener, MAX_LINKS) == 0);
    require(pthread_create(&proxy.acceptor, NULL, run_acceptor, NULL) == 0);
    proxy.is_forwarding = true;
}

void proxy_hold(int lane, enum flow flow, size_t allowance)
{
    pthread_mutex_lock(&lock);
    proxy.allowance = allowance;
    for (struct link *link = proxy.links; link < proxy.links + proxy.link_count; link++)
        link->pumps[flow].is_gated = lane == EVERY_LANE || lane == link - proxy.links;
    pthread_cond_broadcast(&released);
    pthread_mutex_unlock(&lock);
}

bool proxy_is_holding(void)
{
    bool is_holding = false;
    pthread_mutex_lock(&lock);
    for (struct link *link = proxy.links; link < proxy.links + proxy.link_count; link++)
        is_holding |= link->pumps[TO_TARGET].is_holding || link->pumps[TO_INITIATOR].is_holding;
    pthread_mutex_unlock(&lock);
    return is_holding;
}

size_t proxy_links(void)
{
    size_t count = 0;
    pthread_mutex_lock(&lock);
    for (struct link *link = proxy.links; link < proxy.links + proxy.link_count; link++)
        count += !link->pumps[TO_TARGET].has_ended || !link->pumps[TO_INITIATOR].has_ended;
    pthread_mutex_unlock(&lock);
    return count;
}

static void open_gates(bool cuts)
{
    pthread_mutex_lock(&lock);
    for (struct link *link = proxy.links; link < proxy.links + proxy.link_count; link++) {
        for (struct pump *pump = link->pumps; pump < link->pumps + 2; pump++) {
            pump->is_gated = false;
            if (cuts)
                shutdown(pump->from, SHUT_RDWR);
        }
    }
    pthread_cond_broadcast(&released);
    pthread_mutex_unlock(&lock);
}

void proxy_release(void)
{
    open_gates(false);
}

void proxy_cut(void)
{
    open_gates(true);
}

void proxy_cut_lane(int lane)
{
    pthread_mutex_lock(&lock);
    shutdown(proxy.links[lane].pumps[TO_TARGET].from, SHUT_RDWR);
    shutdown(proxy.links[lane].pumps[TO_TARGET].to, SHUT_RDWR);
    pthread_mutex_unlock(&lock);
}

void proxy_close(void)
{
    if (!proxy.is_open)
        return;
    shutdown(proxy.listener, SHUT_RDWR);
    if (proxy.is_forwarding)
        pthread_join(proxy.acceptor, NULL);
    close(proxy.listener);
    proxy_cut();
    for (struct link *link = proxy.links; link < proxy.links + proxy.link_count; link++) {
        pthread_join(link->pumps[TO_TARGET].thread, NULL);
        pthread_join(link->pumps[TO_INITIATOR].thread, NULL);
        close(link->pumps[TO_TARGET].from);
        close(link->pumps[TO_TARGET].to);
    }
    proxy.is_open = false;
}
