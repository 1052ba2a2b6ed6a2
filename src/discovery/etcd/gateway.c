#include "gateway.h"

#include "platform/curl/http_client.h"
#include "platform/text.h"
#include "platform/util.h"

#include <openssl/evp.h>
#include <stdlib.h>
#include <string.h>

/* Statuses that never leave this file. */
#define NEEDS_TOKEN TL_ERR_NOT_FOUND
#define HAS_NO_USERS TL_ERR_UNSUPPORTED

tl_status gateway_open(const struct client_setup *setup, struct client **result)
{
    json_object_seed(0); /* atomic, and only the first call has an effect */
    tl_status status = http_global_init();
    if (status)
        return status;
    struct client *client = calloc(1, sizeof *client);
    if (!client)
        return FAIL_NO_MEMORY("a client of etcd");
    client->setup = *setup;
    pthread_mutex_init(&client->lock, NULL);
    status = endpoints_parse(client);
    if (!status && *setup->user &&
        !(client->credentials =
              json_pack("{ssss}", "name", setup->user, "password", setup->password)))
        status = FAIL(TL_ERR_INVALID, "etcd's user and password must be UTF-8");
    if (status)
        gateway_close(client);
    else
        *result = client;
    return status;
}

void gateway_close(struct client *client)
{
    while (client->idle_count)
        exchange_destroy(client->idle[--client->idle_count]);
    json_decref(client->credentials);
    free(client->token);
    pthread_mutex_destroy(&client->lock);
    free(client);
}

json_t *gateway_encode(const void *bytes, size_t size)
{
    unsigned char *text = size < GIB ? malloc(size / 3 * 4 + 5) : NULL;
    json_t *result =
        text ? json_stringn_nocheck((char *)text, (size_t)EVP_EncodeBlock(text, bytes, (int)size))
             : NULL;
    free(text);
    return result;
}

void *gateway_decode(const json_t *text, size_t *size)
{
    const char *start = json_is_string(text) ? json_string_value(text) : "";
    size_t length = strlen(start), padding = strlen(strchrnul(start, '='));
    unsigned char *bytes = malloc(length + 1);
    int decoded = bytes ? EVP_DecodeBlock(bytes, (const unsigned char *)start, (int)length) : -1;
    if (decoded < 0 || (size_t)decoded < padding) {
        free(bytes);
        return NULL;
    }
    bytes[ *size = (size_t)decoded - padding] = '\0';
    return bytes;
}

/* etcd's messages say more than its codes, and etcd's own client goes by them too. */
static tl_status classify_error(const char *message)
{
    static const char too_large[] = "; publish fewer regions under each label, or raise etcd's "
                                    "--max-request-bytes";
    static const struct {
        const char *words;
        tl_status status;
        const char *remedy;
    } errors[] = {
        {"lease not found", TL_ERR_STALE},
        {"lease already exists", TL_ERR_BUSY},
        {"invalid auth token", NEEDS_TOKEN},
        {"revision of auth store is old", NEEDS_TOKEN},
        {"user name is empty", NEEDS_TOKEN, "; it needs the options user and password"},
        {"authentication is not enabled", HAS_NO_USERS},
        {"authentication failed", TL_ERR_DENIED},
        {"permission denied", TL_ERR_DENIED, "; the user needs rights to the namespace's keys"},
        {"request is too large", TL_ERR_LIMIT, too_large},
        {"larger than max", TL_ERR_LIMIT, too_large},
        {"database space exceeded", TL_ERR_LIMIT},
        {"Not Found", TL_ERR_UNREACHABLE, NO_GATEWAY},
    };
    for (size_t i = 0; i < COUNT_OF(errors); i++) {
        if (strstr(message, errors[i].words))
            return FAIL(errors[i].status, "%.200s%s", message,
                        errors[i].remedy ? errors[i].remedy : "");
    }
    return FAIL(TL_ERR_UNREACHABLE, "%.200s", message); /* no leader, a timeout, too busy, ... */
}

tl_status gateway_unwrap(json_t **reply)
{
    json_t *whole = *reply;
    const char *message;
    *reply = json_object_get(whole, "result") ?: whole;
    tl_status status = TL_OK;
    if (!json_unpack(whole, "{ss}", "message", &message) ||
        !json_unpack(whole, "{s{ss}}", "error", "message", &message) ||
        !json_unpack(*reply, "{ss}", "cancel_reason", &message))
        status = classify_error(message);
    else if (!json_object_get(*reply, "header"))
        status =
            FAIL(TL_ERR_UNREACHABLE, "it does not answer as etcd's JSON gateway does" NO_GATEWAY);
    *reply = status ? NULL : json_incref(*reply);
    json_decref(whole);
    return status;
}

tl_status gateway_begin(struct client *client, struct exchange *exchange, const struct query *query)
{
    if (!query->body)
        return FAIL_NO_MEMORY("a request to etcd");
    pthread_mutex_lock(&client->lock);
    const char *token = query->body == client->credentials ? NULL : client->token;
    tl_status status = exchange_begin(exchange, client->endpoints[query->endpoint].url, query->path,
                                      token, query->body);
    pthread_mutex_unlock(&client->lock);
    return status;
}

