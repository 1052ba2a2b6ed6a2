/* System calls follow the bytes that move, and not the number of pages. */
#include "support/fixture.h"

#include <stdatomic.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

static atomic_size_t calls;

/* Those that move nothing are polls, whose number depends on the scheduler. */
static ssize_t counted(long result)
{
    calls += result > 0;
    return result;
}

/* The library is linked statically, so it calls these. Their parameters have libc's names. */

ssize_t send(int fd, const void *buf, size_t n, int flags)
{
    return counted(syscall(SYS_sendto, fd, buf, n, flags, NULL, 0));
}

ssize_t sendmsg(int fd, const struct msghdr *message, int flags)
{
    return counted(syscall(SYS_sendmsg, fd, message, flags));
}

ssize_t recv(int fd, void *buf, size_t n, int flags)
{
    return counted(syscall(SYS_recvfrom, fd, buf, n, flags, NULL, NULL));
}

ssize_t recvmsg(int fd, struct msghdr *message, int flags)
{
    return counted(syscall(SYS_recvmsg, fd, message, flags));
}

TEST(many_pages_share_each_system_call)
{
    enum { PAGES = 112000, PAGE = 256 };
    open_pair("", "", (size_t)PAGES * PAGE);
    assert_works(&us, peer);
    uint32_t *order = allocate(PAGES * sizeof *order);
    random_order(order, PAGES);
    tl_layout *ours, *theirs;
    tl_layout *all = layout_of(peer, them.node.main.id, (tl_run){0, PAGE, PAGE, PAGES});
    assert_ok(tl_layout_select(all, order, PAGES, TL_UINT32, &theirs));
    assert_ok(tl_layout_select(main_blocks(PAGE, PAGES), order, PAGES, TL_UINT32, &ours));
    free(order);
    keep_layout(ours), keep_layout(theirs);
    for (enum direction direction = READ; direction <= WRITE; direction++) {
        calls = 0;
        assert_ok(run(directed(direction, ours, theirs)));
        assert_in_range(calls, 1, PAGES / 32);
    }
    uint8_t *expected = pool_pattern(&them.node.main);
    assert_same_bytes(us.main.bytes, expected + GUARD, us.main.size);
    free(expected);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {CASE(many_pages_share_each_system_call)};
    return RUN_SUITE(tests, "tcp");
}
