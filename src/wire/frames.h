/* The protocol that every stream carries, and its only parser. docs/protocol.md describes it. */
#pragma once

#include "layout/layout.h"
#include "platform/bytes.h"
#include "wire/contact.h"

#define MAX_LANES (1 + 2 * MAX_STREAMS)
#define MAX_REQUEST_BYTES (16 * MIB)
#define MAX_REASON TL_MAX_NAME

/* A sender stops while this many notifications, or this many bytes of them, are unconfirmed. That
 * bounds what a receiver with a full inbox has to hold for it. */
#define NOTIFY_WINDOW 1024
#define NOTIFY_WINDOW_BYTES MIB

/* A PING with this much padding needs a packet of the largest size each way, even a jumbo frame. */
#define PROBE_SIZE (16 * KIB)

#define RKEY_WINDOW 64 /* unanswered GET_RKEY frames */

#define MAX_RKEYS_SIZE (10 * KIB) /* of the addresses or the rkeys of all NICs, in one RKEY */

#define TRANSFERS_PURPOSE "towline transfers 1" /* the identity of a lane's pre-shared key */

#define HELLO_SIZE 336
#define WELCOME_SIZE 32
#define HEADER_SIZE 16
#define MAX_LIST_SIZE (2 + MAX_PIECES * (14 + 8))
#define MAX_GRID_SIZE (2 + 16 + TL_MAX_AXES * 16)
#define MAX_BODY_SIZE (2 * (size_t)MAX_LIST_SIZE + MAX_GRID_SIZE + CACHE_LINE)

struct hello {
    uint8_t target[TL_INCARNATION_SIZE];
    uint8_t client_token[TOKEN_SIZE];
    uint8_t dialler[TL_INCARNATION_SIZE];
    uint64_t attempt;
    uint64_t lost_attempt; /* 0, or an earlier one that has unacknowledged notifications */
    uint8_t lane;
    uint8_t upgrade; /* 0, or the code of a transport that is to take the connection over */
    char name[TL_MAX_NAME + 1];
};

enum answer { ANSWER_WELCOME, ANSWER_OTHER_AGENT, ANSWER_WRONG_TOKEN, ANSWER_FULL };

struct welcome {
    uint8_t answer;
    bool is_upgraded;
    uint8_t server_token[TOKEN_SIZE];
    uint64_t lost_queued; /* of the hello's lost attempt, or COUNT_UNKNOWN */
};

#define COUNT_UNKNOWN UINT64_MAX

/* Requests come from the initiator, and the target answers each with one DONE, in order. */
enum frame_type {
    FRAME_READ = 1, /* a request; body: the source's pieces */
    FRAME_WRITE,    /* a request; body: the destination's pieces; payload: the data */
    FRAME_NOTIFY,   /* payload: the message */
    FRAME_PING,     /* asks for an ACK with as much padding as its own body */
    FRAME_DATA, /* the data for the oldest unanswered request; its DONE says whether it counts */
    FRAME_DONE, /* value: the key of the region that was refused; body: why a GPU failed */
    FRAME_ACK,  /* value: this lane's notifications so far; a refusal is of the last of them */
    /* For RDMA, on lane 0. The value is a region's key, or 0. */
    FRAME_GET_RKEY,     /* with 0, asks for the target's NIC address */
    FRAME_RKEY,         /* answers the oldest GET_RKEY; body: the rkey or address, or why not */
    FRAME_RKEY_REVOKED, /* with 0, any rkey may have been */
    /* Requests from a lease's holder. The value is the lease's key. */
    FRAME_USE,    /* all data has moved; body: a number that is the same if it is sent again */
    FRAME_LOCATE, /* its DATA is the lease's map */
    FRAME_GOAWAY, /* from a target that has too many connections: close this one if it is idle */
    FRAME_TALLY,  /* one-sided reads, for the target's metrics; value: bytes; body: their number */
    /* Requests whose pieces are in one GPU's memory. */
    FRAME_GPU_READ,
    FRAME_GPU_WRITE,
    FRAME_GPU_ADD, /* a GPU_WRITE whose 8 bytes are added to the word */
    FRAME_GPU_MAP, /* asks whether the initiator may read these regions through its own mapping */
    /* A message between a borrower and a lender on two hosts; see exec/gpu/relay.c. */
    FRAME_LOAN,      /* from the initiator */
    FRAME_LOAN_BACK, /* from the target */
    /* A remote procedure call, which gets no DONE. The value is a number that the caller chose. */
    FRAME_CALL,  /* body: the callee's key, and the request */
    FRAME_REPLY, /* body: a negated status, and the reply or why there is none */
    FRAME_TYPES
};

