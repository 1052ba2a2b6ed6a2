/* The inside of a borrower, for borrower.c and validation.c. */
#pragma once

#include "gpu/borrower.h"
#include "platform/containers.h"

struct borrowed_name {
    uint64_t key, gpu;
};

struct borrowed_chunk {
    uint64_t address, size, id; /* the owner's */
    uint64_t listing;           /* the latest that has it */
};

struct borrowed {
    struct borrowed_name name;
    UT_hash_handle hh;
    struct device_mapping *mapping; /* NULL if it could not be made */
    struct window window;
    struct borrowed_chunk *chunks; /* in order; none unless it was mapped chunk by chunk */
    size_t chunk_count;
    enum refusal end; /* REFUSAL_RECALLED or REFUSAL_SWAPPED, once it is to be returned */
    char reason[MAX_REASON + 1];
};

struct borrower {
    int socket;
    int64_t patience;
    bool is_remote;
    bool has_ended; /* the lender has gone, or is no longer listened to */
    bool has_returns;
    struct borrowed *table;
    int64_t forget_at; /* 0 unless the table has failures to map another host's memory */

    struct validation *asking; /* whose question has yet to be answered */
    struct validation idle;
    int64_t idle_due; /* 0 unless chunks may be mapped */
    uint64_t listings;
};

struct borrowed *borrower_find(const struct borrower *borrower, uint64_t key, int gpu);
void borrower_send(struct borrower *borrower, const void *message, size_t size);
/* Acts on whatever has arrived. */
void borrower_listen(struct borrower *borrower);
enum refusal borrower_unanswered(void);
