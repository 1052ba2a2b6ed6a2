/* The callbacks through which libcurl moves one attempt's bytes. */
#pragma once

#include "http.h"

/* A position in scattered memory. The parts are left as they are, for the next attempt. */
struct cursor {
    const struct iovec *part;
    size_t offset;
    bool is_file_backed;
};

/* Zeroed once the request is left unacknowledged: the callbacks then send and store nothing. */
struct exchange {
    tl_job *job;
    struct request *request;
    struct reply *reply;
    struct cursor cursor;
    uint64_t sent;
    uint64_t events; /* grows whenever bytes move */
    bool is_range_checked;
    enum outcome stop_reason; /* why a callback stopped the attempt; otherwise ANSWERED */
};

void reply_clear(struct reply *reply);
void exchange_attach(struct exchange *exchange, CURL *easy);

/* The outcome of a download whose body has ended. */
enum outcome exchange_finish_download(struct exchange *exchange);
