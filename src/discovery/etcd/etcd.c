/* The requests of etcd's version 3 API. Its JSON leaves out every field that is zero or empty. */
#include "gateway.h"
#include "platform/error.h"
#include "platform/util.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

struct feed {
    struct client *client;
    struct exchange *exchange;
    size_t endpoint;
    json_t *prefix;
    json_t *batch; /* the latest reply; `taken` of its events have been returned */
    size_t taken;
};

static json_t *encode_key(const char *key)
{
    return gateway_encode(key, strlen(key));
}

static json_t *encode_lease(int64_t lease)
{
    return json_sprintf("%" PRId64, lease);
}

static tl_status command(struct client *client, const struct limits *limits, const char *path,
                         json_t *body)
{
    struct query query = {path, body};
    tl_status status = gateway_call(client, limits, &query);
    json_decref(query.reply);
    return status;
}

static tl_status renew(struct client *client, const struct limits *limits, int64_t lease)
{
    struct query query = {"lease/keepalive", json_pack("{so}", "ID", encode_lease(lease))};
    tl_status status = gateway_call(client, limits, &query);
    if (!status && !json_object_get(query.reply, "TTL"))
        status = FAIL(TL_ERR_STALE, "etcd no longer has the lease");
    json_decref(query.reply);
    return status;
}

static tl_status grant(struct client *client, const struct limits *limits, int64_t lease,
                       int64_t seconds)
{
    json_t *body = json_pack("{sosI}", "ID", encode_lease(lease), "TTL", (json_int_t)seconds);
    tl_status status = command(client, limits, "lease/grant", body);
    return status == TL_ERR_BUSY ? renew(client, limits, lease) : status;
}

static tl_status count_keys(struct client *client, const struct limits *limits, int64_t lease,
                            size_t *count)
{
    struct query query = {"kv/lease/timetolive",
                          json_pack("{sosb}", "ID", encode_lease(lease), "keys", true)};
    tl_status status = gateway_call(client, limits, &query);
    *count = json_array_size(json_object_get(query.reply, "keys"));
    json_decref(query.reply);
    return status;
}

static tl_status revoke_lease(struct client *client, const struct limits *limits, int64_t lease)
{
    tl_status status =
        command(client, limits, "kv/lease/revoke", json_pack("{so}", "ID", encode_lease(lease)));
    return status == TL_ERR_STALE ? TL_OK : status;
}

static json_t *encode_record(const struct record *record)
{
    return json_pack("{sososo}", "key", encode_key(record->key), "value",
                     gateway_encode(record->value, record->size), "lease",
                     encode_lease(record->lease));
}

static tl_status put(struct client *client, const struct limits *limits,
                     const struct record *record)
{
    return command(client, limits, "kv/put", encode_record(record));
}

static tl_status put_if_free(struct client *client, const struct limits *limits,
                             const struct record *record)
{
    struct query query = {"kv/txn", json_pack("{s[{sossss}] s[{so}] s[{s{sosb}}]}", "compare",
                                              "key", encode_key(record->key), "target", "CREATE",
                                              "create_revision", "0", "success", "request_put",
                                              encode_record(record), "failure", "request_range",
                                              "key", encode_key(record->key), "keys_only", true)};
    tl_status status = gateway_call(client, limits, &query);
    const char *holder = "0";
    json_unpack(query.reply, "{s[{s{s[{ss}]}}]}", "responses", "response_range", "kvs", "lease",
                &holder);
    if (!status && !json_is_true(json_object_get(query.reply, "succeeded")) &&
        strtoll(holder, NULL, 10) != record->lease)
        status = FAIL(TL_ERR_BUSY, "another agent holds the key %s", record->key);
    json_decref(query.reply);
    return status;
}

static tl_status erase(struct client *client, const struct limits *limits, const char *key,
                       int64_t lease)
{
    return command(client, limits, "kv/txn",
                   json_pack("{s[{sossso}] s[{s{so}}]}", "compare", "key", encode_key(key),
                             "target", "LEASE", "lease", encode_lease(lease), "success",
                             "request_delete_range", "key", encode_key(key)));
}

static tl_status get(struct client *client, const struct limits *limits, const char *key,
                     void **value, size_t *size)
{
    struct query query = {"kv/range", json_pack("{so}", "key", encode_key(key))};
    tl_status status = gateway_call(client, limits, &query);
    const json_t *found = json_array_get(json_object_get(query.reply, "kvs"), 0);
    *value = found ? gateway_decode(json_object_get(found, "value"), size) : NULL;
    if (found && !*value)
        status = FAIL(TL_ERR_PROTOCOL, "etcd's value for %s cannot be decoded", key);
    json_decref(query.reply);
    return status;
}

