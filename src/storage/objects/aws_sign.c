#include "aws_sign.h"

#include "aws_library.h"

#include <aws/auth/credentials.h>
#include <aws/auth/signable.h>
#include <aws/auth/signing.h>
#include <aws/auth/signing_result.h>
#include <aws/http/request_response.h>
#include <aws/io/stream.h>

struct outcome {
    struct aws_http_message *message;
    bool is_signed;
};

static void add_header(struct aws_http_message *message, const char *name, const char *value)
{
    aws_http_message_add_header(message,
                                (struct aws_http_header){cursor_of(name), cursor_of(value)});
}

static void on_signed(struct aws_signing_result *result, int error, void *context)
{
    struct outcome *outcome = context;
    outcome->is_signed = !error && !aws_apply_signing_result_to_http_request(
                                       outcome->message, aws_default_allocator(), result);
}

/* With a credential in hand, aws-c-auth signs before it returns. */
static bool sign_message(const struct aws_signing *signing, time_t now, bool has_unsigned_body,
                         struct aws_http_message *message)
{
    struct aws_allocator *allocator = aws_default_allocator();
    const struct credential *credential = signing->credential;
    if (credential->is_session)
        add_header(message, "x-amz-s3session-token", credential->token);
    struct aws_credentials *keys = aws_credentials_new(
        allocator, cursor_of(credential->identity), cursor_of(credential->secret),
        cursor_of(credential->is_session ? NULL : credential->token), UINT64_MAX);
    struct aws_signing_config_aws config = {.config_type = AWS_SIGNING_CONFIG_AWS,
                                            .algorithm = signing->is_multi_region
                                                             ? AWS_SIGNING_ALGORITHM_V4_ASYMMETRIC
                                                             : AWS_SIGNING_ALGORITHM_V4,
                                            .signature_type = AWS_ST_HTTP_REQUEST_HEADERS,
                                            .region = cursor_of(signing->region),
                                            .service = cursor_of(signing->service),
                                            .signed_body_header = AWS_SBHT_X_AMZ_CONTENT_SHA256,
                                            .credentials = keys};
    if (has_unsigned_body)
        config.signed_body_value = g_aws_signed_body_value_unsigned_payload;
    else if (!aws_http_message_get_body_stream(message))
        config.signed_body_value = g_aws_signed_body_value_empty_sha256;
    aws_date_time_init_epoch_secs(&config.date, (double)now);
    struct outcome outcome = {message};
    struct aws_signable *signable = aws_signable_new_http_request(allocator, message);
    if (keys && signable)
        aws_sign_request_aws(allocator, signable, (struct aws_signing_config_base *)&config,
                             on_signed, &outcome);
    aws_signable_destroy(signable);
    aws_credentials_release(keys);
    return outcome.is_signed;
}

bool aws_sign(const struct aws_signing *signing, time_t now, const struct aws_request *request,
              struct curl_slist **list)
{
    struct aws_allocator *allocator = aws_default_allocator();
    struct aws_http_message *message = aws_http_message_new_request(allocator);
    aws_http_message_set_request_method(message, cursor_of(request->method));
    aws_http_message_set_request_path(message, cursor_of(request->target));
    add_header(message, "host", request->host);
    for (size_t i = 0; i < request->header_count; i++) {
        if (request->headers[i].value)
            add_header(message, request->headers[i].name, request->headers[i].value);
    }
    if (request->body) {
        struct aws_byte_cursor body = cursor_of(request->body);
        struct aws_input_stream *stream = aws_input_stream_new_from_cursor(allocator, &body);
        aws_http_message_set_body_stream(message, stream);
        aws_input_stream_release(stream);
    }
    bool is_done = credential_is_anonymous(signing->credential) ||
                   sign_message(signing, now, request->has_unsigned_body, message);
    /* The caller sends the first header, which is the host. */
    for (size_t i = 1; is_done && i < aws_http_message_get_header_count(message); i++) {
        struct aws_http_header header;
        is_done = !aws_http_message_get_header(message, &header, i) &&
                  http_add_header(list, PRInSTR ": " PRInSTR, AWS_BYTE_CURSOR_PRI(header.name),
                                  AWS_BYTE_CURSOR_PRI(header.value));
    }
    aws_http_message_release(message);
    return is_done;
}
