#include "support/usage.h"

#include "exec/gpu/gpu.h"
#include "standin/control.h"

#include <dirent.h>
#include <malloc.h>

/* Allocators keep a little for themselves. A leak of one block per round is far more. */
#define HEAP_SLACK (64 * KIB)

static size_t heap_in_use(void)
{
#ifdef SANITIZED
    size_t __sanitizer_get_current_allocated_bytes(void);
    return __sanitizer_get_current_allocated_bytes();
#else
#if __GLIBC_PREREQ(2, 33)
    struct mallinfo2 heap = mallinfo2();
#else
    struct mallinfo heap = mallinfo();
#endif
    return heap.uordblks + heap.hblkhd;
#endif
}

static void measure(struct node *node, void *result)
{
    (void)node;
    /* Spare jobs are kept, as many as the lanes of two links can have in use. */
    size_t jobs = (size_t)standin_count(STANDIN_PINNED_BYTES) / JOB_BYTES;
    require(jobs <= (size_t)2 * 3 * LANE_JOBS);
    struct usage usage = {.heap = heap_in_use() - jobs * sizeof(struct gpu_job)};
    DIR *descriptors = opendir("/proc/self/fd");
    FILE *maps = fopen("/proc/self/maps", "r");
    require(descriptors && maps);
    while (readdir(descriptors))
        usage.descriptors++;
    for (char line[512]; fgets(line, sizeof line, maps);)
        usage.shared_mappings += strstr(line, "memfd:towline") != NULL;
    closedir(descriptors);
    fclose(maps);
    *(struct usage *)result = usage;
}

struct usage usage_of(struct child *child)
{
    struct usage usage = {0};
    if (child)
        CALL(child, measure, &usage);
    else
        measure(NULL, &usage);
    return usage;
}

void assert_back_at(struct child *child, struct usage baseline)
{
    for (int64_t give_up_at = clock_now() + PATIENCE;; pause_for(MILLISECOND)) {
        struct usage now = usage_of(child);
        if (now.descriptors <= baseline.descriptors &&
            now.shared_mappings <= baseline.shared_mappings &&
            now.heap <= baseline.heap + HEAP_SLACK)
            return;
        if (clock_now() > give_up_at)
            fail_at(HERE,
                    "%s holds %zu descriptors, %zu mappings and %zu bytes, not %zu, %zu and %zu",
                    child ? "the child" : "this process", now.descriptors, now.shared_mappings,
                    now.heap, baseline.descriptors, baseline.shared_mappings, baseline.heap);
    }
}
