/* The number formats, in integer arithmetic without branches, so that every processor gives the
 * same bits and a compiler can vectorise a loop of them. */
#pragma once

#include <towline/device/port.h>

#define EP_INFINITY 0x7f800000u
#define EP_LEAST_MAGNITUDE 0x38d1b717u /* 1e-4 */

union ep_number {
    float value;
    tl_u32 bits;
};

TL_DEVICE float ep_float(tl_u32 bits)
{
    union ep_number number;
    number.bits = bits;
    return number.value;
}

TL_DEVICE tl_u32 ep_bits(float value)
{
    union ep_number number;
    number.value = value;
    return number.bits;
}

/* The two bf16 values in a word, as the bits of floats. */

TL_DEVICE tl_u32 ep_low(tl_u32 word)
{
    return word << 16;
}

TL_DEVICE tl_u32 ep_high(tl_u32 word)
{
    return word & 0xffff0000u;
}

TL_DEVICE tl_u32 ep_larger(tl_u32 a, tl_u32 b)
{
    return a > b ? a : b;
}

/* Magnitudes are ordered as their bits are. A NaN has none. */
TL_DEVICE tl_u32 ep_magnitude(tl_u32 bits)
{
    bits &= 0x7fffffffu;
    return bits > EP_INFINITY ? 0 : bits;
}

TL_DEVICE tl_u32 ep_largest_in(tl_u32 word)
{
    return ep_larger(ep_magnitude(ep_low(word)), ep_magnitude(ep_high(word)));
}

TL_DEVICE tl_u32 ep_to_bf16(float value)
{
    tl_u32 bits = ep_bits(value);
    return (bits & 0x7fffffffu) > EP_INFINITY ? 0x7fffu : (bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
}

TL_DEVICE tl_u32 ep_to_bf16_pair(float low, float high)
{
    return ep_to_bf16(low) | ep_to_bf16(high) << 16;
}

/* Ties go to even, and what is past 448 becomes 448. */
TL_DEVICE tl_u32 ep_to_e4m3(float value)
{
    tl_u32 bits = ep_bits(value), size = bits & 0x7fffffffu;
    tl_u32 clamped = size < 0x43e00000u ? size : 0x43e00000u;
    tl_u32 normal = ((clamped + 0x7ffffu + (clamped >> 20 & 1)) >> 20) - (120u << 3);
    /* Floats from 2^14 are 2^-9 apart, as E4M3's subnormals are, so the addition rounds. */
    tl_u32 subnormal = ep_bits(ep_float(clamped) + 16384.0f) - 0x46800000u;
    tl_u32 is_small = 0 - (tl_u32)(clamped < 0x3c800000u);
    tl_u32 is_nan = 0 - (tl_u32)(size > EP_INFINITY);
    tl_u32 code = (subnormal & is_small) | (normal & ~is_small) | (bits >> 24 & 0x80);
    return (code & ~is_nan) | (0x7f & is_nan);
}

TL_DEVICE tl_u32 ep_to_e4m3_pair(tl_u32 word, float multiplier)
{
    float low = ep_float(ep_low(word)) * multiplier, high = ep_float(ep_high(word)) * multiplier;
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 890
    unsigned short codes;
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(codes) : "f"(high), "f"(low));
    return codes;
#else
    return ep_to_e4m3(low) | ep_to_e4m3(high) << 8;
#endif
}

struct ep_scaling {
    float multiplier;
    tl_u32 scale; /* a float's bits */
};

TL_DEVICE struct ep_scaling ep_scaling_for(tl_u32 largest, bool rounds)
{
    float most = ep_float(ep_larger(largest, EP_LEAST_MAGNITUDE));
    /* The format multiplies here. Dividing by 448 gives other bits about half the time. */
    struct ep_scaling scaling = {448.0f / most, ep_bits(most * ep_float(0x3b124925u))};
    if (rounds) {
        tl_u32 exponent = (scaling.scale + 0x7fffffu) >> 23;
        scaling.scale = exponent << 23;
        scaling.multiplier = ep_float(exponent < 254 ? (254 - exponent) << 23 : 1u << 21);
    }
    return scaling;
}
