/* Pipes between concurrent blocks. */
#pragma once

#include "../rig.h"

#define STREAM_SIZE 60000
#define RING_AREA 20000
#define CUTS 8

struct stream {
    tl_u64 failed_line;
    tl_u32 scope, capacity;
    tl_pipe_end sender, receiver;
    tl_u32 sends[CUTS], receives[CUTS];
    unsigned char ring[RING_AREA], sent[STREAM_SIZE], received[STREAM_SIZE];
};

TL_DEVICE tl_pipe pipe_of(struct stream *stream)
{
    tl_pipe pipe = {&stream->sender, &stream->receiver, stream->ring, stream->capacity};
    return pipe;
}

KERNEL send_and_receive(void *argument)
{
    struct stream *stream = (struct stream *)argument;
    tl_part part = tl_partition(group_of(stream->scope), 2);
    tl_pipe pipe = pipe_of(stream);
    tl_deadline deadline = patiently();
    for (tl_u32 i = 0, done = 0; i < CUTS; i++) {
        tl_u32 size = part.index == 0 ? stream->sends[i] : stream->receives[i];
        tl_device_status status =
            part.index == 0
                ? tl_pipe_send(part.group, pipe, stream->sent + done, size, deadline)
                : tl_pipe_receive(part.group, pipe, stream->received + done, size, deadline);
        expect(stream, status == TL_DEVICE_OK);
        done += size;
        expect(stream,
               !part.index || !size || stream->received[done - 1] == stream->sent[done - 1]);
    }
}

static void cut_up(tl_u32 *sizes, tl_u32 total)
{
    for (int i = 0; i < CUTS; total -= sizes[i++])
        sizes[i] = i == CUTS - 1 ? total : (tl_u32)pick_below(total / 2 + 1);
}

TEST(a_pipe_delivers_a_stream_however_it_is_cut)
{
    const tl_u32 capacities[] = {1, 3, 1000, 4096, 17001};
    for (unsigned i = 0; i < 5; i++) {
        struct stream *stream = NEW(stream);
        stream->capacity = capacities[i];
        /* The pipe carries on from launch to launch. */
        for (stream->scope = 0; stream->scope < SCOPES; stream->scope++) {
            tl_u32 total = 3 * stream->capacity + (tl_u32)pick_below(stream->capacity / 2 + 9);
            scramble(stream->sent, total);
            memset(stream->received, 0, STREAM_SIZE);
            cut_up(stream->sends, total);
            cut_up(stream->receives, total);
            RUN(send_and_receive, 2, threads_for(stream->scope), stream);
            assert_same_bytes(stream->received, stream->sent, total);
            require(stream->received[total] == 0 && stream->ring[stream->capacity] == 0);
        }
    }
}

KERNEL use_both_ends_in_turn(void *argument)
{
    struct stream *stream = (struct stream *)argument;
    tl_group group = tl_block_group();
    tl_pipe pipe = pipe_of(stream);
    unsigned char *sent = stream->sent, *received = stream->received;
    expect(stream, tl_pipe_receive(group, pipe, received, 1, briefly()) == TL_DEVICE_TIMED_OUT);
    expect(stream, tl_pipe_send(group, pipe, sent, 1500, briefly()) == TL_DEVICE_TIMED_OUT);
    expect(stream, stream->sender.position == 1000);
    expect(stream, tl_pipe_receive(group, pipe, received, 1500, briefly()) == TL_DEVICE_TIMED_OUT);
    expect(stream, stream->receiver.position == 1000);
    expect(stream, tl_pipe_send(group, pipe, sent + 1000, 500, briefly()) == TL_DEVICE_OK);
    expect(stream, tl_pipe_receive(group, pipe, received + 1000, 500, briefly()) == TL_DEVICE_OK);
}

TEST(a_pipe_can_be_resumed_after_a_timeout)
{
    struct stream *stream = NEW(stream);
    stream->capacity = 1000;
    scramble(stream->sent, 1500);
    RUN(use_both_ends_in_turn, 1, threads_for(TL_SCOPE_BLOCK), stream);
    assert_same_bytes(stream->received, stream->sent, STREAM_SIZE);
}
