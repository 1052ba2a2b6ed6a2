/* Serves metadata by address, from a thread of its own that sleeps in poll().
 *
 * The thread alone touches the listener, and takes the agent's lock only as any caller of the API
 * does, so handshakes never delay a transfer. It waits for no single visit, and their number and
 * their time are bounded.
 */
#pragma once

struct listener;

/* Ends the thread and frees the listener. Call it without the agent's lock. */
void listener_stop(struct listener *listener);
