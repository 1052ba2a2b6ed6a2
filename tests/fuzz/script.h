/* Turning a fuzzer's input into frames. It could never guess a key or an address, so it picks them
 * from a list. */
#pragma once

#include "fuzz.h"
#include "support/raw_link.h"

#define SCRIPT_WORDS 8

/* words[0] is an address in the region whose key is words[1]. Then it hangs up. */
void send_script(struct raw_link *link, struct reader *input, const uint64_t words[SCRIPT_WORDS]);
