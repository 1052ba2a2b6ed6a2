#include "discovery/listener/messages.h"

#include "platform/bytes.h"
#include "platform/error.h"

#define MAGIC "TWLM"
#define MAGIC_SIZE 4
#define PROTOCOL_VERSION 1

void greeting_encode(uint8_t bytes[GREETING_SIZE], const struct greeting *greeting)
{
    write_bytes(&bytes, MAGIC, MAGIC_SIZE);
    write_u16(&bytes, PROTOCOL_VERSION);
    write_u16(&bytes, greeting->has_secret);
    write_bytes(&bytes, greeting->unix_socket, SOCKET_ID_SIZE);
}

tl_status greeting_decode(const uint8_t *bytes, size_t size, struct greeting *greeting)
{
    if (memcmp(bytes, MAGIC, MIN(size, MAGIC_SIZE)) != 0)
        return FAIL(TL_ERR_PROTOCOL,
                    "another program answers there; check the port, and run Towline on both ends");
    if (size < GREETING_SIZE)
        return TL_OK;
    struct reader reader = {.next = bytes + MAGIC_SIZE, .left = size - MAGIC_SIZE};
    unsigned version = read_u16(&reader);
    if (version != PROTOCOL_VERSION)
        return FAIL(TL_ERR_PROTOCOL,
                    "the listener speaks version %u and this Towline version %d; run the same "
                    "version on both ends",
                    version, PROTOCOL_VERSION);
    greeting->has_secret = read_u16(&reader) != 0;
    read_bytes(&reader, greeting->unix_socket, SOCKET_ID_SIZE);
    return TL_OK;
}

void message_header_encode(uint8_t bytes[MESSAGE_HEADER_SIZE], const struct message_header *header)
{
    write_u16(&bytes, header->code);
    write_u32(&bytes, header->size);
    write_u16(&bytes, ntohs(header->dialled.sin6_port));
    write_bytes(&bytes, &header->dialled.sin6_addr, sizeof header->dialled.sin6_addr);
}

tl_status message_header_decode(const uint8_t bytes[MESSAGE_HEADER_SIZE],
                                struct message_header *header)
{
    struct reader reader = {.next = bytes, .left = MESSAGE_HEADER_SIZE};
    header->code = read_u16(&reader);
    header->size = read_u32(&reader);
    header->dialled.sin6_port = htons(read_u16(&reader));
    read_bytes(&reader, &header->dialled.sin6_addr, sizeof header->dialled.sin6_addr);
    if (header->size > MAX_CONTENT_SIZE)
        return FAIL(TL_ERR_PROTOCOL, "%u bytes are more than any metadata has", header->size);
    return TL_OK;
}
