/* Where a server is, and how connections to it are made. */
#pragma once

#include "encoding.h"
#include "platform/curl/http_client.h"

/* Begins as zeroes. */
struct address {
    bool is_secure;
    struct string host; /* with the port, unless that is the scheme's own */
    struct string path; /* escaped, without a last slash */
};

/* Parses a URL, whose scheme is https unless it has one. A query is refused unless `query` is there
 * to take it. Errors name `option` and never quote the URL, which may hold a secret. */
tl_status address_parse(struct address *address, const char *option, const char *url, char **query);
void address_free(struct address *address);
/* Adds the scheme, the host and the path. */
void address_print(const struct address *address, struct string *url);
bool address_is_loopback(const struct address *address);

struct network {
    char *ca_bundle;         /* or NULL for the system's authorities */
    char *proxy;             /* NULL for libcurl's variables, and "" for none */
    int64_t silence_timeout; /* at a request's first attempt */
};

/* False if out of memory; free the copy either way. */
bool network_copy(struct network *copy, const struct network *network);
void network_free(struct network *network);
/* As http_client_open(). */
bool network_open_client(const struct network *network, struct http_client *client);
/* Why the client's request failed, without the password of a proxy. */
void network_describe_failure(const struct http_client *client, char *text, size_t capacity);
