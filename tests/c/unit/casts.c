/* The casts, against the formats' definitions. tests/python/test_weights_torch.py compares them
 * with torch, NaNs included. */
#include "support/fixture.h"
#include "weights/cast.h"

#define HALVES 65536

static const struct format {
    tl_dtype dtype;
    int fraction_bits, bias;
} formats[] = {{TL_DTYPE_BFLOAT16, 7, 127}, {TL_DTYPE_FLOAT16, 10, 15}};

static uint16_t infinity_of(const struct format *format)
{
    return (uint16_t)(0x7fff >> format->fraction_bits << format->fraction_bits);
}

/* Of a code without its sign. Infinity stands for the next power of two, as it does in rounding. */
static double value_of(const struct format *format, unsigned code)
{
    int exponent = (int)(code >> format->fraction_bits);
    double value =
        code % (1u << format->fraction_bits) + (exponent ? 1u << format->fraction_bits : 0);
    for (int power = MAX(exponent, 1) - format->bias - format->fraction_bits; power;)
        value *= power < 0 ? (power++, 0.5) : (power--, 2);
    return value;
}

static uint16_t narrowed(const struct format *format, uint32_t bits)
{
    /* In a long row, so that the vectorised loop does it, and off any alignment. */
    enum { LENGTH = 67 };
    uint8_t from[1 + 4 * LENGTH], to[1 + 2 * LENGTH];
    for (size_t i = 0; i < LENGTH; i++)
        memcpy(from + 1 + 4 * i, &bits, 4);
    cast_between(format->dtype, TL_DTYPE_FLOAT32)(to + 1, from + 1, LENGTH);
    assert_same_bytes(to + 1, to + sizeof to - 2, 2);
    return (uint16_t)(to[1] | to[2] << 8);
}

static uint32_t bits_of(double value)
{
    uint32_t bits;
    memcpy(&bits, &(float){(float)value}, sizeof bits);
    return bits;
}

TEST(narrowing_goes_to_the_nearest_and_ties_to_even)
{
    for (const struct format *format = formats; format < formats + COUNT_OF(formats); format++) {
        for (unsigned code = 0; code < infinity_of(format); code += ROUNDS(1, 13)) {
            uint32_t tie = bits_of((value_of(format, code) + value_of(format, code + 1)) / 2);
            assert_int_equal(narrowed(format, bits_of(value_of(format, code))), code);
            assert_int_equal(narrowed(format, tie - 1), code);
            assert_int_equal(narrowed(format, tie), code + code % 2);
            assert_int_equal(narrowed(format, (tie + 1) | 1u << 31), (code + 1) | 0x8000);
        }
        assert_int_equal(narrowed(format, 0x7f7fffff), infinity_of(format));
        assert_int_equal(narrowed(format, 0x7f800000), infinity_of(format));
        require((narrowed(format, 0x7f800001) & 0x7fff) > infinity_of(format));
    }
}

TEST(widening_is_exact_and_casts_between_halves_round_once)
{
    static uint16_t codes[HALVES], other[HALVES], by_way_of_fp32[HALVES];
    static uint32_t wide[HALVES];
    for (size_t code = 0; code < HALVES; code++)
        codes[code] = (uint16_t)code;
    for (size_t i = 0; i < 2; i++) {
        const struct format *format = &formats[i];
        cast_between(TL_DTYPE_FLOAT32, format->dtype)(wide, codes, HALVES);
        cast_between(formats[!i].dtype, format->dtype)(other, codes, HALVES);
        cast_between(formats[!i].dtype, TL_DTYPE_FLOAT32)(by_way_of_fp32, wide, HALVES);
        for (unsigned code = 0; code < HALVES; code++) {
            unsigned size = code & 0x7fff, infinity = infinity_of(format);
            if (size > infinity) {
                require(wide[code] << 1 > 0xff000000 &&
                        (other[code] & 0x7fff) > infinity_of(&formats[!i]));
                continue;
            }
            uint32_t expected = size == infinity ? 0x7f800000 : bits_of(value_of(format, size));
            assert_int_equal(wide[code], expected | (code >> 15) << 31);
            assert_int_equal(other[code], by_way_of_fp32[code]);
        }
    }
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        CASE(narrowing_goes_to_the_nearest_and_ties_to_even),
        CASE(widening_is_exact_and_casts_between_halves_round_once),
    };
    return RUN_SUITE(tests, "shm");
}
