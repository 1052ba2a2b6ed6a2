/* Every copy kernel that this processor has, against memcpy(). */
#include "platform/copy.h"
#include "support/fixture.h"

#define AREA (256 * KIB)
#define MAX_PARTS 40

struct side {
    uint8_t bytes[AREA];
    struct iovec parts[MAX_PARTS];
    tl_vector vector;
};

static struct side from, to;

static void cut_raggedly(struct side *side, bool bulk)
{
    side->vector = (tl_vector){side->parts, 1 + random_below(MAX_PARTS), 0, bulk};
    uint64_t most = 1ULL << random_below(13), offset = 0;
    for (size_t i = 0; i < side->vector.count; i++) {
        size_t size = 1 + random_below(most);
        offset += random_below(130);
        side->parts[i] = (struct iovec){side->bytes + offset, size};
        side->vector.bytes += size;
        offset += size;
    }
}

static void copy_plainly(uint8_t *expected, size_t bytes)
{
    static uint8_t packed[AREA];
    size_t done = 0;
    for (size_t i = 0; i < from.vector.count; done += from.parts[i++].iov_len)
        memcpy(packed + done, from.parts[i].iov_base, from.parts[i].iov_len);
    done = 0;
    for (size_t i = 0; done < bytes; done += to.parts[i++].iov_len)
        memcpy(expected + ((uint8_t *)to.parts[i].iov_base - to.bytes), packed + done,
               MIN(to.parts[i].iov_len, bytes - done));
}

static void assert_holds(const tl_vector *vector, size_t bytes)
{
    assert_int_equal(vector->bytes, bytes);
    for (size_t i = 0; i < vector->count; bytes -= vector->next[i++].iov_len)
        require(vector->next[i].iov_len > 0);
    assert_int_equal(bytes, 0);
}

/* Without a kernel, it goes through copy_vector(). Each copy is made in two calls, so that the
 * second starts from vectors that the first has consumed. */
static void compare_with_memcpy(const struct copy_kernel *kernel)
{
    static uint8_t expected[AREA];
    for (int round = 0; round < ROUNDS(1500, 200); round++) {
        fill_pattern(from.bytes, AREA, random_next());
        memcpy(expected, to.bytes, AREA);
        cut_raggedly(&from, false);
        cut_raggedly(&to, round % 2);
        size_t from_size = from.vector.bytes, to_size = to.vector.bytes;
        size_t bytes = MIN(from_size, to_size), first = random_below(bytes + 1);
        copy_plainly(expected, bytes);
        if (kernel) {
            kernel->copy(&to.vector, &from.vector, first);
            kernel->copy(&to.vector, &from.vector, bytes - first);
        } else {
            assert_int_equal(copy_vector(&to.vector, &from.vector, first), first);
            assert_int_equal(copy_vector(&to.vector, &from.vector, SIZE_MAX), bytes - first);
        }
        assert_same_bytes(to.bytes, expected, AREA);
        assert_holds(&from.vector, from_size - bytes);
        assert_holds(&to.vector, to_size - bytes);
    }
}

TEST(each_kernel_matches_memcpy)
{
    for (const struct copy_kernel *kernel = copy_kernels; kernel->name; kernel++) {
        if (kernel->is_supported())
            compare_with_memcpy(kernel);
        else
            print_message("skipped %s: this processor lacks it\n", kernel->name);
    }
}

TEST(copy_vector_matches_memcpy_and_keeps_to_its_limit)
{
    compare_with_memcpy(NULL);
}

TEST(a_range_can_be_copied_onto_itself)
{
    fill_pattern(from.bytes, AREA, 1);
    fill_pattern(to.bytes, AREA, 1);
    for (const struct copy_kernel *kernel = copy_kernels; kernel->name; kernel++) {
        for (int bulk = 0; bulk < 2 && kernel->is_supported(); bulk++) {
            struct iovec parts[] = {{to.bytes + 3, 70001}, {to.bytes + 3, 70001}};
            kernel->copy(&(tl_vector){parts, 1, 70001, bulk}, &(tl_vector){parts + 1, 1, 70001},
                         70001);
            assert_same_bytes(to.bytes, from.bytes, AREA);
        }
    }
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        CASE(each_kernel_matches_memcpy),
        CASE(copy_vector_matches_memcpy_and_keeps_to_its_limit),
        CASE(a_range_can_be_copied_onto_itself),
    };
    return RUN_SUITE(tests, "shm");
}
