/* What a borrower and a lender of GPU memory say to each other, over a socket pair of their own.
 *
 * The borrower asks one thing at a time. The lender answers, and recalls a loan when its region is
 * deregistered; the borrower returns it once it has unmapped it. Closing the socket returns all
 * loans, and so does dying. Both ends share a kernel, and so a byte order.
 */
#pragma once

#include "memory/device/device.h"
#include "wire/frames.h"

enum loan_message_kind {
    /* From the borrower. */
    LOAN_ASK = 1,   /* answered by OFFER, GONE or REFUSED */
    LOAN_ASK_CHUNK, /* the next one of the latest offer; answered by CHUNK, GONE or REFUSED */
    LOAN_RETURNED,
    LOAN_ASK_FILE, /* for a whole allocation of shareable host memory; answered by FILE or GONE */
    /* From the lender. */
    LOAN_OFFER,
    LOAN_CHUNK, /* with a descriptor */
    LOAN_FILE,  /* with a descriptor; it is never recalled */
    LOAN_GONE,
    LOAN_REFUSED,
    LOAN_RECALL
};

struct loan_message {
    uint64_t kind, key;
    uint64_t address, size; /* of the region, or of the chunk */
    struct device_offer offer;
    char reason[MAX_REASON + 1];
};
