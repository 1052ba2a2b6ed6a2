#pragma once

#include "copies.h"
#include "groups.h"
#include "pipes.h"
#include "signals.h"
#include "views.h"

#define EACH_CASE(X)                                          \
    X(groups_cover_the_grid_and_cooperate)                    \
    X(the_largest_block_has_a_barrier_for_each_group)         \
    X(each_item_goes_to_one_group)                            \
    X(partitions_match_their_model)                           \
    X(every_small_size_is_copied_at_every_alignment)          \
    X(large_copies_match_memcpy)                              \
    X(waits_compare_in_six_ways)                              \
    X(a_deadline_or_an_abort_ends_a_wait_for_the_whole_group) \
    X(a_signal_follows_its_put)                               \
    X(a_barrier_holds_across_rounds_and_launches)             \
    X(a_pipe_delivers_a_stream_however_it_is_cut)             \
    X(a_pipe_can_be_resumed_after_a_timeout)                  \
    X(a_views_signal_follows_its_put_by_any_pair_of_routes)   \
    X(a_bad_place_is_refused_with_no_effect)                  \
    X(a_request_reports_its_own_outcome)                      \
    X(a_full_ring_refuses_commands_then_drains_and_wraps)
