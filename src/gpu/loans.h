/* What a borrower and a lender of GPU memory say to each other, over a socket pair of their own.
 * Between hosts, a lane relays the messages, and they carry no descriptors.
 *
 * The borrower asks one thing at a time. The lender answers, and recalls a loan when its region is
 * deregistered; the borrower returns it once it has unmapped it. Closing the socket returns all
 * loans, and so does dying. Every supported processor lays these structures out alike.
 */
#pragma once

#include "memory/device/device.h"
#include "wire/frames.h"

#define MAX_LOANS 65536
#define MAX_VALIDATED 512 /* chunks in one question */

enum loan_message_kind {
    /* From the borrower. */
    LOAN_ASK = 1,   /* answered by OFFER, GONE, SWAPPED or REFUSED */
    LOAN_ASK_CHUNK, /* the next one of the latest offer; answered by CHUNK, or as above */
    LOAN_RETURNED,
    LOAN_ASK_FILE, /* for a whole allocation of shareable host memory; answered by FILE or GONE */
    LOAN_VALIDATE, /* a `loan_validation`; answered by VALID, INVALID or CHANGED */
    /* From the lender. */
    LOAN_OFFER,
    LOAN_CHUNK, /* with a descriptor, unless the offer is of fabric handles */
    LOAN_FILE,  /* with a descriptor; it is never recalled */
    LOAN_GONE,
    LOAN_SWAPPED, /* the region has no pages now */
    LOAN_REFUSED,
    LOAN_RECALL,
    LOAN_VALID,
    LOAN_INVALID, /* a region has gone */
    LOAN_CHANGED  /* a chunk has other pages, or none */
};

struct loan_message {
    uint64_t kind, key;
    uint64_t address, size; /* of the region */
    union {
        struct device_offer offer;
        struct device_chunk chunk;
        char reason[MAX_REASON + 1];
    };
};

/* A chunk of a region, as it was when the borrower mapped it. */
struct chunk_name {
    uint64_t key, address, id;
};

/* Only `count` chunks are sent. */
struct loan_validation {
    uint64_t kind, count;
    struct chunk_name chunks[MAX_VALIDATED];
};

static inline size_t loan_validation_size(size_t count)
{
    return offsetof(struct loan_validation, chunks) + count * sizeof(struct chunk_name);
}
