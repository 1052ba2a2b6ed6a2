/* Layouts, and the cursors that read them, against plain lists of blocks. */
#include "layout/layout.h"
#include "support/fixture.h"

#define REGION_SIZE (64 * KIB)
#define MAX_BLOCKS 4000
#define MAX_RUNS 8

/* A layout beside its expansion. */
struct model {
    tl_layout *layout;
    size_t count;
    struct piece blocks[MAX_BLOCKS];
};

static void add_block(struct model *model, struct piece block)
{
    require(model->count < MAX_BLOCKS);
    model->blocks[model->count++] = block;
}

static void make_from_runs(struct model *model)
{
    const struct pool *pool = random_below(2) ? &us.main : &us.spare;
    bool by_address = random_below(2), same_size = random_below(2);
    uint64_t base = (uintptr_t)pool->bytes, usual_size = 1 + random_below(20);
    tl_run runs[MAX_RUNS];
    size_t count = random_below(MAX_RUNS + 1);
    for (size_t i = 0; i < count; i++) {
        tl_run *run = &runs[i];
        *run = (tl_run){random_below(1000) + (by_address ? base : 0),
                        same_size ? usual_size : random_below(4) * random_below(8),
                        random_below(24), random_below(2) ? random_below(3) : random_below(250)};
        if (i && random_below(3) == 0) /* continues the one before, so the two can merge */
            *run = (tl_run){run[-1].start + run[-1].count * run[-1].stride, run[-1].size,
                            run[-1].stride, run->count};
        for (uint64_t block = 0; block < run->count; block++)
            add_block(model,
                      (struct piece){pool->id,
                                     run->start + block * run->stride + (by_address ? 0 : base),
                                     run->size});
    }
    assert_ok(
        tl_layout_create(self, by_address ? TL_BY_ADDRESS : pool->id, runs, count, &model->layout));
}

static void make_selection(struct model *model, const struct model *parent)
{
    int64_t indices[MAX_BLOCKS / 2];
    size_t count = parent->count ? random_below(COUNT_OF(indices)) : 0;
    for (size_t i = 0; i < count; i++) {
        indices[i] = i && random_below(2) ? (indices[i - 1] + 1) % (int64_t)parent->count
                                          : (int64_t)random_below(parent->count);
        add_block(model, parent->blocks[indices[i]]);
    }
    assert_ok(tl_layout_select(parent->layout, indices, count, TL_INT64, &model->layout));
}

static void make_slice(struct model *model, const struct model *parent)
{
    int64_t size = (int64_t)parent->count, step = (int64_t)random_below(9) - 3;
    int64_t first = size ? (int64_t)random_below(parent->count) : 0;
    size_t most = random_below(MAX_BLOCKS / 2);
    for (int64_t at = first; at >= 0 && at < size && model->count < most; at += step)
        add_block(model, parent->blocks[at]);
    assert_ok(tl_layout_slice(parent->layout, (uint64_t)first, model->count, step, &model->layout));
}

static void make_join(struct model *model, const struct model *first, const struct model *second)
{
    for (size_t i = 0; i < first->count + second->count; i++)
        add_block(model, i < first->count ? first->blocks[i] : second->blocks[i - first->count]);
    assert_ok(tl_layout_join((tl_layout *[]){first->layout, second->layout}, 2, &model->layout));
}

/* Consumes a piece from the list, which must hold the same bytes next. */
static void assert_comes_next(const struct model *model, struct cursor *at, struct piece piece)
{
    require(piece.size > 0);
    while (piece.size) {
        require(at->block < model->count);
        const struct piece *block = &model->blocks[at->block];
        uint64_t size = MIN(piece.size, block->size - at->offset);
        require(!size || (piece.key == block->key && piece.address == block->address + at->offset));
        piece.address += size;
        piece.size -= size;
        at->offset += size;
        if (at->offset == block->size)
            *at = (struct cursor){at->block + 1, 0};
    }
}