static void feed_close(struct feed *feed)
{
    if (!feed)
        return;
    exchange_destroy(feed->exchange);
    json_decref(feed->prefix);
    json_decref(feed->batch);
    free(feed);
}

/* Any read will do, because a member answers one only while it is in touch with a quorum. */
static tl_status probe(struct feed *feed, const struct limits *limits, bool may_fail_over)
{
    struct query query = {"kv/range", json_pack("{sO}", "key", feed->prefix), NULL, feed->endpoint};
    tl_status status =
        (may_fail_over ? gateway_call : gateway_call_at)(feed->client, limits, &query);
    json_decref(query.reply);
    feed->endpoint = query.endpoint;
    return status;
}

static tl_status feed_check(struct feed *feed, const struct limits *limits)
{
    return probe(feed, limits, false);
}

static tl_status read_batch(struct feed *feed, const struct limits *limits)
{
    json_t *batch;
    tl_status status = exchange_next(feed->exchange, limits, &batch);
    if (!status && !(status = gateway_unwrap(&batch))) {
        json_decref(feed->batch);
        feed->batch = batch;
        feed->taken = 0;
        if (json_is_true(json_object_get(batch, "canceled")))
            status = FAIL(TL_ERR_UNREACHABLE, "it cancelled the watch");
    }
    if (status >= 0 || status == TL_ERR_CANCELLED)
        return status;
    return FAIL(status, "etcd at %s: %s", feed->client->endpoints[feed->endpoint].url,
                tl_last_error());
}

static tl_status subscribe(struct feed *feed, struct limits limits, const char *prefix)
{
    char end[KEY_SIZE];
    snprintf(end, sizeof end, "%.*s%c", (int)strlen(prefix) - 1, prefix, '/' + 1);
    struct query query = {
        "watch",
        json_pack("{s{sOso}}", "create_request", "key", feed->prefix, "range_end", encode_key(end)),
        .endpoint = feed->endpoint};
    tl_status status = gateway_begin(feed->client, feed->exchange, &query);
    json_decref(query.body);
    limits.deadline = MIN(limits.deadline, clock_now() + feed->client->setup.silence);
    if (!status)
        status = read_batch(feed, &limits); /* the first reply says that the watch is in place */
    return status == TL_PENDING ? FAIL(TL_ERR_UNREACHABLE, "etcd did not start the watch") : status;
}

static tl_status feed_open(struct client *client, const struct limits *limits, const char *prefix,
                           struct feed **result)
{
    struct feed *feed = malloc(sizeof *feed);
    if (!feed)
        return FAIL_NO_MEMORY("a watch");
    *feed = (struct feed){client, .prefix = encode_key(prefix)};
    /* The probe finds an endpoint that works, and renews the token. */
    tl_status status =
        probe(feed, limits, true) ?: exchange_create(&client->setup, &feed->exchange);
    if (!status)
        status = subscribe(feed, *limits, prefix);
    if (status)
        feed_close(feed);
    else
        *result = feed;
    return status;
}

static tl_status feed_next(struct feed *feed, const struct limits *limits, char key[KEY_SIZE])
{
    const json_t *event;
    while (!(event = json_array_get(json_object_get(feed->batch, "events"), feed->taken))) {
        tl_status status = read_batch(feed, limits);
        if (status)
            return status == TL_ERR_CANCELLED ? TL_PENDING : status;
    }
    feed->taken++;
    size_t size;
    char *decoded = gateway_decode(json_object_get(json_object_get(event, "kv"), "key"), &size);
    if (!decoded)
        return FAIL(TL_ERR_PROTOCOL, "a key from etcd cannot be decoded");
    snprintf(key, KEY_SIZE, "%s", decoded);
    free(decoded);
    return TL_OK;
}

TL_PLUGIN_EXPORT const struct client_table tl_etcd_plugin = {
    .plugin = {sizeof(struct client_table), tl_last_error},
    .open = gateway_open,
    .close = gateway_close,
    .grant = grant,
    .revoke = revoke_lease,
    .renew = renew,
    .count_keys = count_keys,
    .put = put,
    .put_if_free = put_if_free,
    .erase = erase,
    .get = get,
    .feed_open = feed_open,
    .feed_next = feed_next,
    .feed_check = feed_check,
    .feed_close = feed_close,
};
