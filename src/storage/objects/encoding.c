/* Nothing here depends on the program's locale. */
#include "encoding.h"

#include "platform/fd.h"
#include "platform/util.h"

#include <fcntl.h>
#include <openssl/crypto.h>
#include <openssl/hmac.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static bool reserve(struct string *string, size_t extra)
{
    size_t needed = string->length + extra + 1;
    if (!string->is_broken && needed > string->capacity) {
        size_t capacity = MAX(2 * needed, 512);
        char *data = OPENSSL_clear_realloc(string->data, string->capacity, capacity);
        string->is_broken = !data;
        if (data) {
            string->data = data;
            string->capacity = capacity;
        }
    }
    return !string->is_broken;
}

void string_add(struct string *string, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    size_t length = (size_t)vsnprintf(NULL, 0, format, arguments);
    va_end(arguments);
    if (!reserve(string, length))
        return;
    va_start(arguments, format);
    vsnprintf(string->data + string->length, length + 1, format, arguments);
    va_end(arguments);
    string->length += length;
}

static bool is_letter_digit_or(char c, const char *others)
{
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') ||
           strchr(others, c);
}

void string_add_escaped(struct string *string, const char *text, const char *kept)
{
    if (!reserve(string, 3 * strlen(text)))
        return;
    char *end = string->data + string->length;
    for (; *text; text++) {
        if (is_letter_digit_or(*text, "-._~") || strchr(kept, *text))
            *end++ = *text;
        else
            end += snprintf(end, 4, "%%%02X", (unsigned char)*text);
    }
    *end = '\0';
    string->length = (size_t)(end - string->data);
}

tl_status string_add_file(struct string *string, const char *path, size_t most)
{
    int fd = FD_OPEN_BLOCKING(open(path, O_RDONLY | O_CLOEXEC));
    char buffer[4 * KIB];
    ssize_t size = -1;
    for (size_t total = 0; fd >= 0 && total < most; total += (size_t)size) {
        if ((size = read(fd, buffer, sizeof buffer)) <= 0)
            break;
        string_add(string, "%.*s", (int)size, buffer);
    }
    explicit_bzero(buffer, sizeof buffer);
    fd_close(&fd);
    if (size >= 0)
        return string->is_broken ? FAIL_NO_MEMORY("a file's text") : TL_OK;
    tl_status status = errno == ENOENT || errno == ENOTDIR        ? TL_ERR_NOT_FOUND
                       : fd_is_shortage(errno) || errno == ENOMEM ? TL_ERR_SYSTEM
                                                                  : TL_ERR_DENIED;
    return FAIL(status, "cannot read '%s': %m", path);
}

const char *string_text(const struct string *string)
{
    return string->data ? string->data : "";
}

void string_free(struct string *string)
{
    OPENSSL_clear_free(string->data, string->length);
    *string = (struct string){0};
}

void hex_encode(const uint8_t *bytes, size_t size, char *hex)
{
    for (size_t i = 0; i < size; i++) {
        *hex++ = "0123456789abcdef"[bytes[i] >> 4];
        *hex++ = "0123456789abcdef"[bytes[i] & 15];
    }
    *hex = '\0';
}

bool hmac_sha256(const void *key, size_t key_size, const char *text, uint8_t digest[DIGEST_SIZE])
{
    return HMAC(EVP_sha256(), key, (int)key_size, (const uint8_t *)text, strlen(text), digest,
                NULL);
}

bool is_ascii(const char *text, size_t length)
{
    while (length && (unsigned char)text[length - 1] < 0x80)
        length--;
    return !length;
}

bool is_made_of(const char *text, const char *others)
{
    while (*text && is_letter_digit_or(*text, others))
        text++;
    return !*text;
}
