/* Endpoints as people type them: "host", "host:2379/" or "HTTPS://[::1]:2379", in a list. */
#pragma once

#include "gateway.h"

/* Fills the client's endpoints from its setup. */
tl_status endpoints_parse(struct client *client);
