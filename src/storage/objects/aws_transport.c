/* The transport itself stands for the provider's connection manager, connection and stream. Each
 * request is made, and blocks, on whichever thread activates it: the fetch's or the event loop's.
 */
#include "aws_transport.h"

#include "aws_library.h"
#include "platform/fd.h"
#include "platform/system.h"

#include <aws/auth/private/credentials_utils.h>
#include <aws/common/clock.h>
#include <aws/http/request_response.h>
#include <aws/io/event_loop.h>
#include <aws/io/host_resolver.h>
#include <aws/io/stream.h>
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static struct aws_http_connection_manager *
new_manager(struct aws_allocator *allocator,
            const struct aws_http_connection_manager_options *options)
{
    struct aws_transport *transport =
        CONTAINER_OF(options->bootstrap, struct aws_transport, bootstrap);
    transport->on_shutdown = options->shutdown_complete_callback;
    transport->shutdown_context = options->shutdown_complete_user_data;
    return (void *)transport;
}

static void release_manager(struct aws_http_connection_manager *manager)
{
    struct aws_transport *transport = (void *)manager;
    if (transport->on_shutdown)
        transport->on_shutdown(transport->shutdown_context);
}

static void acquire_connection(struct aws_http_connection_manager *manager,
                               aws_http_connection_manager_on_connection_setup_fn *callback,
                               void *context)
{
    callback((void *)manager, AWS_ERROR_SUCCESS, context);
}

static int release_connection(struct aws_http_connection_manager *manager,
                              struct aws_http_connection *connection)
{
    return AWS_OP_SUCCESS;
}

/* Every provider activates the stream while `options` are still on its stack. */
static struct aws_http_stream *make_request(struct aws_http_connection *connection,
                                            const struct aws_http_make_request_options *options)
{
    ((struct aws_transport *)connection)->request = options;
    return (void *)connection;
}

static bool is_set_by_libcurl(struct aws_byte_cursor name)
{
    static const char *const names[] = {"host", "content-length", "connection", "user-agent",
                                        "accept"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        if (aws_byte_cursor_eq_c_str_ignore_case(&name, names[i]))
            return true;
    }
    return false;
}

static tl_status copy_text(struct aws_byte_cursor cursor, char **text)
{
    struct string copy = {0};
    string_add(&copy, PRInSTR, AWS_BYTE_CURSOR_PRI(cursor));
    tl_status status = copy.is_broken ? FAIL_NO_MEMORY("a request")
                                      : text_default(text, copy.data, "a token or a credential");
    string_free(&copy);
    return status;
}

static void read_body(const struct aws_http_message *message, struct string *body)
{
    struct aws_input_stream *stream = aws_http_message_get_body_stream(message);
    char space[4 * KIB];
    for (bool has_more = stream; has_more;) {
        struct aws_byte_buf buffer = aws_byte_buf_from_empty_array(space, sizeof space);
        has_more = !aws_input_stream_read(stream, &buffer) && buffer.len;
        string_add(body, "%.*s", (int)buffer.len, space);
    }
    explicit_bzero(space, sizeof space);
}

static tl_status send_message(struct aws_transport *transport,
                              const struct aws_http_message *message)
{
    char *texts[2 + 2 * MAX_ISSUER_HEADERS] = {0}, **next = texts + 2;
    struct aws_byte_cursor method = {0}, target = {0};
    aws_http_message_get_request_method(message, &method);
    aws_http_message_get_request_path(message, &target);
    tl_status status = copy_text(method, &texts[0]) ?: copy_text(target, &texts[1]);
    struct string body = {0};
    read_body(message, &body);
    struct issuer_request request = {texts[0], texts[1], .body = body.data,
                                     .signing = transport->signing};
    struct aws_http_header header;
    for (size_t i = 0, count = 0; !status && count < MAX_ISSUER_HEADERS; i++) {
        if (aws_http_message_get_header(message, &header, i))
            break;
        if (is_set_by_libcurl(header.name))
            continue;
        status = copy_text(header.name, &next[0]) ?: copy_text(header.value, &next[1]);
        request.headers[count++] = (struct field){next[0], next[1] ?: ""};
        next += 2;
    }
    if (!status)
        status = body.is_broken
                     ? FAIL_NO_MEMORY("a request")
                     : issuer_ask(transport->issuer, transport->fetch, &request, &transport->reply);
    string_free(&body);
    for (size_t i = 0; i < COUNT_OF(texts); i++)
        text_wipe(texts[i]);
    return status;
}

