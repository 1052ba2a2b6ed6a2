/* One end of a link to an agent, over the set-up's transport, that sends whatever a test likes. */
#pragma once

#include "support/fixture.h"
#include "wire/frames.h"

struct raw_link {
    const tl_transport *transport;
    tl_stream *stream; /* NULL until raw_open_stream() */
    int socket;
    bool is_lost;
};

struct raw_frame {
    struct frame header;
    uint8_t body[MAX_BODY_SIZE];
};

/* Connects to the agent, and says nothing. */
struct raw_link raw_connect(const struct contact *target);
/* Is let in. */
void raw_greet(const struct raw_link *link, const struct contact *target, uint8_t lane);
/* Both. */
struct raw_link raw_dial(const struct contact *target, uint8_t lane);

/* Listens where an agent did until it closed. */
int raw_listen(const struct contact *closed);
/* Takes a connection and its greeting. */
struct raw_link raw_accept(int listener);
void raw_welcome(const struct raw_link *link, const struct contact *closed);

void raw_open_stream(struct raw_link *link, bool dialled);
void raw_close(struct raw_link *link);

/* Drops whatever arrives while it waits for room. */
void raw_send(struct raw_link *link, const void *bytes, size_t size);
void raw_send_frame(struct raw_link *link, const struct raw_frame *frame);
void raw_send_header(struct raw_link *link, struct frame header);
void raw_receive(struct raw_link *link, void *into, size_t size);
/* Reads a frame without payload, and gives its header. */
struct frame raw_receive_frame(struct raw_link *link);

/* Appends a list of one piece to the frame's body. */
void raw_add_piece(struct raw_frame *frame, struct piece piece);

/* Waits for the agent to close the link, and then closes this end. */
void assert_hung_up(struct raw_link *link);