static void assert_matches(const struct model *model)
{
    static struct pieces pieces, after_skipping;
    uint64_t left = 0;
    for (size_t i = 0; i < model->count; i++)
        left += model->blocks[i].size;
    assert_int_equal(tl_layout_blocks(model->layout), model->count);
    assert_int_equal(tl_layout_bytes(model->layout), left);
    struct cursor walking = {0}, skipping = {0}, expected = {0};
    for (uint64_t bytes; left; left -= bytes) {
        uint64_t wanted = random_below(3) ? 1 + random_below(left) : left;
        bytes = layout_reach(model->layout, walking, wanted);
        require(bytes > 0 && bytes <= wanted);
        layout_walk(model->layout, &walking, bytes, &pieces);
        layout_walk(model->layout, &(struct cursor){skipping.block, skipping.offset}, bytes,
                    &after_skipping);
        layout_skip(model->layout, &skipping, bytes);
        require(pieces.count <= MAX_PIECES && pieces.count == after_skipping.count);
        assert_same_bytes(pieces.at, after_skipping.at, pieces.count * sizeof *pieces.at);
        uint64_t total = 0;
        for (const struct piece *piece = pieces.at; piece < pieces.at + pieces.count; piece++) {
            require(piece == pieces.at || piece->key != piece[-1].key ||
                    piece->address != piece[-1].address + piece[-1].size);
            assert_comes_next(model, &expected, *piece);
            total += piece->size;
        }
        assert_int_equal(total, bytes);
    }
}

TEST(layouts_made_from_one_another_match_their_expansions)
{
    enum { KEPT = 6 };
    static struct model models[KEPT], made;
    open_us("", REGION_SIZE);
    for (size_t i = 0; i < KEPT; i++)
        make_from_runs(&models[i]);
    for (int round = 0; round < ROUNDS(10000, 1000); round++) {
        const struct model *one = &models[random_below(KEPT)], *other = &models[random_below(KEPT)];
        uint64_t choice = random_below(4);
        made.count = 0;
        if (choice == 0)
            make_selection(&made, one);
        else if (choice == 1)
            make_slice(&made, one);
        else if (choice == 2 && one->count + other->count <= MAX_BLOCKS)
            make_join(&made, one, other);
        else
            make_from_runs(&made);
        assert_matches(&made);
        struct model *replaced = &models[random_below(KEPT)];
        tl_layout_release(replaced->layout);
        *replaced = made;
    }
    for (size_t i = 0; i < KEPT; i++)
        tl_layout_release(models[i].layout);
}

static uint64_t offset_of_block(const tl_layout *layout, uint64_t block)
{
    const struct run *run = layout->table.runs;
    return layout_block(layout, block, &run).address - (uintptr_t)us.main.bytes;
}

TEST(every_index_type_is_read_at_its_own_width_and_sign)
{
    const struct {
        tl_index_type type;
        const void *indices; /* 5, one in range, and one that is not */
        uint64_t second;
        const char *refusal;
    } cases[] = {
        {TL_INT8, (int8_t[]){5, 127, -1}, 127, "index -1 at position 2"},
        {TL_INT16, (int16_t[]){5, 32767, -32768}, 32767, "index -32768 at"},
        {TL_INT32, (int32_t[]){5, 49999, -7}, 49999, "index -7 at"},
        {TL_INT64, (int64_t[]){5, 49999, (1LL << 32) + 3}, 49999, "index 4294967299 at"},
        {TL_INT64, (int64_t[]){5, 0, INT64_MIN}, 0, "index -9223372036854775808 at"},
        {TL_UINT8, (uint8_t[]){5, 255, 0}, 255, NULL},
        {TL_UINT16, (uint16_t[]){5, 40000, 50000}, 40000, "index 50000 at"},
        {TL_UINT32, (uint32_t[]){5, 49999, UINT32_MAX}, 49999, "index 4294967295 at"},
        {TL_UINT64, (uint64_t[]){5, 49999, UINT64_MAX}, 49999, "index 18446744073709551615 at"},
    };
    open_us("", REGION_SIZE);
    tl_layout *all = layout_of(self, us.main.id, (tl_run){0, 1, 1, 50000}), *picked;
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        assert_ok(tl_layout_select(all, cases[i].indices, 2, cases[i].type, &picked));
        assert_int_equal(offset_of_block(keep_layout(picked), 0), 5);
        assert_int_equal(offset_of_block(picked, 1), cases[i].second);
        if (cases[i].refusal)
            assert_fails(tl_layout_select(all, cases[i].indices, 3, cases[i].type, &picked),
                         TL_ERR_RANGE, cases[i].refusal);
    }
    assert_fails(tl_layout_select(all, cases[0].indices, 1, (tl_index_type)3, &picked),
                 TL_ERR_INVALID, "index type");
}

