#include "channel.h"

#include <stdlib.h>

/* For each direction, shared among a store's connections. */
#define BUFFER_BUDGET (8 * MIB)
#define LARGEST_BUFFER (256 * KIB)

void pool_init(struct pool *pool)
{
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&pool->given_back, &attributes);
    pthread_condattr_destroy(&attributes);
    pthread_mutex_init(&pool->lock, NULL);
}

void pool_destroy(struct pool *pool)
{
    for (struct channel *channel; (channel = pool->idle); channel_close(channel))
        pool->idle = channel->next;
    pthread_cond_destroy(&pool->given_back);
    pthread_mutex_destroy(&pool->lock);
}

static void configure(const struct store *store, struct channel *channel)
{
    CURL *easy = channel->http.easy;
    long buffer_size = (long)MIN(LARGEST_BUFFER, BUFFER_BUDGET / store->connections);
    curl_easy_setopt(easy, CURLOPT_PATH_AS_IS, 1L);
    curl_easy_setopt(easy, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    curl_easy_setopt(easy, CURLOPT_TCP_KEEPALIVE, 1L);
    curl_easy_setopt(easy, CURLOPT_BUFFERSIZE, buffer_size);
    curl_easy_setopt(easy, CURLOPT_UPLOAD_BUFFERSIZE, buffer_size);
    curl_easy_setopt(easy, CURLOPT_USERAGENT, "towline/" TL_VERSION);
}

static struct channel *channel_open(const struct store *store)
{
    struct channel *channel = calloc(1, sizeof *channel);
    if (!channel)
        return NULL;
    if (!http_client_open(&channel->http, store->ca_bundle)) {
        channel_close(channel);
        return NULL;
    }
    configure(store, channel);
    return channel;
}

struct channel *channel_take(struct store *store, bool has_waited)
{
    struct pool *pool = &store->pool;
    pthread_mutex_lock(&pool->lock);
    struct channel *channel = has_waited || pool->idle_count > pool->waiters ? pool->idle : NULL;
    if (channel) {
        pool->idle = channel->next;
        pool->idle_count--;
    }
    pthread_mutex_unlock(&pool->lock);
    return channel ? channel : channel_open(store);
}

void channel_give_back(struct store *store, struct channel *channel)
{
    http_client_reset(&channel->http);
    struct pool *pool = &store->pool;
    pthread_mutex_lock(&pool->lock);
    bool is_kept = pool->idle_count < store->connections;
    if (is_kept) {
        channel->next = pool->idle;
        pool->idle = channel;
        pool->idle_count++;
        pthread_cond_signal(&pool->given_back);
    }
    pthread_mutex_unlock(&pool->lock);
    if (!is_kept)
        channel_close(channel);
}

void channel_await(struct store *store)
{
    struct pool *pool = &store->pool;
    struct timespec until = clock_timespec(clock_now() + CANCEL_CHECK_INTERVAL);
    pthread_mutex_lock(&pool->lock);
    if (pool->idle_count <= pool->waiters++)
        pthread_cond_timedwait(&pool->given_back, &pool->lock, &until);
    pool->waiters--;
    pthread_mutex_unlock(&pool->lock);
}

void channel_close(struct channel *channel)
{
    http_client_close(&channel->http);
    free(channel);
}
