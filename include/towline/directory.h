/* Agents find each other by name, through etcd. towline.h gives the conventions, and docs/etcd.md
 * the options.
 *
 * An entry is an agent's metadata under a label. Whoever can read it may use the regions in it.
 *
 * Calls that take a tl_patience block, and try every endpoint again until it runs out. One that
 * fails after its request was sent may still have taken effect. Their errors: TL_ERR_UNREACHABLE,
 * TL_ERR_DENIED, TL_ERR_PROTOCOL, TL_ERR_CANCELLED.
 */
#ifndef TOWLINE_DIRECTORY_H
#define TOWLINE_DIRECTORY_H

#include <towline/towline.h>

#ifdef __cplusplus
extern "C" {
#endif

/* The label of full metadata. To fetch or watch, NULL and "" mean this one. */
#define TL_FULL_LABEL "metadata"

typedef struct tl_directory tl_directory;

typedef struct tl_directory_change {
    char name[TL_MAX_NAME + 1];
    char label[TL_MAX_NAME + 1];
    int is_present; /* new metadata was loaded; otherwise the entry has expired or was withdrawn */
} tl_directory_change;

/* An option that is empty or left out takes its value from TOWLINE_ETCD_<NAME>. It waits for no
 * network. Errors: TL_ERR_UNSUPPORTED without the etcd plugin. */
TL_API tl_status tl_directory_open(tl_agent *agent, const tl_option *options, size_t option_count,
                                   tl_directory **directory);

/* Ends the watches, and gives etcd up to a second to remove our entries. Peers stay loaded. Closing
 * the agent does this too, and closing again does nothing. */
TL_API void tl_directory_close(tl_directory *directory);

/* Gives up the handle. The directory stays open until it or its agent is closed. */
TL_API void tl_directory_release(tl_directory *directory);

/* Stores the agent's metadata as it is now, in place of any earlier entry. A thread keeps it alive,
 * and puts it back if etcd loses it. Errors: TL_ERR_LIMIT if it is too large for etcd. */
TL_API tl_status tl_directory_publish(tl_directory *directory, const tl_patience *patience);

/* Publishes only the given regions, under a label. Errors: TL_ERR_NOT_FOUND. */
TL_API tl_status tl_directory_publish_partial(tl_directory *directory, const char *label,
                                              const tl_region_id *regions, size_t count,
                                              const tl_patience *patience);

/* Removes our entry with that label, if there is one; with NULL, all of them. */
TL_API tl_status tl_directory_withdraw(tl_directory *directory, const char *label,
                                       const tl_patience *patience);

/* Waits for the entry, loads it, and gives a handle to release.
 * Errors: TL_ERR_NOT_FOUND if it never came, TL_ERR_STALE if only a replaced incarnation's did, and
 * those of tl_peer_add(). */
TL_API tl_status tl_directory_fetch(tl_directory *directory, const char *name, const char *label,
                                    const tl_patience *patience, tl_peer **peer);

/* Loads the entry now and whenever it appears or changes, and removes the peer when the last of its
 * watched entries has gone. If `peer` is NULL, this waits for etcd but not for the entry; otherwise
 * it is also a fetch. */
TL_API tl_status tl_directory_watch(tl_directory *directory, const char *name, const char *label,
                                    const tl_patience *patience, tl_peer **peer);

/* When this returns, that watch does nothing more, if there was one. The peer stays loaded. */
TL_API tl_status tl_directory_unwatch(tl_directory *directory, const char *name, const char *label);

/* Takes the oldest change that a watch has made, or gives TL_PENDING when the timeout passes. Only
 * the latest of each watch is kept, so nobody has to take them. */
TL_API tl_status tl_directory_next_change(tl_directory *directory, int64_t timeout,
                                          tl_directory_change *change, size_t change_size);

#ifdef __cplusplus
}
#endif

#endif
