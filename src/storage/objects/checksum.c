#include "checksum.h"

#include <aws/checksums/crc.h>
#include <endian.h>
#include <openssl/evp.h>
#include <string.h>
#include <strings.h>

static const struct {
    const char *header;
    int size;
} kinds[] = {[CRC32C] = {CRC32C_HEADER, 4},
             [CRC32] = {"x-amz-checksum-crc32", 4},
             [CRC64NVME] = {"x-amz-checksum-crc64nvme", 8}};

void checksum_update(struct checksum *checksum, const void *bytes, size_t size)
{
    if (checksum->kind == CRC32C)
        checksum->value = aws_checksums_crc32c_ex(bytes, size, (uint32_t)checksum->value);
    else if (checksum->kind == CRC32)
        checksum->value = aws_checksums_crc32_ex(bytes, size, (uint32_t)checksum->value);
    else if (checksum->kind == CRC64NVME)
        checksum->value = aws_checksums_crc64nvme_ex(bytes, size, checksum->value);
}

void checksum_format(const struct checksum *checksum, char text[CHECKSUM_TEXT_SIZE])
{
    uint64_t big_endian = htobe64(checksum->value);
    int size = kinds[checksum->kind].size;
    EVP_EncodeBlock((uint8_t *)text, (const uint8_t *)(&big_endian + 1) - size, size);
}

enum checksum_kind checksum_kind_of(const char *header, const char *value)
{
    for (enum checksum_kind kind = CRC32C; kind <= CRC64NVME; kind++) {
        if (!strcasecmp(header, kinds[kind].header) && is_made_of(value, "+/=") &&
            (int)strlen(value) + 1 == BASE64_SIZE(kinds[kind].size))
            return kind;
    }
    return NO_CHECKSUM;
}