static int activate_stream(struct aws_http_stream *stream)
{
    struct aws_transport *transport = (void *)stream;
    struct aws_http_make_request_options options = *transport->request;
    /* Without an answer to its request for a token, the instance's provider would dial again. */
    if (!transport->reply.is_unreached) {
        transport->status = send_message(transport, options.request);
        snprintf(transport->failure, sizeof transport->failure, "%s", tl_last_error());
    }
    if (options.on_response_headers)
        options.on_response_headers(stream, AWS_HTTP_HEADER_BLOCK_MAIN, NULL, 0, options.user_data);
    struct aws_byte_cursor body = cursor_of(transport->reply.body.data);
    bool is_taken =
        transport->status || !options.on_response_body(stream, &body, options.user_data);
    options.on_complete(stream, is_taken ? AWS_ERROR_SUCCESS : AWS_ERROR_SHORT_BUFFER,
                        options.user_data);
    return AWS_OP_SUCCESS;
}

static struct aws_http_connection *get_connection(const struct aws_http_stream *stream)
{
    return (void *)stream;
}

/* issuer_ask() has made every attempt that is worth making, and no provider repeats after a 403. */
static int get_status(const struct aws_http_stream *stream, int *status)
{
    *status = ((const struct aws_transport *)stream)->status ? 403 : 200;
    return AWS_OP_SUCCESS;
}

static void release_stream(struct aws_http_stream *stream)
{
}

static void close_connection(struct aws_http_connection *connection)
{
}

struct aws_auth_http_system_vtable aws_transport_functions = {
    .aws_http_connection_manager_new = new_manager,
    .aws_http_connection_manager_release = release_manager,
    .aws_http_connection_manager_acquire_connection = acquire_connection,
    .aws_http_connection_manager_release_connection = release_connection,
    .aws_http_connection_make_request = make_request,
    .aws_http_stream_activate = activate_stream,
    .aws_http_stream_get_connection = get_connection,
    .aws_http_stream_get_incoming_response_status = get_status,
    .aws_http_stream_release = release_stream,
    .aws_http_connection_close = close_connection,
    .aws_high_res_clock_get_ticks = aws_high_res_clock_get_ticks,
};

static void raise_flag(struct aws_transport *transport, bool *flag)
{
    pthread_mutex_lock(&transport->lock);
    *flag = true;
    pthread_cond_signal(&transport->changed);
    pthread_mutex_unlock(&transport->lock);
}

static void await_flag(struct aws_transport *transport, const bool *flag)
{
    pthread_mutex_lock(&transport->lock);
    while (!*flag)
        condition_wait(&transport->changed, &transport->lock, NEVER);
    pthread_mutex_unlock(&transport->lock);
}

static void on_loop_stopped(void *context)
{
    struct aws_transport *transport = context;
    raise_flag(transport, &transport->is_loop_stopped);
}

static bool is_of_kind(int fd, const char *kind)
{
    char path[32], target[32] = "";
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    return readlink(path, target, sizeof target - 1) > 0 && !strcmp(target, kind);
}

/* The providers schedule their attempts on an event loop. aws-c-io does not say which descriptors
 * that loop opened, so their numbers are forecast and then checked. */
static tl_status start_loop(struct aws_transport *transport)
{
    static const char *const kinds[] = {"anon_inode:[eventpoll]", "anon_inode:[eventfd]",
                                        "anon_inode:[timerfd]"};
    struct aws_allocator *allocator = aws_default_allocator();
    struct aws_shutdown_callback_options on_stop = {on_loop_stopped, transport};
    struct aws_event_loop_group_options options = {.loop_count = 1, .shutdown_options = &on_stop};
    int *fds = transport->loop_fds;
    fd_delay_forks();
    bool has_room = fd_forecast(fds, COUNT_OF(kinds)) == COUNT_OF(kinds);
    struct aws_event_loop_group *loops =
        has_room ? aws_event_loop_group_new(allocator, &options) : NULL;
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        if (!loops || !is_of_kind(fds[i], kinds[i]) || !fd_adopt(fds[i]))
            fds[i] = -1;
        else
            fcntl(fds[i], F_SETFD, FD_CLOEXEC); /* which the epoll set lacks */
    }
    fd_allow_forks();
    if (!loops)
        return FAIL(TL_ERR_SYSTEM, "cannot get credentials: %s",
                    fd_is_scarce() ? FD_SHORTAGE : aws_error_str(aws_last_error()));
    transport->bootstrap.event_loop_group = loops;
    /* The container's provider checks by it that a URL without TLS stays on the host. */
    transport->bootstrap.host_resolver = aws_host_resolver_new_default(
        allocator, &(struct aws_host_resolver_default_options){1, loops});
    transport->bootstrap.host_resolver_config = aws_host_resolver_init_default_resolution_config();
    return TL_OK;
}

