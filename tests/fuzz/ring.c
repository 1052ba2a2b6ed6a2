/* One end of a shared-memory stream, while the other writes anything to its positions and socket.
 */
#include "fuzz.h"
#include "platform/memfd.h"
#include "platform/vector.h"
#include "transport/shm/stream.h"

#include <sys/epoll.h>
#include <unistd.h>

#define FILE_SIZE (64 * KIB)

/* Near something that matters, or anything at all. */
static uint64_t read_near(struct reader *input, uint64_t base)
{
    const uint64_t marks[] = {0, base, base + RING_SIZE, base - RING_SIZE, FILE_SIZE, INT64_MAX};
    uint8_t choice = read_u8(input);
    if (choice >= 240)
        return read_u64(input);
    return marks[choice % COUNT_OF(marks)] +
           (uint64_t)((int8_t)read_u8(input) * (choice & 64 ? 4096 : 1));
}

static void post_message(struct reader *input, tl_stream *liar, int file)
{
    uint8_t choice = read_u8(input);
    struct shm_message message = {choice % 8, read_u8(input) * (uint64_t)LOAN_SLOTS / 2};
    message.file_offset = read_near(input, 0);
    message.address = read_near(input, 0);
    message.size = read_near(input, 0);
    shm_post(liar, message, choice & 8 ? -1 : choice & 16 ? liar->socket : file);
}

static void borrow(struct reader *input, tl_stream *stream)
{
    uint64_t id = read_u8(input) * (uint64_t)LOAN_SLOTS / 2, address = read_near(input, 0);
    uint64_t size = read_near(input, 0);
    const volatile char *start = size ? shm_borrow(stream, id, address, size) : NULL;
    if (start)
        require(!start[0] && !start[size - 1]);
    shm_is_lent(stream, id);
}

static void move_bytes(struct reader *input, tl_stream *stream, bool sends)
{
    static char bytes[RING_SIZE + 1];
    struct iovec part;
    tl_vector vector = vector_of(&part, bytes, read_near(input, 0) % sizeof bytes);
    if (sends)
        shm_send(stream, &vector);
    else
        shm_receive(stream, &vector);
    shm_flush(stream);
}

static void act(struct reader *input, tl_stream *stream, tl_stream *liar, int file)
{
    uint8_t choice = read_u8(input);
    switch (choice % 8) {
    case 0:
        liar->mine->produced = read_near(input, stream->consumed);
        break;
    case 1:
        liar->mine->consumed = read_near(input, stream->produced);
        break;
    case 2:
        liar->mine->sleeping = choice >> 3;
        break;
    case 3:
        post_message(input, liar, file);
        shm_wake(stream, EPOLLIN);
        break;
    case 4:
        borrow(input, stream);
        break;
    case 5:
        shm_arm(stream, choice & 8, choice & 16);
        shm_trim(stream);
        break;
    default:
        move_bytes(input, stream, choice & 1);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t size)
{
    static int file;
    static void *mapping;
    if (!mapping)
        assert_ok(memfd_create_mapped("fuzz", FILE_SIZE, false, &file, &mapping));
    int ends[2];
    tl_stream *liar, *stream;
    require(!socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK, 0, ends));
    assert_ok(shm_open_stream(ends[0], true, &liar));
    assert_ok(shm_open_stream(ends[1], false, &stream));
    shm_wake(stream, EPOLLIN);
    struct reader input = {bytes, MIN(size, 256)};
    while (input.left)
        act(&input, stream, liar, file);
    shm_close_stream(stream);
    shm_close_stream(liar);
    close(ends[0]);
    close(ends[1]);
    return 0;
}
