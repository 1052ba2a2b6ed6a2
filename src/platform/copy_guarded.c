#include "platform/copy_guarded.h"

#include "platform/pages.h"
#include "platform/vector.h"

#include <errno.h>
#include <linux/futex.h>
#include <sys/syscall.h>

#define PARTS_PER_CALL 256
#define BYTES_PER_CALL GIB

/* Futex calls make the kernel load a word, or add 0 to it atomically, and no sandbox denies
 * them. */
bool page_is_usable(const void *address, bool for_writing)
{
    uintptr_t word = (uintptr_t)address & ~(uintptr_t)(sizeof(uint32_t) - 1);
    uint32_t unused = 0;
    long result = for_writing
                      ? syscall(SYS_futex, &unused, FUTEX_WAKE_OP_PRIVATE, 0, NULL, word,
                                FUTEX_OP(FUTEX_OP_ADD, 0, FUTEX_OP_CMP_EQ, 0))
                      : syscall(SYS_futex, word, FUTEX_CMP_REQUEUE_PRIVATE, 0, NULL, &unused, 0);
    return result >= 0 || errno != EFAULT;
}

/* Lists up to `limit` bytes from the front, without consuming them, and gives the number of
 * parts. */
static size_t list_front(const tl_vector *vector, struct iovec parts[PARTS_PER_CALL], size_t limit)
{
    size_t count = 0;
    for (; limit && count < PARTS_PER_CALL; limit -= parts[count++].iov_len) {
        parts[count] = vector->next[count];
        parts[count].iov_len = MIN(parts[count].iov_len, limit);
    }
    return count;
}

/* process_vm_readv() and process_vm_writev() pin the pages of their "remote" side, so that is the
 * side which is not file-backed. */
static ssize_t copy_in_kernel(const tl_vector *to, const tl_vector *from, size_t bytes)
{
    struct iovec to_parts[PARTS_PER_CALL], from_parts[PARTS_PER_CALL];
    size_t to_count = list_front(to, to_parts, bytes);
    size_t from_count = list_front(from, from_parts, bytes);
    pid_t self = (pid_t)syscall(SYS_gettid); /* the main thread may have exited */
    return to->is_file_backed
               ? process_vm_readv(self, to_parts, to_count, from_parts, from_count, 0)
               : process_vm_writev(self, from_parts, from_count, to_parts, to_count, 0);
}

/* The fallback for sandboxes that deny process_vm_readv(), and pages that cannot be pinned. It
 * copies within one page of each side, so only a truncation between the probe and the copy raises
 * SIGBUS. */
static size_t copy_after_probe(const tl_vector *to, const tl_vector *from, size_t bytes)
{
    char *destination = to->next->iov_base, *source = from->next->iov_base;
    size_t page = page_size(), size = MIN(bytes, MIN(to->next->iov_len, from->next->iov_len));
    if (to->is_file_backed)
        size = MIN(size, page - (uintptr_t)destination % page);
    if (from->is_file_backed)
        size = MIN(size, page - (uintptr_t)source % page);
    if ((to->is_file_backed && !page_is_usable(destination, true)) ||
        (from->is_file_backed && !page_is_usable(source, false)))
        return 0;
    memmove(destination, source, size);
    return size;
}

static void give_up(tl_vector *to, tl_vector *from, size_t bytes)
{
    to->has_faulted |= to->is_file_backed;
    from->has_faulted |= from->is_file_backed;
    vector_consume(from, bytes);
    for (size_t size; bytes; bytes -= size) {
        size = MIN(bytes, to->next->iov_len);
        if (!to->is_file_backed)
            memset(to->next->iov_base, 0, size);
        vector_consume(to, size);
    }
}

void copy_guarded(tl_vector *to, tl_vector *from, size_t bytes)
{
    for (bool kernel_copies = true; bytes;) {
        ssize_t copied = kernel_copies ? copy_in_kernel(to, from, MIN(bytes, BYTES_PER_CALL)) : 0;
        kernel_copies = copied > 0;
        size_t size = kernel_copies ? (size_t)copied : copy_after_probe(to, from, bytes);
        if (!size) {
            give_up(to, from, bytes);
            return;
        }
        vector_consume(to, size);
        vector_consume(from, size);
        bytes -= size;
    }
}
