/* S3 Express: a directory bucket takes the keys of a session, which CreateSession gives for five
 * minutes. */
#include "aws_library.h"
#include "issuer.h"
#include "s3.h"

#include <aws/common/date_time.h>
#include <stdlib.h>
#include <string.h>

#define SESSION_SECONDS 300

struct sessions {
    struct credential_source source;
    struct credentials *opener; /* signs CreateSession */
    struct issuer bucket;
    char *region;
};

time_t s3_read_expiration(char *xml)
{
    char text[64];
    struct aws_date_time expiration;
    if (!xml || !xml_find(xml, "Expiration", text, sizeof text))
        return 0;
    struct aws_byte_cursor cursor = cursor_of(text);
    if (aws_date_time_init_from_str_cursor(&expiration, &cursor, AWS_DATE_FORMAT_ISO_8601))
        return 0;
    return expiration.timestamp;
}

static tl_status read_session(const struct sessions *sessions, const struct fetch *fetch, char *xml,
                              struct credential **credential)
{
    char identity[256] = "", secret[256] = "", token[8 * KIB] = "";
    if (xml) {
        xml_find(xml, "AccessKeyId", identity, sizeof identity);
        xml_find(xml, "SecretAccessKey", secret, sizeof secret);
        xml_find(xml, "SessionToken", token, sizeof token);
    }
    struct credential *session = NULL;
    tl_status status = credential_new(identity, secret, token, "a session", &session);
    explicit_bzero(secret, sizeof secret);
    explicit_bzero(token, sizeof token);
    if (status)
        return status;
    if (!session->identity || !session->secret || !session->token) {
        credential_release(session);
        return FAIL(TL_ERR_IO, "the answer to CreateSession at %s holds no credentials",
                    string_text(&sessions->bucket.address.host));
    }
    session->is_session = true;
    session->expiry = s3_read_expiration(xml) ?: time(NULL) + fetch->clock_offset + SESSION_SECONDS;
    *credential = session;
    return TL_OK;
}

static tl_status create_session(const struct sessions *sessions, struct fetch *fetch,
                                const struct credential *opener, struct credential **credential)
{
    struct aws_signing signing = {opener, "s3express", sessions->region};
    struct issuer_request request = {
        "GET", sessions->bucket.address.path.length ? "?session" : "/?session",
        .signing = &signing};
    struct issuer_reply reply = {0};
    tl_status status = issuer_ask(&sessions->bucket, fetch, &request, &reply);
    if (!status) {
        status = read_session(sessions, fetch, reply.body.data, credential);
    } else if (reply.status == 405 || reply.status == 501) {
        /* A server without sessions takes the opener's own keys, as AWS does too. */
        status = credential_new(opener->identity, opener->secret, opener->token, "", credential);
        if (!status)
            (*credential)->expiry = opener->expiry;
    } else if (reply.status == 404) {
        status = FAIL(TL_ERR_IO, "%s; the bucket does not exist", tl_last_error());
    } else if (status == TL_ERR_DENIED && reply.status) {
        status = FAIL(status, "%s; the credentials need s3express:CreateSession", tl_last_error());
    }
    string_free(&reply.body);
    return status;
}

static tl_status fetch_session(struct credential_source *source, struct fetch *fetch,
                               struct credential **credential)
{
    struct sessions *sessions = CONTAINER_OF(source, struct sessions, source);
    for (bool is_first = true;; is_first = false) {
        struct credential *opener;
        TRY(credentials_get(sessions->opener, &fetch->job, 0, &opener));
        tl_status status = create_session(sessions, fetch, opener, credential);
        bool is_replaced = false;
        if (status == TL_ERR_DENIED && is_first)
            status = credentials_replace(sessions->opener, &fetch->job, 0, opener, 0, &is_replaced)
                         ?: status;
        credential_release(opener);
        if (!is_replaced)
            return status;
    }
}

static void sessions_free(struct credential_source *source)
{
    struct sessions *sessions = CONTAINER_OF(source, struct sessions, source);
    credentials_close(sessions->opener);
    address_free(&sessions->bucket.address);
    free(sessions->region);
    free(sessions);
}

tl_status s3_use_sessions(struct store *store)
{
    const struct route *route = &store->first_route;
    struct sessions *sessions = malloc(sizeof *sessions);
    if (!sessions)
        return FAIL_NO_MEMORY("a credential");
    *sessions = (struct sessions){{fetch_session, sessions_free, "CreateSession"},
                                  store->credentials,
                                  {"CreateSession", {route->address.is_secure}},
                                  strdup(route->region)};
    store->credentials = NULL;
    struct address *address = &sessions->bucket.address;
    string_add(&address->host, "%s", string_text(&route->address.host));
    string_add(&address->path, "%.*s", (int)route->bucket_path_length,
               string_text(&route->address.path));
    if (!sessions->region || address->host.is_broken || address->path.is_broken) {
        sessions_free(&sessions->source);
        return FAIL_NO_MEMORY("a credential");
    }
    return credentials_open(&sessions->source, NULL, &store->network, &store->credentials);
}
