/* Matching the tensors that a pull wants with those that its sources hold, by name. */
#pragma once

#include "weights/manifest.h"

/* A publisher, a relay, or the store of a load. */
struct source {
    tl_peer *peer;
    uint64_t key;        /* of its callee */
    tl_region_id region; /* that holds its manifest */
    uint64_t region_size;
    struct manifest manifest;
    tl_peer *memory; /* the owner of the manifest's regions */
    struct remote_call call;
};

/* A shard to fill, which is not empty, and the shards of its name at the sources. */
struct need {
    const struct shard *shard;
    const struct shard **holders; /* shared by the needs of one name; planning reorders them */
    size_t holder_count;
    uint64_t order;
};

struct matches {
    /* Their order follows the sources' own, so it is the same for every pull of these shards. */
    struct need *needs;
    size_t count;
    uint64_t bytes;
    /* Shards that are tied at the sources, and apart here. Only `from` is among the needs. */
    struct copy {
        const struct shard *to, *from;
    } *copies;
    size_t copy_count;
    const struct shard **holders;
};

/* `where` completes "no tensor is named 'x' ...". Free the matches after any result. */
tl_status matches_make(struct matches *matches, const struct shards *wanted,
                       const struct source *sources, size_t source_count, const char *where);
/* Matches the same needs with a relay's shards, which stand in their order. */
tl_status match_relay(struct matches *matches, const struct matches *own,
                      const struct source *relay);
void matches_free(struct matches *matches);

/* Equal for two pulls that want the same bytes of the same models. Nobody who lacks one of the
 * models' keys can make it. */
XXH128_hash_t matches_fingerprint(const struct matches *matches, const struct source *sources,
                                  size_t source_count);