static tl_status send_query(struct client *client, const struct limits *limits, struct query *query)
{
    pthread_mutex_lock(&client->lock);
    struct exchange *exchange = client->idle_count ? client->idle[--client->idle_count] : NULL;
    pthread_mutex_unlock(&client->lock);
    tl_status status = exchange ? TL_OK : exchange_create(&client->setup, &exchange);
    if (status)
        return status;
    status =
        gateway_begin(client, exchange, query) ?: exchange_finish(exchange, limits, &query->reply);
    pthread_mutex_lock(&client->lock);
    /* An exchange that has no connection would only hold on to descriptors. */
    if (client->idle_count < MAX_IDLE && status != TL_ERR_UNREACHABLE) {
        client->idle[client->idle_count++] = exchange;
        exchange = NULL;
    }
    pthread_mutex_unlock(&client->lock);
    exchange_destroy(exchange);
    return status ?: gateway_unwrap(&query->reply);
}

static tl_status log_in(struct client *client, const struct limits *limits, size_t endpoint)
{
    struct query query = {"auth/authenticate", client->credentials, .endpoint = endpoint};
    tl_status status = send_query(client, limits, &query);
    if (status && status != HAS_NO_USERS)
        return status;
    const char *token = json_string_value(json_object_get(query.reply, "token"));
    pthread_mutex_lock(&client->lock);
    free(client->token);
    client->token = token ? strndup(token, strcspn(token, "\r\n")) : NULL;
    pthread_mutex_unlock(&client->lock);
    json_decref(query.reply);
    return TL_OK;
}

/* Logging in waits until etcd asks for it, so a server without users never sees the password. */
static tl_status attempt(struct client *client, const struct limits *limits, struct query *query)
{
    tl_status status = send_query(client, limits, query);
    if (status == NEEDS_TOKEN && client->credentials &&
        !(status = log_in(client, limits, query->endpoint)))
        status = send_query(client, limits, query);
    if (status == NEEDS_TOKEN || status == HAS_NO_USERS)
        return client->credentials ? TL_ERR_UNREACHABLE : TL_ERR_DENIED;
    return status;
}

tl_status gateway_call_at(struct client *client, const struct limits *limits, struct query *query)
{
    tl_status status = attempt(client, limits, query);
    json_decref(query->body);
    if (!status)
        return TL_OK;
    return FAIL(status == TL_PENDING ? TL_ERR_UNREACHABLE : status, "etcd at %s: %s",
                client->endpoints[query->endpoint].url,
                status == TL_PENDING ? "no answer" : tl_last_error());
}

/* Records an attempt's outcome, and returns whether to try the next endpoint. */
static bool record_attempt(struct client *client, const struct limits *limits, size_t index,
                           tl_status status)
{
    bool has_failed =
        status == TL_PENDING || status == TL_ERR_UNREACHABLE || status == TL_ERR_DENIED;
    struct endpoint *endpoint = &client->endpoints[index];
    pthread_mutex_lock(&client->lock);
    /* An attempt that the deadline cut short knows less than the one before it. */
    bool is_cut_short = status == TL_PENDING && clock_now() >= limits->deadline;
    if (!has_failed)
        *endpoint->failure = '\0';
    else if (!is_cut_short || !*endpoint->failure)
        snprintf(endpoint->failure, sizeof endpoint->failure, "%s",
                 status == TL_PENDING ? "no answer" : tl_last_error());
    if (client->current == index || !has_failed)
        client->current = (index + has_failed) % client->endpoint_count;
    pthread_mutex_unlock(&client->lock);
    return has_failed;
}

/* The remedy for a missing gateway is long, so it is given once, after all the endpoints. */
static tl_status explain_failures(struct client *client, tl_status status)
{
    char tried[TL_MAX_MESSAGE + 1] = "";
    bool lacks_gateway = false;
    pthread_mutex_lock(&client->lock);
    for (size_t i = 0; i < client->endpoint_count; i++) {
        const struct endpoint *endpoint = &client->endpoints[i];
        const char *failure = *endpoint->failure ? endpoint->failure : "no time was left";
        const char *remedy = strstr(failure, NO_GATEWAY);
        lacks_gateway |= remedy != NULL;
        text_append(tried, sizeof tried, "%s%s (%.*s)", i ? ", " : "", endpoint->url,
                    (int)(remedy ? (size_t)(remedy - failure) : strlen(failure)), failure);
    }
    pthread_mutex_unlock(&client->lock);
    return FAIL(status, "cannot %s etcd; tried %s%s", status == TL_ERR_DENIED ? "use" : "reach",
                tried, lacks_gateway ? NO_GATEWAY : "");
}

tl_status gateway_call(struct client *client, const struct limits *limits, struct query *query)
{
    pthread_mutex_lock(&client->lock);
    size_t first = client->current, tries = 0, denials = 0;
    pthread_mutex_unlock(&client->lock);
    tl_status status;
    bool has_failed;
    do {
        query->endpoint = (first + tries) % client->endpoint_count;
        status = attempt(client, limits, query);
        denials += status == TL_ERR_DENIED;
        has_failed = record_attempt(client, limits, query->endpoint, status);
    } while (++tries < client->endpoint_count && has_failed && clock_now() < limits->deadline);
    json_decref(query->body);
    if (!has_failed)
        return status;
    return explain_failures(client,
                            denials == client->endpoint_count ? TL_ERR_DENIED : TL_ERR_UNREACHABLE);
}
