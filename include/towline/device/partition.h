/* Splits the groups of a grid into parts with different jobs, such as sending and receiving. It is
 * only arithmetic, so no thread waits for another, and a part can be split again.
 */
#ifndef TOWLINE_DEVICE_PARTITION_H
#define TOWLINE_DEVICE_PARTITION_H

#include "group.h"

/* Every group's part, when there are no parts or too few groups to give each part one. */
#define TL_NO_PART 0xffffffffu

typedef struct tl_part {
    tl_u32 index;   /* the part that this group is in */
    tl_group group; /* the same threads, numbered among that part's groups */
} tl_part;

TL_DEVICE tl_part tl_make_part(tl_u32 part, tl_group group, tl_u32 index, tl_u32 count)
{
    group.index = index;
    group.count = count;
    tl_part result = {part, group};
    return result;
}

TL_DEVICE tl_part tl_no_part(tl_group group)
{
    return tl_make_part(TL_NO_PART, group, group.index, group.count);
}

/* Runs of neighbouring groups. The first parts take the remainder. */
TL_DEVICE tl_part tl_partition(tl_group group, tl_u32 parts)
{
    if (parts == 0 || parts > group.count)
        return tl_no_part(group);
    tl_u32 each = group.count / parts, longer = group.count % parts;
    if (group.index < longer * (each + 1))
        return tl_make_part(group.index / (each + 1), group, group.index % (each + 1), each + 1);
    tl_u32 rest = group.index - longer * (each + 1);
    return tl_make_part(longer + rest / each, group, rest % each, each);
}

/* Assigns the groups to parts round-robin. */
TL_DEVICE tl_part tl_partition_interleaved(tl_group group, tl_u32 parts)
{
    if (parts == 0 || parts > group.count)
        return tl_no_part(group);
    tl_u32 part = group.index % parts;
    return tl_make_part(part, group, group.index / parts,
                        group.count / parts + (part < group.count % parts));
}

/* Runs of neighbouring groups: none for a weight of 0, one for any other, and the rest in
 * proportion. The weights add up to less than 2^32. */
TL_DEVICE tl_part tl_partition_weighted(tl_group group, const tl_u32 *weights, tl_u32 parts)
{
    tl_u64 total = 0;
    tl_u32 takers = 0;
    for (tl_u32 part = 0; part < parts; part++) {
        total += weights[part];
        takers += weights[part] != 0;
    }
    if (total == 0 || total >> 32 || takers > group.count)
        return tl_no_part(group);

    tl_u64 spare = group.count - takers, weight_so_far = 0;
    tl_u32 begin = 0, takers_so_far = 0;
    for (tl_u32 part = 0; part < parts; part++) {
        weight_so_far += weights[part];
        takers_so_far += weights[part] != 0;
        tl_u32 end = takers_so_far + (tl_u32)(spare * weight_so_far / total);
        if (group.index < end)
            return tl_make_part(part, group, group.index - begin, end - begin);
        begin = end;
    }
    return tl_no_part(group);
}

#endif
