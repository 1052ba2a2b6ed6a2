#include "pool.h"

#include "platform/system.h"

#include <stdlib.h>

/* libcurl's buffers for each direction, shared among a store's connections. */
#define BUFFER_BUDGET (8 * MIB)
#define MAX_BUFFER (256 * KIB)

void pool_init(struct pool *pool)
{
    condition_init(&pool->has_idle);
    pthread_mutex_init(&pool->lock, NULL);
}

void pool_destroy(struct pool *pool)
{
    for (struct connection *connection; (connection = pool->idle); connection_close(connection))
        pool->idle = connection->next;
    pthread_cond_destroy(&pool->has_idle);
    pthread_mutex_destroy(&pool->lock);
}

static struct connection *connection_open(const struct store *store)
{
    struct connection *connection = calloc(1, sizeof *connection);
    if (!connection)
        return NULL;
    if (!network_open_client(&store->network, &connection->http)) {
        connection_close(connection);
        return NULL;
    }
    CURL *easy = connection->http.easy;
    long buffer_size = (long)MIN(MAX_BUFFER, BUFFER_BUDGET / store->connections);
    curl_easy_setopt(easy, CURLOPT_PATH_AS_IS, 1L);
    curl_easy_setopt(easy, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    curl_easy_setopt(easy, CURLOPT_TCP_KEEPALIVE, 1L);
    curl_easy_setopt(easy, CURLOPT_BUFFERSIZE, buffer_size);
    curl_easy_setopt(easy, CURLOPT_UPLOAD_BUFFERSIZE, buffer_size);
    return connection;
}

struct connection *pool_take(struct store *store, bool has_waited)
{
    struct pool *pool = &store->pool;
    pthread_mutex_lock(&pool->lock);
    struct connection *connection =
        has_waited || pool->idle_count > pool->waiters ? pool->idle : NULL;
    if (connection) {
        pool->idle = connection->next;
        pool->idle_count--;
    }
    pthread_mutex_unlock(&pool->lock);
    return connection ? connection : connection_open(store);
}

void pool_put(struct store *store, struct connection *connection)
{
    http_client_reset(&connection->http);
    struct pool *pool = &store->pool;
    pthread_mutex_lock(&pool->lock);
    bool is_kept = pool->idle_count < store->connections;
    if (is_kept) {
        connection->next = pool->idle;
        pool->idle = connection;
        pool->idle_count++;
        pthread_cond_signal(&pool->has_idle);
    }
    pthread_mutex_unlock(&pool->lock);
    if (!is_kept)
        connection_close(connection);
}

void pool_wait(struct store *store)
{
    struct pool *pool = &store->pool;
    pthread_mutex_lock(&pool->lock);
    if (pool->idle_count <= pool->waiters++)
        condition_wait(&pool->has_idle, &pool->lock, clock_now() + CANCEL_CHECK_INTERVAL);
    pool->waiters--;
    pthread_mutex_unlock(&pool->lock);
}

void connection_close(struct connection *connection)
{
    http_client_close(&connection->http);
    free(connection);
}
