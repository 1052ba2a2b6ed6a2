/* The protocol that every stream carries, and its only parser. docs/protocol.md describes it. */
#pragma once

#include "layout/tiling.h"
#include "platform/bytes.h"
#include "platform/util.h"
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

#define RKEY_WINDOW 64 /* unanswered ASKs */

#define HELLO_SIZE 328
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
    uint64_t lost_attempt; /* 0, or an earlier one whose notifications are in doubt */
    uint8_t lane;
    char name[TL_MAX_NAME + 1];
};

enum answer { ANSWER_WELCOME, ANSWER_OTHER_AGENT, ANSWER_WRONG_TOKEN, ANSWER_FULL };

struct welcome {
    uint8_t answer;
    uint8_t server_token[TOKEN_SIZE];
    uint64_t lost_queued; /* of the hello's lost attempt, or COUNT_UNKNOWN */
};

#define COUNT_UNKNOWN UINT64_MAX

enum frame_type {
    /* From the initiator. Each READ and WRITE is answered by one DONE, in order. */
    FRAME_READ = 1, /* body: source pieces */
    FRAME_WRITE,    /* body: destination pieces; then the data */
    FRAME_NOTIFY,   /* payload: the message */
    FRAME_PING,     /* asks for a ACK with as much padding as its own body */
    /* From the target. */
    FRAME_DATA, /* the data of the oldest unanswered READ; DONE says whether it counts */
    FRAME_DONE, /* value: the key of the region that was refused; body: why a GPU did not serve */
    FRAME_ACK,  /* value: how many notifications of this lane have been dealt with; a refusal is
                     of the last one */
    /* For RDMA, on lane 0. The value is a region's key, or 0. */
    FRAME_GET_RKEY,     /* for its NIC key; with 0, for the target's address */
    FRAME_RKEY,         /* answers the oldest ASK; body: that, or why not */
    FRAME_RKEY_REVOKED, /* its NIC key is void; with 0, any may be */
    /* From a lease's holder. The value is its key, and each is answered like a READ. */
    FRAME_USE,    /* all data has moved; body: a number that is the same if it is sent again */
    FRAME_LOCATE, /* its DATA is the lease's map; a USE after reading by that is flagged MAPPED */
    FRAME_GOAWAY, /* from a target that has too many connections: close this one if it is idle */
    FRAME_TALLY,  /* of one-sided reads, for the owner's metrics; value: bytes; body: how many */
};

enum frame_flag {
    FRAME_BULK = 1,    /* part of a large transfer */
    FRAME_LENT = 2,    /* the data is a list of lent pieces in the body; on READ, it may be */
    FRAME_URGENT = 4,  /* someone waits for this notification to be confirmed */
    FRAME_EXPOSE = 4,  /* on READ: the initiator would read these regions by itself */
    FRAME_MORE = 8,    /* another request of this transfer follows at once */
    FRAME_GPU = 16,    /* the pieces are in one GPU's memory */
    FRAME_MAPPED = 32, /* a GPU maps the source; the body lists regions, one byte of each */
    FRAME_ADD = 64,    /* the WRITE's 8 bytes are added to the word */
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
void tiles_encode(uint8_t **next, const struct tiling *tiling, const struct pieces *tiles);
bool tiles_decode(struct reader *reader, uint64_t bytes, struct tiling *tiling,
                  struct pieces *tiles);
/* Takes either sort of list, and expands tiles. The pieces must add up to `bytes`. */
bool pieces_decode(struct reader *reader, uint64_t bytes, struct pieces *pieces);

/* A list with one byte of each region. */
bool regions_decode(struct reader *reader, struct pieces *regions);

/* Takes the same time wherever they differ. */
bool token_equal(const uint8_t a[TOKEN_SIZE], const uint8_t b[TOKEN_SIZE]);