enum frame_flag {
    FRAME_BULK = 1,    /* part of a large transfer */
    FRAME_LENT = 2,    /* the body lists lent pieces in place of the data; on READ, it may */
    FRAME_URGENT = 4,  /* someone waits for this notification's ACK */
    FRAME_MORE = 8,    /* another request of this transfer follows at once */
    FRAME_EXPOSE = 16, /* the initiator would like to read these regions one-sidedly */
    /* On a GPU's request: the body lists regions, and the payload is a list of segments for a
     * kernel. On USE: the data was read by the lease's map. */
    FRAME_MAPPED = 32,
    /* On a GPU's request: the body ends with the offer of a slot, and a WRITE has no payload. On
     * DATA: the bytes are in that slot. On DONE: the slot is tainted. */
    FRAME_SLOT = 64,
    FRAME_TILED = 128, /* the list is of tiles, which need not expand to MAX_PIECES or fewer */
};

enum refusal {
    REFUSAL_NONE,
    REFUSAL_GONE,
    REFUSAL_BOUNDS,
    REFUSAL_READ_ONLY,
    REFUSAL_RECALLED, /* the lent source was deregistered */
    REFUSAL_UNMAPPED, /* the lent source could not be mapped */
    REFUSAL_GPU_FAILED,
    REFUSAL_NOT_LEASED, /* the region is lease-only, or the lease lacks the right */
    REFUSAL_USED_UP,
    REFUSAL_EXPIRED,
    REFUSAL_REVOKED,
    REFUSAL_FAULT,      /* a page of the region could not be had */
    REFUSAL_INBOX_FULL, /* of a notification, by an agent that has never collected any */
    REFUSAL_SWAPPED,    /* the pages that were mapped are no longer those under the source */
    REFUSAL_ABANDONED,  /* local only: the transfer has failed */
};

#define FAULT_CAUSE                                                                                \
    "has a page that cannot be used: it maps a file that was truncated, or whose disk is full or " \
    "failing"

struct frame {
    uint8_t type, flags, refusal;
    uint32_t body_size;
    uint64_t value; /* the size of the data, unless the type says otherwise */
};

/* The decoders return false on anything malformed. */

void hello_encode(uint8_t bytes[HELLO_SIZE], const struct hello *hello);
bool hello_decode(const uint8_t bytes[HELLO_SIZE], struct hello *hello);

void welcome_encode(uint8_t bytes[WELCOME_SIZE], const struct welcome *welcome);
bool welcome_decode(const uint8_t bytes[WELCOME_SIZE], struct welcome *welcome);

void frame_encode(uint8_t bytes[HEADER_SIZE], const struct frame *frame);
bool frame_decode(const uint8_t bytes[HEADER_SIZE], struct frame *frame);

void pieces_encode(uint8_t **next, const struct pieces *pieces);

bool tiles_decode(struct reader *reader, uint64_t bytes, struct tiling *tiling,
                  struct pieces *tiles);
/* Takes either sort of list, and expands tiles. The pieces must add up to `bytes`. */
bool pieces_decode(struct reader *reader, uint64_t bytes, struct pieces *pieces);

/* Encodes the layout's next `bytes`, where a shape takes a few words, and moves the cursor past
 * them. `scratch` is overwritten. */
void layout_encode(const tl_layout *layout, struct cursor *cursor, uint64_t bytes,
                   struct pieces *scratch, uint8_t **next);

/* Decodes a list that names one byte of each region. */
bool regions_decode(struct reader *reader, struct pieces *regions);

/* Compares in constant time. */
bool token_equal(const uint8_t a[TOKEN_SIZE], const uint8_t b[TOKEN_SIZE]);
