/* The tls plugin, on OpenSSL.
 *
 * A handshake succeeds only as TLS 1.3 with the pre-shared key and a fresh (EC)DHE exchange. No
 * certificate is offered or trusted, and there are no tickets and no early data. OpenSSL's error
 * queue, which the program may share, is left empty.
 */
#include "platform/error.h"
#include "platform/vector.h"

#include <errno.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <poll.h>
#include <stdlib.h>
#include <string.h>

#define KEY_SIZE 32
#define READ_BUFFER_SIZE (96 << 10) /* several records for each system call */
#define CIPHER_NAME "TLS_AES_128_GCM_SHA256"
#define CIPHER_ID ((const unsigned char[]){0x13, 0x01})

/* A recorded handshake lets anyone test guesses at the secret, so PBKDF2 makes each guess
 * costly. */
#define STRETCH_ROUNDS 100000
#define STRETCH_SALT "towline pre-shared key 1"

struct tl_tls_key {
    SSL_CTX *context;
    BIO_METHOD *socket_method;
    unsigned char bytes[KEY_SIZE];
};

struct tl_tls_link {
    SSL *ssl;
    const tl_tls_key *key;
    const char *purpose;
    int socket;
    bool is_lost;
    bool has_more; /* another record follows at once, so the kernel need not send yet */
};

static tl_status openssl_failure(tl_status status, const char *what)
{
    const char *reason = ERR_reason_error_string(ERR_peek_error());
    error_set("%s (OpenSSL: %s)", what, reason ?: "no reason given");
    ERR_clear_error();
    return status;
}

/* ---- The socket. OpenSSL's own socket BIO would raise SIGPIPE. ---- */

static int socket_result(BIO *bio, ssize_t moved, int direction)
{
    tl_tls_link *link = BIO_get_data(bio);
    BIO_clear_retry_flags(bio);
    if (moved > 0)
        return (int)moved;
    if (moved < 0 && (errno == EAGAIN || errno == EINTR))
        BIO_set_flags(bio, direction | BIO_FLAGS_SHOULD_RETRY);
    else
        link->is_lost = true;
    return -1;
}

static int socket_write(BIO *bio, const char *from, int size)
{
    const tl_tls_link *link = BIO_get_data(bio);
    int flags = MSG_DONTWAIT | MSG_NOSIGNAL | (link->has_more ? MSG_MORE : 0);
    return socket_result(bio, send(link->socket, from, (size_t)size, flags), BIO_FLAGS_WRITE);
}

static int socket_read(BIO *bio, char *into, int size)
{
    const tl_tls_link *link = BIO_get_data(bio);
    return socket_result(bio, recv(link->socket, into, (size_t)size, MSG_DONTWAIT), BIO_FLAGS_READ);
}

static long socket_control(BIO *bio, int command, long number, void *pointer)
{
    (void)bio;
    (void)number;
    (void)pointer;
    return command == BIO_CTRL_FLUSH;
}

/* ---- Keys ---- */

static SSL_SESSION *session_with_key(SSL *ssl)
{
    const tl_tls_link *link = SSL_get_app_data(ssl);
    const SSL_CIPHER *cipher = SSL_CIPHER_find(ssl, CIPHER_ID);
    SSL_SESSION *session = SSL_SESSION_new();
    if (session && cipher && SSL_SESSION_set1_master_key(session, link->key->bytes, KEY_SIZE) &&
        SSL_SESSION_set_cipher(session, cipher) &&
        SSL_SESSION_set_protocol_version(session, TLS1_3_VERSION))
        return session;
    SSL_SESSION_free(session);
    return NULL;
}

static int offer_key(SSL *ssl, const EVP_MD *digest, const unsigned char **identity, size_t *size,
                     SSL_SESSION **session)
{
    (void)digest; /* there is one cipher, so one digest */
    const tl_tls_link *link = SSL_get_app_data(ssl);
    *identity = (const unsigned char *)link->purpose;
    *size = strlen(link->purpose);
    return (*session = session_with_key(ssl)) != NULL;
}

static int find_key(SSL *ssl, const unsigned char *identity, size_t size, SSL_SESSION **session)
{
    const tl_tls_link *link = SSL_get_app_data(ssl);
    bool is_known = size == strlen(link->purpose) && memcmp(identity, link->purpose, size) == 0;
    return (*session = is_known ? session_with_key(ssl) : NULL) != NULL;
}

/* Whatever the system's openssl.cnf may have loosened is set here. */
static bool configure(SSL_CTX *context)
{
    SSL_CTX_clear_options(context, SSL_OP_ALLOW_NO_DHE_KEX | SSL_OP_ENABLE_MIDDLEBOX_COMPAT);
    SSL_CTX_set_options(context, SSL_OP_NO_TICKET);
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_mode(context, SSL_MODE_ENABLE_PARTIAL_WRITE | SSL_MODE_ACCEPT_MOVING_WRITE_BUFFER |
                                  SSL_MODE_RELEASE_BUFFERS);
    SSL_CTX_set_read_ahead(context, 1);
    SSL_CTX_set_default_read_buffer_len(context, READ_BUFFER_SIZE);
    SSL_CTX_set_psk_use_session_callback(context, offer_key);
    SSL_CTX_set_psk_find_session_callback(context, find_key);
    return SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) &&
           SSL_CTX_set_max_proto_version(context, TLS1_3_VERSION) &&
           SSL_CTX_set_ciphersuites(context, CIPHER_NAME) && SSL_CTX_set_num_tickets(context, 0) &&
           SSL_CTX_set_max_early_data(context, 0);
}

