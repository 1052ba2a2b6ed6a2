/* What it takes to reach an agent and be let in. A contact never changes while the agent lives. */
#pragma once

#include "loop/options.h"
#include "platform/system.h"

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
        size_t size; /* 0 if the agent does not offer this transport */
        uint8_t bytes[TL_MAX_ADDRESS];
    } addresses[MAX_TRANSPORTS];
};
