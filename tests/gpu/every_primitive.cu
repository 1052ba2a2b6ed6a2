/* Uses each primitive with each kind of group, and includes nothing else, so that any compiler can
 * be tried on them all. It is never run. */
#include <towline/device/primitives.h>

struct copy {
    void *to;
    const void *from;
    tl_u64 size;
};

struct arguments {
    struct copy copy;
    tl_pipe pipe;
    tl_device_view *view;
    tl_barrier **barriers;
    tl_u64 *signal, *abort;
    tl_u32 weights[3];
};

TL_DEVICE void copy_list(tl_group group, const struct copy *copies, tl_u64 count)
{
    TL_FOR_EACH_CONTIGUOUS (i, group, count)
        tl_copy(group, copies[i].to, copies[i].from, copies[i].size);
}

TL_DEVICE void use_all(tl_group group, const struct arguments *a)
{
    tl_deadline deadline = tl_deadline_after(1000000, a->abort);
    struct copy copy = a->copy;
    tl_part part = tl_partition_weighted(tl_partition(group, 2).group, a->weights, 3);
    tl_device_status status;
    if (part.index == 0) {
        tl_copy_share(part.group, copy.to, copy.from, copy.size);
        status = tl_barrier_sync(group, a->barriers, part.group.count, part.group.index, deadline);
    } else if (part.index == 1) {
        tl_request request = tl_view_put_signal(group, tl_view_at(a->view, 0, 0), copy.from,
                                                copy.size, tl_view_at(a->view, 1, 0), 1, deadline);
        status = tl_request_wait(group, request, deadline);
    } else if (tl_partition_interleaved(part.group, 2).index == 0) {
        status = tl_pipe_send(group, a->pipe, copy.from, copy.size, deadline);
    } else {
        status = tl_pipe_receive(group, a->pipe, copy.to, copy.size, deadline);
    }
    tl_signal(group, a->signal, TL_SIGNAL_ADD, tl_group_all(group, status == TL_DEVICE_OK));
}

#define KERNELS(scope, group)                                               \
    TL_KERNEL void copy_by_##scope(const struct copy *copies, tl_u64 count) \
    {                                                                       \
        copy_list(group, copies, count);                                    \
    }                                                                       \
    TL_KERNEL void use_all_by_##scope(const struct arguments *arguments)    \
    {                                                                       \
        use_all(group, arguments);                                          \
    }

KERNELS(thread, tl_thread_group())
KERNELS(warp, tl_warp_group())
KERNELS(multiwarp, tl_multiwarp_group(4))
KERNELS(block, tl_block_group())
