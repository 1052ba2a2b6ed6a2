/* How steps on the host tell a peer of a stamp, and wait for the peer's. */
#pragma once

#include "ep/steps/layout.h"

void ep_publish(const struct ep_site *site, tl_u32 peer, tl_u64 stamp);

/* 0 once the peer's stamp is at least `wanted`; otherwise, why it is lost. */
tl_u32 ep_await(const struct ep_site *site, tl_u32 peer, tl_u64 wanted, tl_u64 until);
