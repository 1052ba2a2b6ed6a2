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

static bool set_lasting_options(const struct store *store, struct channel *channel)
{
    CURL *easy = channel->easy;
    long buffer_size = (long)MIN(LARGEST_BUFFER, BUFFER_BUDGET / store->connections);
    curl_easy_setopt(easy, CURLOPT_PATH_AS_IS, 1L);
    curl_easy_setopt(easy, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    curl_easy_setopt(easy, CURLOPT_TCP_KEEPALIVE, 1L);
    curl_easy_setopt(easy, CURLOPT_BUFFERSIZE, buffer_size);
    curl_easy_setopt(easy, CURLOPT_UPLOAD_BUFFERSIZE, buffer_size);
    curl_easy_setopt(easy, CURLOPT_USERAGENT, "towline/" TL_VERSION);
    return libcurl_set_up(easy, &channel->failure, store->ca_bundle);
}

static struct channel *channel_open(const struct store *store)
{
    struct channel *channel = calloc(1, sizeof *channel);
    if (channel && !(libcurl_multi_open(&channel->multi) && (channel->easy = curl_easy_init()) &&
                     set_lasting_options(store, channel))) {
        channel_close(channel);
        return NULL;
    }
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

void channel_hang_up(struct channel *channel)
{
    if (!channel->easy)
        return;
    curl_multi_remove_handle(channel->multi.handle, channel->easy);
    curl_easy_setopt(channel->easy, CURLOPT_HTTPHEADER, NULL);
    curl_slist_free_all(channel->headers);
    channel->headers = NULL;
}

void channel_close(struct channel *channel)
{
    channel_hang_up(channel);
    curl_easy_cleanup(channel->easy);
    libcurl_multi_close(&channel->multi);
    free(channel);
}
