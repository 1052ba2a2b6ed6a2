/* Text as the services want it: built up, escaped and hashed; and their replies. */
#pragma once

#include "platform/text.h"

#define DIGEST_SIZE 32
#define HEX_SIZE(bytes) (2 * (bytes) + 1)
#define BASE64_SIZE(bytes) (((bytes) + 2) / 3 * 4 + 1)

/* Returns from the calling function if the call fails. */
#define TRY(call)                 \
    do {                          \
        tl_status tried = (call); \
        if (tried)                \
            return tried;         \
    } while (0)

struct field {
    const char *name, *value;
};

/* A growing string, which begins as zeroes. After an allocation has failed it stays `is_broken`, so
 * one check will do. */
struct string {
    char *data;
    size_t length, capacity;
    bool is_broken;
};

PRINTF_LIKE(2) void string_add(struct string *string, const char *format, ...);
/* Percent-encodes all but RFC 3986's unreserved characters and those in `kept`. */
void string_add_escaped(struct string *string, const char *text, const char *kept);
/* Adds about the first `most` bytes of a file. Errors: TL_ERR_NOT_FOUND; TL_ERR_SYSTEM for a
 * shortage, which may pass; TL_ERR_DENIED for the rest. */
tl_status string_add_file(struct string *string, const char *path, size_t most);
const char *string_text(const struct string *string);
/* Wipes the text first, as it may hold a secret. */
void string_free(struct string *string);

void hex_encode(const uint8_t *bytes, size_t size, char *hex);
bool hmac_sha256(const void *key, size_t key_size, const char *text, uint8_t digest[DIGEST_SIZE]);

bool is_ascii(const char *text, size_t length);
/* True if the text has only ASCII letters, digits and characters of `others`. */
bool is_made_of(const char *text, const char *others);

/* Whether `xml` holds a whole element called `name`. Unless `capacity` is 0, `value` gets the text
 * of the first one, or "" if there is none or it is too long. Overwrites control characters in
 * `xml`. */
bool xml_find(char *xml, const char *name, char *value, size_t capacity);

/* Adds the string or the number that a JSON object has as `name`. False if it has none. */
bool json_find(const char *json, const char *name, struct string *value);
