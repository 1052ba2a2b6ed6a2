/* S3's checksums of bodies, by aws-checksums.
 *
 * A checksum goes in a header, and so takes a pass of its own before the upload. A trailer would
 * save that pass, but a server that does not know aws-chunked stores the framing in the object.
 */
#pragma once

#include "encoding.h"

#include <stddef.h>

#define CRC32C_HEADER "x-amz-checksum-crc32c"
#define CHECKSUM_TEXT_SIZE BASE64_SIZE(8)

enum checksum_kind { NO_CHECKSUM, CRC32C, CRC32, CRC64NVME };

struct checksum {
    enum checksum_kind kind;
    uint64_t value;
};

void checksum_update(struct checksum *checksum, const void *bytes, size_t size);
void checksum_format(const struct checksum *checksum, char text[CHECKSUM_TEXT_SIZE]);
/* The kind that a reply's header states for a whole body. A checksum of parts' checksums is none.
 */
enum checksum_kind checksum_kind_of(const char *header, const char *value);
