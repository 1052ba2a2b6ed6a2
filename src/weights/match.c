#include "weights/match.h"

struct name {
    UT_hash_handle hh;
    size_t first, count; /* of `matches->holders` */
    uint64_t order;
    XXH128_hash_t place; /* equal for two names that are one tensor at every source */
};

/* Shards that are alike in some way, by a digest of that. */
struct alike {
    UT_hash_handle hh;
    XXH128_hash_t digest;
    const struct shard *first;
};

struct matcher {
    struct matches *matches;
    const struct shards *wanted;
    const struct source *sources;
    size_t source_count;
    const char *where;
    struct name *names, *name_pool, **name_of; /* `name_of` is by wanted shard */
    struct alike *alikes, *alike_pool;
    size_t alike_count;
};

/* A digest of `seed`, the shard's dtype and box, and if asked, where its elements are. */
static XXH128_hash_t digest_of(const struct shard *shard, XXH128_hash_t seed, bool has_place)
{
    uint64_t words[5 + 4 * TL_MAX_DIMENSIONS] = {seed.low64, seed.high64, shard->dtype,
                                                 has_place ? shard->region : 0,
                                                 has_place ? shard->start : 0};
    size_t count = 5;
    for (unsigned axis = 0; axis < shard->rank; axis++) {
        words[count++] = shard->full_shape[axis];
        words[count++] = shard->offset[axis];
        words[count++] = shard->shape[axis];
        words[count++] = has_place ? (uint64_t)shard->strides[axis] : 0;
    }
    return XXH3_128bits(words, count * sizeof *words);
}

static tl_status list_names(struct matcher *matcher)
{
    struct name *next = matcher->name_pool;
    for (size_t i = 0; i < matcher->wanted->count; i++) {
        const char *text = matcher->wanted->at[i].name;
        unsigned hash, length = (unsigned)strlen(text);
        struct name *name;
        HASH_VALUE(text, length, hash);
        HASH_FIND_BYHASHVALUE(hh, matcher->names, text, length, hash, name);
        if (!name) {
            name = next++;
            HASH_ADD_KEYPTR_BYHASHVALUE(hh, matcher->names, text, length, hash, name);
        }
        if (!HASH_ADDED(name, hh))
            return FAIL_NO_MEMORY("a list of names");
        matcher->name_of[i] = name;
    }
    return TL_OK;
}

/* Sorts the sources' shards by the wanted name that they have. Names take turns by source, so that
 * a pull draws on the stages of a pipeline at once. */
static tl_status group_holders(struct matcher *matcher, size_t held_count)
{
    struct name **names = malloc((held_count + 1) * sizeof(struct name *)), **next = names;
    if (!names)
        return FAIL_NO_MEMORY("a list of names");
    for (size_t source = 0; source < matcher->source_count; source++) {
        const struct shards *held = &matcher->sources[source].manifest.shards;
        for (size_t i = 0; i < held->count; i++, next++) {
            HASH_FIND_STR(matcher->names, held->at[i].name, *next);
            if (*next && !(*next)->count++)
                (*next)->order = i * TL_MAX_PUBLISHERS + source;
        }
    }
    size_t total = 0;
    for (struct name *name = matcher->names; name; name = name->hh.next) {
        name->first = total;
        total += name->count;
        name->count = 0;
    }
    next = names;
    for (size_t source = 0; source < matcher->source_count; source++) {
        const struct shards *held = &matcher->sources[source].manifest.shards;
        for (const struct shard *shard = held->at; shard < held->at + held->count; shard++) {
            struct name *name = *next++;
            if (!name)
                continue;
            matcher->matches->holders[name->first + name->count++] = shard;
            name->place = digest_of(shard, name->place, true);
        }
    }
    free((void *)names);
    return TL_OK;
}

static bool have_one_shape(const struct shard *a, const struct shard *b)
{
    return a->rank == b->rank && !memcmp(a->full_shape, b->full_shape, a->rank * sizeof(uint64_t));
}

