#include "aws_library.h"

#include "platform/system.h"

#include <aws/auth/auth.h>
#include <aws/checksums/checksums.h>
#include <aws/common/device_random.h>
#include <aws/common/private/thread_shared.h>
#include <aws/io/tls_channel_handler.h>
#include <pthread.h>

/* An aws-c-io without TLS leaves this to its user. aws-c-http needs the symbol, but calls it only
 * on a connection of its own, and it never has one. */
struct aws_byte_buf aws_tls_handler_protocol(struct aws_channel_handler *handler)
{
    return (struct aws_byte_buf){0};
}

/* These two take the place of aws-c-common's, which keep /dev/urandom open for good, and abort if
 * the process has no descriptor left for it. */
int aws_device_random_buffer_append(struct aws_byte_buf *output, size_t size)
{
    if (size > output->capacity - output->len)
        return aws_raise_error(AWS_ERROR_SHORT_BUFFER);
    if (system_random(output->buffer + output->len, size))
        return aws_raise_error(AWS_ERROR_RANDOM_GEN_FAILED);
    output->len += size;
    return AWS_OP_SUCCESS;
}

int aws_device_random_buffer(struct aws_byte_buf *output)
{
    return aws_device_random_buffer_append(output, output->capacity - output->len);
}

static void init_once(void)
{
    aws_auth_library_init(aws_default_allocator());
    aws_checksums_library_init(aws_default_allocator());
    /* Each of aws-c-common's threads joins the one that ended before it, which a child lacks. */
    pthread_atfork(NULL, NULL, aws_thread_initialize_thread_management);
}

void aws_library_init(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, init_once);
}