static void keep_object(void *object)
{
}

tl_status aws_transport_open(struct aws_transport *transport, struct fetch *fetch,
                             const struct issuer *issuer, const struct aws_signing *signing)
{
    *transport = (struct aws_transport){.fetch = fetch, .issuer = issuer, .signing = signing};
    transport->bootstrap.allocator = transport->tls.alloc = aws_default_allocator();
    aws_ref_count_init(&transport->bootstrap.ref_count, transport, keep_object);
    aws_ref_count_init(&transport->tls.ref_count, transport, keep_object);
    pthread_mutex_init(&transport->lock, NULL);
    condition_init(&transport->changed);
    tl_status status = issuer ? start_loop(transport) : TL_OK;
    if (status)
        aws_transport_close(transport);
    return status;
}

/* A provider holds the loop until it has made its last use of the transport. */
void aws_transport_close(struct aws_transport *transport)
{
    if (transport->bootstrap.event_loop_group) {
        aws_host_resolver_release(transport->bootstrap.host_resolver);
        fd_delay_forks();
        for (size_t i = 0; i < COUNT_OF(transport->loop_fds); i++)
            fd_disown(transport->loop_fds[i]);
        aws_event_loop_group_release(transport->bootstrap.event_loop_group);
        await_flag(transport, &transport->is_loop_stopped);
        fd_allow_forks();
    }
    string_free(&transport->reply.body);
    pthread_cond_destroy(&transport->changed);
    pthread_mutex_destroy(&transport->lock);
}

static void on_answer(struct aws_credentials *answer, int error, void *context)
{
    struct aws_transport *transport = context;
    if (answer)
        aws_credentials_acquire(answer);
    transport->answer = answer;
    transport->error = error;
    raise_flag(transport, &transport->is_answered);
}

static tl_status convert(const struct aws_credentials *answer, struct credential **credential)
{
    char *texts[3] = {0};
    tl_status status = copy_text(aws_credentials_get_access_key_id(answer), &texts[0])
                           ?: copy_text(aws_credentials_get_secret_access_key(answer), &texts[1])
                           ?: copy_text(aws_credentials_get_session_token(answer), &texts[2]);
    if (!status && !(texts[0] && texts[1]))
        status = FAIL(TL_ERR_DENIED, "cannot get credentials: a key in the answer is blank");
    if (!status)
        status = credential_new(texts[0], texts[1], texts[2], "a credential", credential);
    uint64_t expiry = aws_credentials_get_expiration_timepoint_seconds(answer);
    if (!status && expiry <= INT64_MAX)
        (*credential)->expiry = (time_t)MAX(expiry, 1);
    for (size_t i = 0; i < COUNT_OF(texts); i++)
        text_wipe(texts[i]);
    return status;
}

tl_status aws_transport_run(struct aws_transport *transport,
                            struct aws_credentials_provider *provider,
                            struct credential **credential)
{
    if (provider && !aws_credentials_provider_get_credentials(provider, on_answer, transport))
        await_flag(transport, &transport->is_answered);
    else
        transport->error = aws_last_error();
    aws_credentials_provider_release(provider);
    if (transport->answer) {
        tl_status status = convert(transport->answer, credential);
        aws_credentials_release(transport->answer);
        return status;
    }
    if (transport->status)
        return FAIL(transport->status, "%s", transport->failure);
    if (transport->reply.status)
        return FAIL(TL_ERR_DENIED, "the answer of %s at %s holds no credentials",
                    transport->issuer->name, string_text(&transport->issuer->address.host));
    return FAIL(TL_ERR_DENIED, "cannot get credentials: %s", aws_error_str(transport->error));
}
