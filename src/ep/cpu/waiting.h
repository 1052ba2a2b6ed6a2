/* How CPU steps publish a sequence number to a peer, and wait for the peer's. */
#pragma once

#include "ep/steps/layout.h"

void ep_publish(const struct ep_context *context, tl_u32 peer, tl_u64 sequence);

/* 0 once the peer's sequence number reaches `wanted`; otherwise the state of the lost peer. */
tl_u32 ep_await(const struct ep_context *context, tl_u32 peer, tl_u64 wanted, tl_u64 until);
