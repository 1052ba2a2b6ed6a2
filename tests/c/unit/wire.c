/* The protocol's parsers, on sound input and on damaged input. */
#include "support/fixture.h"
#include "wire/frames.h"

static struct pieces original, decoded;

static void flip_bits(uint8_t *bytes, size_t size)
{
    for (uint64_t flips = 1 + random_below(3); flips; flips--)
        bytes[random_below(size)] ^= (uint8_t)(1U << random_below(8));
}

static size_t encode_random_pieces(uint8_t bytes[MAX_LIST_SIZE], size_t count)
{
    original.count = count;
    original.bytes = 0;
    for (size_t i = 0; i < count; i++) {
        original.at[i] = (struct piece){random_below(2), random_next(), 1 + random_below(2) * 9999};
        original.bytes += original.at[i].size;
    }
    uint8_t *next = bytes;
    pieces_encode(&next, &original);
    return (size_t)(next - bytes);
}

/* From a buffer of exactly that size, so that AddressSanitizer sees any read past it. */
static bool decode(const uint8_t *bytes, size_t size, uint64_t total)
{
    uint8_t *copy = memcpy(allocate(size), bytes, size);
    bool is_sound = pieces_decode(&(struct reader){.next = copy, .left = size}, total, &decoded);
    free(copy);
    return is_sound;
}

TEST(pieces_come_back_whole_or_not_at_all)
{
    static const size_t counts[] = {0, 1, 2, 17, MAX_PIECES};
    uint8_t bytes[MAX_LIST_SIZE];
    for (size_t i = 0; i < COUNT_OF(counts); i++) {
        size_t size = encode_random_pieces(bytes, counts[i]);
        require(decode(bytes, size, original.bytes));
        assert_int_equal(decoded.count, counts[i]);
        assert_same_bytes(decoded.at, original.at, counts[i] * sizeof *decoded.at);
        require(!decode(bytes, size, original.bytes + 1));
        for (size_t cut = 0; cut < size; cut += 1 + cut / 100)
            require(!decode(bytes, cut, original.bytes));
    }
}

TEST(the_longest_list_fits_its_buffer)
{
    uint8_t bytes[2 * MAX_LIST_SIZE], *next = bytes;
    original.count = MAX_PIECES;
    for (size_t i = 0; i < MAX_PIECES; i++)
        original.at[i] = (struct piece){i, i, 1};
    pieces_encode(&next, &original);
    assert_int_equal(next - bytes, MAX_LIST_SIZE);
}

TEST(damaged_pieces_are_refused_or_still_add_up)
{
    uint8_t bytes[MAX_LIST_SIZE];
    for (int round = 0; round < ROUNDS(50000, 10000); round++) {
        size_t size = encode_random_pieces(bytes, 1 + random_below(12));
        flip_bits(bytes, size);
        if (!decode(bytes, size, original.bytes))
            continue;
        require(decoded.count <= MAX_PIECES);
        uint64_t total = 0;
        for (size_t i = 0; i < decoded.count; total += decoded.at[i++].size)
            require(decoded.at[i].size > 0);
        assert_int_equal(total, original.bytes);
    }
}

TEST(a_header_is_little_endian_and_bounded)
{
    static const uint8_t expected[HEADER_SIZE] = {2, 1, 3, 0, 4, 1, 0, 0, 1, 2, 3, 4, 5, 6, 7, 8};
    struct frame frame = {FRAME_WRITE, FRAME_BULK, REFUSAL_READ_ONLY, 0x104, 0x0807060504030201};
    uint8_t bytes[HEADER_SIZE], again[HEADER_SIZE];
    frame_encode(bytes, &frame);
    assert_same_bytes(bytes, expected, HEADER_SIZE);
    for (int round = 0; round < 10000; round++) {
        memcpy(bytes, expected, sizeof bytes);
        flip_bits(bytes, sizeof bytes);
        if (!frame_decode(bytes, &frame))
            continue;
        require(frame.body_size <= MAX_BODY_SIZE && frame.refusal < REFUSAL_ABANDONED);
        frame_encode(again, &frame);
        assert_same_bytes(again, bytes, HEADER_SIZE);
    }
}

TEST(a_hello_comes_back_and_a_damaged_one_stays_in_bounds)
{
    struct hello hello = {.attempt = UINT64_MAX, .lane = MAX_LANES - 1}, back;
    memset(hello.name, 'n', TL_MAX_NAME);
    fill_pattern(hello.client_token, sizeof hello.client_token, 1);
    uint8_t bytes[HELLO_SIZE];
    hello_encode(bytes, &hello);
    require(hello_decode(bytes, &back) && back.attempt == hello.attempt && back.lane == hello.lane);
    require(token_equal(back.client_token, hello.client_token));
    assert_string_equal(back.name, hello.name);
    for (int round = 0; round < 10000; round++) {
        hello_encode(bytes, &hello);
        flip_bits(bytes, 70);
        if (hello_decode(bytes, &back))
            require(back.lane < MAX_LANES && *back.name && strlen(back.name) <= TL_MAX_NAME);
    }
}

TEST(a_welcome_of_another_version_or_kind_is_refused)
{
    uint8_t bytes[WELCOME_SIZE];
    struct welcome welcome = {ANSWER_FULL}, back;
    welcome_encode(bytes, &welcome);
    require(welcome_decode(bytes, &back) && back.answer == ANSWER_FULL);
    for (size_t i = 0; i < WELCOME_SIZE - TOKEN_SIZE - sizeof back.lost_queued; i++) {
        bytes[i] ^= 0x40;
        require(!welcome_decode(bytes, &back));
        bytes[i] ^= 0x40;
    }
}

TEST(every_bit_of_a_token_counts)
{
    const uint8_t token[TOKEN_SIZE] = {0};
    for (unsigned bit = 0; bit < 8 * TOKEN_SIZE; bit++) {
        uint8_t other[TOKEN_SIZE] = {0};
        other[bit / 8] = (uint8_t)(1U << bit % 8);
        require(!token_equal(token, other));
    }
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        CASE(pieces_come_back_whole_or_not_at_all),
        CASE(the_longest_list_fits_its_buffer),
        CASE(damaged_pieces_are_refused_or_still_add_up),
        CASE(a_header_is_little_endian_and_bounded),
        CASE(a_hello_comes_back_and_a_damaged_one_stays_in_bounds),
        CASE(a_welcome_of_another_version_or_kind_is_refused),
        CASE(every_bit_of_a_token_counts),
    };
    return RUN_SUITE(tests, "shm");
}
