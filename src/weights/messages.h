/* The calls that a pull makes. docs/protocol.md lays them out. Each begins with its type. */
#pragma once

#include "platform/util.h"

#include <towline/weights.h>

/* The region that holds a model's manifest. Its key is also that of the model's callee. */
#define MODEL_REGION_PREFIX "weights/"

enum message {
    /* To a publisher. After the type come the pull's random id, and a version. */
    MESSAGE_BEGIN = 1, /* asks updates to wait; with a version, is held until that one is there */
    MESSAGE_CHECK,     /* fails unless the tensors are still that version's */
    MESSAGE_END,       /* a CHECK, after which updates wait no longer */
    MESSAGE_JOIN,      /* offers to relay, and asks for the receiver that came before */
    MESSAGE_CAST,      /* asks for boxes to be cast into a slot */
    MESSAGE_RETURN,    /* gives the slot back, and asks whether it was still ours */
    /* To a relay. */
    MESSAGE_OPEN,  /* asks for the metadata of its manifest */
    MESSAGE_REACH, /* is held until that many bytes have landed there */
    MESSAGE_LEAVE
};

#define MESSAGE_HEAD_SIZE 17

/* What a reply to BEGIN says of the version that it gives. */
enum version_state { VERSION_PINNED, VERSION_COMING };

#define CAST_SLOT_BYTES (2 * MIB)
#define CAST_SLOTS 16
#define CAST_BOX_SIZE(rank) (5 + 16 * (size_t)(rank))
#define CAST_LIST_BYTES (19 * KIB)
#define MAX_CAST_BOXES 1024

#define MAX_OFFER (16 * KIB) /* a relay's key and its metadata */
#define FINGERPRINT_SIZE 16
