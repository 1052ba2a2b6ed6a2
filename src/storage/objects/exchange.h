/* The callbacks through which libcurl moves one attempt's bytes. */
#pragma once

#include "http.h"

/* A place in scattered memory. The parts are left as they are, for the next attempt. */
struct place {
    const struct iovec *part;
    size_t offset;
    bool is_file_backed;
};

/* All zeroes once its request is only awaited: the callbacks then give and keep nothing. */
struct exchange {
    tl_job *job;
    struct request *request;
    struct reply *reply;
    struct place place;
    uint64_t sent;
    uint64_t events; /* grows whenever bytes move */
    bool is_range_checked;
    enum outcome verdict; /* why a callback stopped the attempt; otherwise ANSWERED */
};

void reply_clear(struct reply *reply);
void exchange_attach(struct exchange *exchange, CURL *easy);

/* Judges a download whose body has ended. */
enum outcome exchange_finish_download(struct exchange *exchange);
