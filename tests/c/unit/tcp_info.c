/* Reading the peer's window without the headers that declare it. */
#include "support/fixture.h"
#include "transport/tcp/socket.h"

#include <linux/version.h>
#include <unistd.h>

#if LINUX_VERSION_CODE >= KERNEL_VERSION(5, 4, 0)
_Static_assert(offsetof(struct tcp_info, tcpi_snd_wnd) == PEER_WINDOW_OFFSET,
               "the kernel's layout");
#endif

static uint32_t peer_window(int socket)
{
    uint32_t window;
    tcp_read_info(socket, &window);
    return window;
}

TEST(the_window_closes_when_the_peer_stops_reading)
{
    struct sockaddr_in address = {AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    int listener = socket(AF_INET, SOCK_STREAM, 0), sender = socket(AF_INET, SOCK_STREAM, 0);
    require(listener >= 0 && sender >= 0);
    require(!bind(listener, (void *)&address, sizeof address) && !listen(listener, 1));
    require(!getsockname(listener, (void *)&address, &(socklen_t){sizeof address}));
    require(!connect(sender, (void *)&address, sizeof address));

    static char bytes[64 * KIB];
    socklen_t reported = KIB;
    require(!getsockopt(sender, IPPROTO_TCP, TCP_INFO, bytes, &reported));
    if (reported <= PEER_WINDOW_OFFSET) {
        assert_int_equal(peer_window(sender), 0);
        skip_because("this kernel, or emulator, does not report the peer's window");
    }
    require(peer_window(sender) >= 4 * KIB);
    assert_eventually(send(sender, bytes, sizeof bytes, MSG_DONTWAIT) < 0 && !peer_window(sender));
    close(sender);
    close(listener);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {CASE(the_window_closes_when_the_peer_stops_reading)};
    return RUN_SUITE(tests, "shm");
}
