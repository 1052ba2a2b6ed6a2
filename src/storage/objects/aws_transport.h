/* Runs one of aws-c-auth's providers, with its HTTP requests on libcurl.
 *
 * On their own, the providers would need a second TLS library, ignore ca_bundle, leave sockets to
 * forked children, and reach STS and SSO only by TLS on port 443, so never MinIO's STS.
 */
#pragma once

#include "issuer.h"

#include <aws/auth/credentials.h>
#include <aws/io/channel_bootstrap.h>
#include <aws/io/tls_channel_handler.h>

/* A provider's options take `bootstrap`, `tls` and aws_transport_functions. */
struct aws_transport {
    struct aws_client_bootstrap bootstrap;
    struct aws_tls_ctx tls; /* the providers demand one, and only count its references */

    struct fetch *fetch;
    const struct issuer *issuer;       /* takes every request, whatever host the provider names */
    const struct aws_signing *signing; /* or NULL */
    struct issuer_reply reply;         /* the last one */
    tl_status status;                  /* of the last request */
    char failure[TL_MAX_MESSAGE + 1];

    void (*on_shutdown)(void *context); /* the provider's */
    void *shutdown_context;
    const struct aws_http_make_request_options *request;
    int loop_fds[3];

    pthread_mutex_t lock;
    pthread_cond_t changed;
    bool is_answered, is_loop_stopped;
    struct aws_credentials *answer;
    int error;
};

extern struct aws_auth_http_system_vtable aws_transport_functions;

/* Without an issuer, the provider must make no request. Close the transport if this succeeds. */
tl_status aws_transport_open(struct aws_transport *transport, struct fetch *fetch,
                             const struct issuer *issuer, const struct aws_signing *signing);
void aws_transport_close(struct aws_transport *transport);

/* Asks the provider, which is NULL if it could not be made, and releases it. */
tl_status aws_transport_run(struct aws_transport *transport,
                            struct aws_credentials_provider *provider,
                            struct credential **credential);