static void key_release(tl_tls_key *key)
{
    SSL_CTX_free(key->context);
    BIO_meth_free(key->socket_method);
    OPENSSL_cleanse(key->bytes, KEY_SIZE);
    free(key);
}

static tl_status key_create(const char *secret, tl_tls_key **result)
{
    tl_tls_key *key = calloc(1, sizeof *key);
    if (!key)
        return FAIL_NO_MEMORY("a TLS key");
    /* No clean-up at exit, when a listener's thread may still be in a handshake. */
    if (OPENSSL_init_ssl(OPENSSL_INIT_NO_ATEXIT, NULL) &&
        (key->context = SSL_CTX_new(TLS_method())) && configure(key->context) &&
        (key->socket_method = BIO_meth_new(BIO_TYPE_SOURCE_SINK, "towline socket")) &&
        BIO_meth_set_write(key->socket_method, socket_write) &&
        BIO_meth_set_read(key->socket_method, socket_read) &&
        BIO_meth_set_ctrl(key->socket_method, socket_control) &&
        PKCS5_PBKDF2_HMAC(secret, -1, (const unsigned char *)STRETCH_SALT, sizeof STRETCH_SALT - 1,
                          STRETCH_ROUNDS, EVP_sha256(), KEY_SIZE, key->bytes)) {
        *result = key;
        return TL_OK;
    }
    key_release(key);
    return openssl_failure(TL_ERR_UNSUPPORTED, "cannot set up TLS 1.3");
}

/* ---- Links ---- */

static void link_close(tl_tls_link *link)
{
    SSL_free(link->ssl);
    free(link);
}

static tl_status link_open(const tl_tls_key *key, const char *purpose, int socket, bool dialled,
                           tl_tls_link **result)
{
    tl_tls_link *link = malloc(sizeof *link);
    if (!link)
        return FAIL_NO_MEMORY("a TLS link");
    *link = (tl_tls_link){SSL_new(key->context), key, purpose, socket};
    BIO *bio = link->ssl && SSL_set_app_data(link->ssl, link) ? BIO_new(key->socket_method) : NULL;
    if (!bio) {
        link_close(link);
        return openssl_failure(TL_ERR_NO_MEMORY, "cannot make a TLS link");
    }
    BIO_set_data(bio, link);
    BIO_set_init(bio, 1);
    SSL_set_bio(link->ssl, bio, bio);
    if (dialled) {
        SSL_set_verify(link->ssl, SSL_VERIFY_PEER,
                       NULL); /* no authority, so no certificate passes */
        SSL_set_connect_state(link->ssl);
    } else {
        SSL_set_accept_state(link->ssl);
    }
    *result = link;
    return TL_OK;
}

/* The status of an OpenSSL call that did not finish: TL_PENDING and what to poll for, or an
 * error. */
static tl_status explain(tl_tls_link *link, int result, short *awaited)
{
    int error = SSL_get_error(link->ssl, result);
    if (error == SSL_ERROR_WANT_READ || error == SSL_ERROR_WANT_WRITE) {
        *awaited = error == SSL_ERROR_WANT_READ ? POLLIN : POLLOUT;
        return TL_PENDING;
    }
    if (link->is_lost || error == SSL_ERROR_ZERO_RETURN) {
        ERR_clear_error();
        return FAIL(TL_ERR_DISCONNECTED, "the connection was closed");
    }
    return openssl_failure(TL_ERR_PROTOCOL, "the encrypted stream is damaged");
}

static tl_status link_handshake(tl_tls_link *link, short *awaited)
{
    ERR_clear_error();
    int result = SSL_do_handshake(link->ssl);
    if (result == 1 && SSL_session_reused(link->ssl))
        return TL_OK;
    if (result == 1 || (SSL_get_error(link->ssl, result) == SSL_ERROR_SSL && !link->is_lost))
        return openssl_failure(TL_ERR_DENIED, "the two ends do not have the same secret");
    return explain(link, result, awaited);
}

static tl_status link_send(tl_tls_link *link, tl_vector *from, short *awaited)
{
    ERR_clear_error();
    for (size_t sent; from->bytes; vector_consume(from, sent)) {
        link->has_more = from->bytes > SSL3_RT_MAX_PLAIN_LENGTH;
        if (!SSL_write_ex(link->ssl, from->next->iov_base, from->next->iov_len, &sent))
            return explain(link, 0, awaited);
    }
    return TL_OK;
}

static tl_status link_receive(tl_tls_link *link, tl_vector *into, short *awaited)
{
    ERR_clear_error();
    for (size_t got; into->bytes; vector_consume(into, got)) {
        if (!SSL_read_ex(link->ssl, into->next->iov_base, into->next->iov_len, &got))
            return explain(link, 0, awaited);
    }
    return TL_OK;
}

static const char *library_version(void)
{
    return OpenSSL_version(OPENSSL_VERSION);
}

TL_PLUGIN_EXPORT const tl_tls tl_tls_plugin = {
    .plugin = {sizeof(tl_tls), tl_last_error},
    .library_version = library_version,
    .key_create = key_create,
    .key_release = key_release,
    .open = link_open,
    .close = link_close,
    .handshake = link_handshake,
    .send = link_send,
    .receive = link_receive,
};
