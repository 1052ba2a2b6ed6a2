/* A TCP proxy on loopback that can refuse connections, hold bytes back and cut links. An agent gets
 * it in front of itself by advertising its port. There is one at a time. */
#pragma once

#include "support/check.h"

#define EVERY_LANE (-1)

enum flow { TO_TARGET, TO_INITIATOR };

/* Reserves a port, where connections are refused until proxy_forward(). */
uint16_t proxy_open(void);
void proxy_forward(uint16_t target_port);
void proxy_close(void);

/* On the links that are up now, lets about `allowance` more bytes pass that way and holds the rest.
 * Later links are not held. Lanes are numbered in the order in which they connected. */
void proxy_hold(int lane, enum flow flow, size_t allowance);
bool proxy_is_holding(void);
void proxy_release(void);

/* Closes every link, and loses what was held. */
void proxy_cut(void);

/* Closes one link. */
void proxy_cut_lane(int lane);

/* Links that both ends have not yet finished with. */
size_t proxy_links(void);