static tl_status check_holders(const struct matcher *matcher, const struct need *need)
{
    char ours[BOX_TEXT_SIZE], theirs[BOX_TEXT_SIZE];
    const struct shard *shard = need->shard;
    for (size_t i = 0; i < need->holder_count; i++) {
        const struct shard *held = need->holders[i], *first = need->holders[0];
        const char *holder = tl_peer_name(matcher->sources[held->source].peer);
        if (!have_one_shape(shard, held))
            return FAIL(TL_ERR_INVALID, "'%s' has the shape %s here, and %s at '%s'", shard->name,
                        box_format(shard->rank, NULL, shard->full_shape, ours),
                        box_format(held->rank, NULL, held->full_shape, theirs), holder);
        if (held->dtype != first->dtype)
            return FAIL(TL_ERR_INVALID, "'%s' is %s at '%s', and %s at '%s'", shard->name,
                        tl_dtype_name(first->dtype),
                        tl_peer_name(matcher->sources[first->source].peer),
                        tl_dtype_name(held->dtype), holder);
        if (held->dtype != shard->dtype &&
            !(dtype_is_castable(held->dtype) && dtype_is_castable(shard->dtype)))
            return FAIL(TL_ERR_INVALID,
                        "'%s' is %s here, and %s at '%s'; only float32, bfloat16 and float16 are "
                        "cast into one another",
                        shard->name, tl_dtype_name(shard->dtype), tl_dtype_name(held->dtype),
                        holder);
    }
    return TL_OK;
}

/* Names that nobody holds come last. */
static int by_order(const void *left, const void *right)
{
    const struct need *a = left, *b = right;
    if (a->order != b->order)
        return a->order < b->order ? -1 : 1;
    int order = a->holder_count
                    ? memcmp(a->shard->offset, b->shard->offset, a->shard->rank * sizeof(uint64_t))
                    : 0;
    return order ?: (a->shard > b->shard) - (a->shard < b->shard);
}

/* Gives the first shard that had this digest, which is `shard` if there was none. */
static tl_status first_alike(struct matcher *matcher, XXH128_hash_t digest,
                             const struct shard *shard, const struct shard **first)
{
    struct alike *alike;
    HASH_FIND_BYHASHVALUE(hh, matcher->alikes, &digest, sizeof digest, (unsigned)digest.low64,
                          alike);
    if (!alike) {
        alike = &matcher->alike_pool[matcher->alike_count++];
        *alike = (struct alike){.digest = digest, shard};
        HASH_ADD_BYHASHVALUE(hh, matcher->alikes, digest, sizeof digest, (unsigned)digest.low64,
                             alike);
    }
    *first = alike->first;
    return HASH_ADDED(alike, hh) ? TL_OK : FAIL_NO_MEMORY("a list of tensors");
}

/* Keeps the need, unless it is empty or is tied to an earlier one. A tensor that has several names
 * here needs only one of them at the sources, as in a safetensors file. */
static tl_status admit(struct matcher *matcher, struct need need)
{
    struct matches *matches = matcher->matches;
    const struct shard *shard = need.shard, *first = shard;
    tl_status status =
        shard->region
            ? first_alike(matcher, digest_of(shard, (XXH128_hash_t){0}, true), shard, &first)
            : TL_OK;
    if (status || first != shard)
        return status;
    if (!need.holder_count)
        return FAIL(TL_ERR_NOT_FOUND, "no tensor is named '%s' %s", shard->name, matcher->where);
    if (!shard->region)
        return TL_OK;
    XXH128_hash_t place = matcher->name_of[shard - matcher->wanted->at]->place;
    if ((status = first_alike(matcher, digest_of(shard, place, false), shard, &first)))
        return status;
    if (first != shard) {
        matches->copies[matches->copy_count++] = (struct copy){shard, first};
        return TL_OK;
    }
    struct box box = shard_box(shard);
    matches->needs[matches->count++] = need;
    matches->bytes += box_volume(&box) * tl_dtype_size(shard->dtype);
    return TL_OK;
}