TEST(a_negative_index_is_refused_however_many_blocks_there_are)
{
    open_us("", REGION_SIZE);
    tl_layout *most = layout_of(self, us.main.id, (tl_run){0, 1, 0, TL_MAX_BLOCKS}), *picked;
    assert_fails(tl_layout_select(most, &(int32_t){-2}, 1, TL_INT32, &picked), TL_ERR_RANGE, "-2");
    assert_fails(tl_layout_join((tl_layout *[]){most, most}, 2, &picked), TL_ERR_LIMIT, "blocks");
}

TEST(eight_million_blocks_in_200_rows_stay_200_runs)
{
    enum { ROWS = 200, BLOCKS_PER_ROW = 40000 };
    open_us("", REGION_SIZE);
    tl_run rows[ROWS];
    for (size_t i = 0; i < ROWS; i++)
        rows[i] = (tl_run){i * 7, 64, 1, BLOCKS_PER_ROW};
    tl_layout *layout, *half, *joined;
    assert_ok(tl_layout_create(self, us.main.id, rows, ROWS, &layout));
    assert_int_equal(tl_layout_blocks(keep_layout(layout)), 8000000);
    assert_int_equal(layout->table.count, ROWS);
    assert_int_equal(offset_of_block(layout, 7654321),
                     7654321 / BLOCKS_PER_ROW * 7 + 7654321 % BLOCKS_PER_ROW);
    assert_ok(tl_layout_slice(layout, 1, 4000000, 2, &half));
    require(!keep_layout(half)->is_indexed);
    assert_ok(tl_layout_join((tl_layout *[]){layout, half}, 2, &joined));
    assert_int_equal(keep_layout(joined)->table.count, 2 * ROWS);
}

TEST(an_expanded_list_in_columns_folds_into_a_run)
{
    const uint64_t size = 8, one = 1;
    uint64_t starts[1000];
    for (size_t i = 0; i < COUNT_OF(starts); i++)
        starts[i] = 3 + 16 * i;
    open_us("", REGION_SIZE);
    tl_run_columns columns = {
        {&us.main.id, 0}, {starts, sizeof *starts}, {&size, 0}, {&one, 0}, {&one, 0}};
    tl_layout *layout;
    assert_ok(tl_layout_from_columns(self, &columns, COUNT_OF(starts), &layout));
    assert_int_equal(keep_layout(layout)->table.count, 1);
    assert_int_equal(offset_of_block(layout, 999), starts[999]);
}

TEST(only_blocks_that_are_neighbours_on_both_sides_merge)
{
    open_us("", REGION_SIZE);
    tl_layout *packed = layout_of(self, us.main.id, (tl_run){0, 8, 8, 100});
    tl_layout *also_packed = layout_of(self, us.spare.id, (tl_run){5, 8, 8, 100});
    tl_layout *spread = layout_of(self, us.spare.id, (tl_run){0, 8, 9, 100});
    assert_int_equal(tl_transfer_segments(transfer_of(packed, also_packed)), 1);
    assert_int_equal(tl_transfer_segments(transfer_of(packed, spread)), 100);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        CASE(layouts_made_from_one_another_match_their_expansions),
        CASE(every_index_type_is_read_at_its_own_width_and_sign),
        CASE(a_negative_index_is_refused_however_many_blocks_there_are),
        CASE(eight_million_blocks_in_200_rows_stay_200_runs),
        CASE(an_expanded_list_in_columns_folds_into_a_run),
        CASE(only_blocks_that_are_neighbours_on_both_sides_merge),
    };
    return RUN_SUITE(tests, "shm");
}
