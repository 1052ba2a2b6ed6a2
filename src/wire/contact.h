/* What it takes to reach an agent and be let in. A contact never changes while the agent lives. */
#pragma once

#include "loop/options.h"
#include "platform/system.h"

#include <string.h>

#define TOKEN_SIZE 16

/* The dialler shows the client token and the listener answers with the server token, so a process
 * that has taken over an address cannot pose as the agent. */
struct identity {
    uint8_t incarnation[TL_INCARNATION_SIZE];
    uint8_t client_token[TOKEN_SIZE];
    uint8_t server_token[TOKEN_SIZE];
};

struct contact {
    char name[TL_MAX_NAME + 1];
    struct identity identity;
    int64_t started_at; /* on its host's wall clock, so only a guess at which of two is newer */
    struct place place;
    bool encrypts;
    struct {
        size_t size;          /* 0 if the agent does not offer this transport */
        const uint8_t *bytes; /* borrowed, as from the metadata that was parsed */
    } addresses[MAX_TRANSPORTS];
};

static inline size_t contact_address_bytes(const struct contact *contact)
{
    size_t size = 0;
    for (size_t i = 0; i < MAX_TRANSPORTS; i++)
        size += contact->addresses[i].size;
    return size;
}

/* Copies the addresses to `storage`, which has room for contact_address_bytes(), and points the
 * contact at the copies. */
static inline void contact_keep_addresses(struct contact *contact, uint8_t *storage)
{
    for (size_t i = 0; i < MAX_TRANSPORTS; i++) {
        if (contact->addresses[i].size)
            memcpy(storage, contact->addresses[i].bytes, contact->addresses[i].size);
        contact->addresses[i].bytes = storage;
        storage += contact->addresses[i].size;
    }
}