static tl_status list_needs(struct matcher *matcher)
{
    struct matches *matches = matcher->matches;
    size_t count = matcher->wanted->count;
    tl_status status = TL_OK;
    for (size_t i = 0; i < count && !status; i++) {
        const struct name *name = matcher->name_of[i];
        matches->needs[i] = (struct need){&matcher->wanted->at[i], matches->holders + name->first,
                                          name->count, name->count ? name->order : UINT64_MAX};
        status = check_holders(matcher, &matches->needs[i]);
    }
    if (!status)
        qsort(matches->needs, count, sizeof *matches->needs, by_order);
    for (size_t i = 0; i < count && !status; i++)
        status = admit(matcher, matches->needs[i]);
    return status;
}

tl_status matches_make(struct matches *matches, const struct shards *wanted,
                       const struct source *sources, size_t source_count, const char *where)
{
    size_t held_count = 0, most = wanted->count + 1;
    for (size_t i = 0; i < source_count; i++)
        held_count += sources[i].manifest.shards.count;
    *matches = (struct matches){.needs = malloc(most * sizeof *matches->needs),
                                .copies = malloc(most * sizeof *matches->copies),
                                .holders = malloc((held_count + 1) * sizeof(struct shard *))};
    struct matcher matcher = {matches,
                              wanted,
                              sources,
                              source_count,
                              where,
                              .name_pool = calloc(most, sizeof(struct name)),
                              .name_of = malloc(most * sizeof(struct name *)),
                              .alike_pool = malloc(2 * most * sizeof(struct alike))};
    tl_status status = matches->needs && matches->copies && matches->holders && matcher.name_pool &&
                               matcher.name_of && matcher.alike_pool
                           ? list_names(&matcher) ?: group_holders(&matcher, held_count) ?: list_needs(&matcher)
                           : FAIL_NO_MEMORY("a plan");
    HASH_CLEAR(hh, matcher.names);
    HASH_CLEAR(hh, matcher.alikes);
    free(matcher.name_pool);
    free((void *)matcher.name_of);
    free(matcher.alike_pool);
    return status;
}

tl_status match_relay(struct matches *matches, const struct matches *own,
                      const struct source *relay)
{
    const struct shards *held = &relay->manifest.shards;
    *matches =
        (struct matches){malloc((own->count + 1) * sizeof *matches->needs), .bytes = own->bytes,
                         .holders = malloc((own->count + 1) * sizeof(struct shard *))};
    if (!matches->needs || !matches->holders)
        return FAIL_NO_MEMORY("a plan");
    for (size_t i = 0; i < own->count; i++) {
        const struct shard *shard = own->needs[i].shard;
        if (i >= held->count || !have_one_shape(shard, &held->at[i]) ||
            shard->dtype != held->at[i].dtype)
            return FAIL(TL_ERR_PROTOCOL, "'%s' relays other tensors", tl_peer_name(relay->peer));
        matches->holders[i] = &held->at[i];
        matches->needs[matches->count++] = (struct need){shard, &matches->holders[i], 1};
    }
    return TL_OK;
}

void matches_free(struct matches *matches)
{
    free(matches->needs);
    free(matches->copies);
    free((void *)matches->holders);
    *matches = (struct matches){0};
}

XXH128_hash_t matches_fingerprint(const struct matches *matches, const struct source *sources,
                                  size_t source_count)
{
    XXH128_hash_t digest = {0};
    for (size_t i = 0; i < source_count; i++)
        digest = XXH3_128bits_withSeed(&digest, sizeof digest, sources[i].key);
    for (const struct need *need = matches->needs; need < matches->needs + matches->count; need++) {
        digest.low64 ^= need->order; /* which stands for its name */
        digest = digest_of(need->shard, digest, false);
    }
    return digest;
}
