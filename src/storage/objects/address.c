#include "address.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SCHEME, USER, HOST, PORT, PATH, QUERY, FRAGMENT, URL_PARTS };

static tl_status apply_url_parts(struct address *address, const char *option, char **parts,
                                 char **query)
{
    if (!parts[SCHEME] || !parts[HOST] || !parts[PATH] || parts[FRAGMENT] ||
        (strcmp(parts[SCHEME], "http") != 0 && strcmp(parts[SCHEME], "https") != 0))
        return FAIL(TL_ERR_INVALID, "%s is not a URL such as https://host or http://host:9000",
                    option);
    if (parts[USER] || (parts[QUERY] && *parts[QUERY] && !query))
        return FAIL(TL_ERR_INVALID, "%s may hold no user name, password or query", option);
    address->is_secure = !strcmp(parts[SCHEME], "https");
    text_lower(parts[HOST]);
    string_add(&address->host, "%s", parts[HOST]);
    if (parts[PORT])
        string_add(&address->host, ":%s", parts[PORT]);
    for (size_t length = strlen(parts[PATH]); length && parts[PATH][length - 1] == '/';)
        parts[PATH][--length] = '\0';
    string_add_escaped(&address->path, parts[PATH], "/%");
    if (address->host.is_broken || address->path.is_broken)
        return FAIL_NO_MEMORY("a URL");
    return query ? text_default(query, parts[QUERY], option) : TL_OK;
}

tl_status address_parse(struct address *address, const char *option, const char *url, char **query)
{
    static const CURLUPart wanted[URL_PARTS] = {CURLUPART_SCHEME,  CURLUPART_USER, CURLUPART_HOST,
                                                CURLUPART_PORT,    CURLUPART_PATH, CURLUPART_QUERY,
                                                CURLUPART_FRAGMENT};
    CURLU *parser = curl_url();
    if (!parser)
        return FAIL_NO_MEMORY("a URL");
    char *parts[URL_PARTS] = {0};
    if (!curl_url_set(parser, CURLUPART_URL, url, CURLU_DEFAULT_SCHEME)) {
        for (size_t i = 0; i < URL_PARTS; i++)
            curl_url_get(parser, wanted[i], &parts[i], CURLU_NO_DEFAULT_PORT);
    }
    tl_status status = apply_url_parts(address, option, parts, query);
    for (size_t i = 0; i < URL_PARTS; i++)
        curl_free(parts[i]);
    curl_url_cleanup(parser);
    return status;
}

void address_free(struct address *address)
{
    string_free(&address->host);
    string_free(&address->path);
}

void address_print(const struct address *address, struct string *url)
{
    string_add(url, "%s://%s%s", address->is_secure ? "https" : "http", string_text(&address->host),
               string_text(&address->path));
}

bool address_is_loopback(const struct address *address)
{
    const char *host = string_text(&address->host);
    return (!strncmp(host, "127.", 4) && !host[strspn(host, "0123456789.:")]) ||
           !strncmp(host, "[::1]", 5) || !strcmp(host, "localhost") ||
           !strncmp(host, "localhost:", 10);
}

bool network_copy(struct network *copy, const struct network *network)
{
    *copy =
        (struct network){network->ca_bundle ? strdup(network->ca_bundle) : NULL,
                         network->proxy ? strdup(network->proxy) : NULL, network->silence_timeout};
    return !copy->ca_bundle == !network->ca_bundle && !copy->proxy == !network->proxy;
}

void network_free(struct network *network)
{
    free(network->ca_bundle);
    text_wipe(network->proxy);
}

bool network_open_client(const struct network *network, struct http_client *client)
{
    return http_client_open(client, network->ca_bundle) &&
           !curl_easy_setopt(client->easy, CURLOPT_PROXY, network->proxy) &&
           !curl_easy_setopt(client->easy, CURLOPT_USERAGENT, "towline/" TL_VERSION);
}

void network_describe_failure(const struct http_client *client, char *text, size_t capacity)
{
    const char *error = http_client_error(client);
    /* libcurl repeats the address of a proxy that it cannot use, with its password. */
    snprintf(text, capacity, "%s",
             strchr(error, '@') ? "the proxy's address cannot be used" : error);
    if (client->result == CURLE_SSL_CONNECT_ERROR)
        text_append(text, capacity, "; if the server has no TLS, begin its address with http://");
}
