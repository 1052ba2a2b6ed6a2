/* What every user of AWS's C libraries needs. Those libraries abort when they run out of memory. */
#pragma once

#include <aws/common/byte_buf.h>

/* Initialises the libraries, once for the process. It starts no thread and opens no descriptor. */
void aws_library_init(void);

/* Accepts NULL. */
static inline struct aws_byte_cursor cursor_of(const char *text)
{
    return aws_byte_cursor_from_c_str(text ?: "");
}
