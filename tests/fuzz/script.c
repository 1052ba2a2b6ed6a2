#include "script.h"

#include <sys/socket.h>

static uint64_t read_word(struct reader *input, const uint64_t *words)
{
    uint8_t choice = read_u8(input);
    if (choice < 128)
        return choice < 64 ? choice : read_u16(input);
    if (choice < 224)
        return words[choice % SCRIPT_WORDS];
    return choice < 248 ? words[0] + read_u16(input) : read_u64(input);
}

static void read_body(struct reader *input, const uint64_t *words, struct raw_frame *frame)
{
    for (unsigned parts = read_u8(input) % 16; parts--;) {
        uint8_t choice = read_u8(input), *next = frame->body + frame->header.body_size;
        if (choice % 3 == 0) {
            uint64_t key = words[read_u8(input) % SCRIPT_WORDS], address = read_word(input, words);
            raw_add_piece(frame, (struct piece){key, address, frame->header.value});
            continue;
        }
        if (choice % 3 == 1) {
            write_u64(&next, read_word(input, words));
        } else {
            struct reader text = read_part(input, choice / 3);
            write_bytes(&next, text.next, text.left);
        }
        frame->header.body_size = (uint32_t)(next - frame->body);
    }
}

void send_script(struct raw_link *link, struct reader *input, const uint64_t words[SCRIPT_WORDS])
{
    static const uint8_t payload[UINT16_MAX];
    while (input->left) {
        uint8_t choice = read_u8(input);
        if (choice >= 240) {
            struct reader raw = read_part(input, read_u8(input));
            raw_send(link, raw.next, raw.left);
            continue;
        }
        struct raw_frame frame;
        frame.header = (struct frame){.type = choice % 16, .flags = read_u8(input)};
        frame.header.refusal = choice & 16 ? read_u8(input) : 0;
        frame.header.value = read_word(input, words);
        read_body(input, words, &frame);
        raw_send_frame(link, &frame);
        if (choice & 32)
            raw_send(link, payload, MIN(frame.header.value, sizeof payload));
    }
    shutdown(link->socket, SHUT_WR);
    assert_hung_up(link);
}
