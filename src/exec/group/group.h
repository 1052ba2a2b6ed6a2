/* A group is a transfer with no bytes of its own. It owns parts, which are ordinary transfers, and
 * a notifier for each of their peers: an empty transfer that carries the group's notification.
 *
 * All are started with the group, and each counts as a use of its memory, so the group is published
 * last. Notifiers are dispatched once every part has succeeded. One failure fails the rest.
 */
#pragma once

#include "transfer/transfer.h"

/* Each of these does for the members what transfer.c has done for the group. */

/* Has no effect if it fails. */
tl_status group_prepare(struct group *group);
void group_start(struct group *group, int64_t now);
/* May drop the lock, and may free a detached group. */
void group_dispatch(struct group *group);
/* The group has its outcome. */
void group_forget(struct group *group);
void group_destroy(struct group *group);

/* Of a live group: whether any peer has its notification, or may yet get it. */
bool group_may_have_notified(const struct group *group);

/* May free a detached group, and the member with it. */
void group_member_ended(struct group *group, const tl_transfer *member);

/* Adds up the parts. */
void group_describe(const struct group *group, tl_transfer_info *info);
int group_gpu(const struct group *group);
uint64_t group_segments(const struct group *group);
