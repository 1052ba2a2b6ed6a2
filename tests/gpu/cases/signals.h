/* Signals, waits and barriers between concurrent blocks. */
#pragma once

#include "../rig.h"

struct lone_signal {
    tl_u64 failed_line;
    tl_u32 scope;
    tl_u64 signal;
    tl_u64 *abort;
    tl_barrier barrier;
};

/* One bit each for a signal that is below the value, equal to it, and above it. */
TL_DEVICE tl_u32 passing_signals(tl_group group, tl_u64 *signal, tl_comparison comparison)
{
    const tl_u64 value = 1ull << 63;
    tl_u32 passed = 0;
    for (tl_u32 i = 0; i < 3; i++) {
        tl_signal(group, signal, TL_SIGNAL_SET, value - 5);
        tl_signal(group, signal, TL_SIGNAL_ADD, 4 + i);
        tl_deadline at_once = tl_deadline_after(0, 0);
        passed |=
            (tl_u32)(tl_signal_wait(group, signal, comparison, value, at_once) == TL_DEVICE_OK)
            << i;
    }
    return passed;
}

KERNEL compare_signals(void *argument)
{
    struct lone_signal *lone = (struct lone_signal *)argument;
    tl_group group = group_of(lone->scope);
    expect(lone, passing_signals(group, &lone->signal, TL_CMP_LT) == 1);
    expect(lone, passing_signals(group, &lone->signal, TL_CMP_EQ) == 2);
    expect(lone, passing_signals(group, &lone->signal, TL_CMP_LE) == 3);
    expect(lone, passing_signals(group, &lone->signal, TL_CMP_GT) == 4);
    expect(lone, passing_signals(group, &lone->signal, TL_CMP_NE) == 5);
    expect(lone, passing_signals(group, &lone->signal, TL_CMP_GE) == 6);
}

TEST(waits_compare_in_six_ways)
{
    for (unsigned scope = 0; scope < SCOPES; scope++) {
        struct lone_signal *lone = NEW(lone_signal);
        lone->scope = scope;
        RUN(compare_signals, 1, threads_for(scope), lone);
    }
}

KERNEL wait_in_vain(void *argument)
{
    struct lone_signal *lone = (struct lone_signal *)argument;
    tl_group group = group_of(lone->scope);
    tl_deadline deadline = tl_deadline_after(SHORT_WAIT, lone->abort);
    expect(lone,
           tl_signal_wait(group, &lone->signal, TL_CMP_NE, 0, deadline) == TL_DEVICE_TIMED_OUT);
    expect(lone, !tl_group_is_leader(group) || tl_nanoseconds() >= deadline.at);
    expect(lone, tl_deadline_after(~0ull, 0).at == ~0ull);

    tl_signal(group, lone->abort, TL_SIGNAL_SET, 1);
    deadline = tl_deadline_after(LONG_WAIT, lone->abort);
    expect(lone, tl_signal_wait(group, &lone->signal, TL_CMP_NE, 0, deadline) == TL_DEVICE_ABORTED);

    tl_barrier_arrive(group, &lone->barrier);
    expect(lone, tl_barrier_wait(group, &lone->barrier, 2, briefly()) == TL_DEVICE_TIMED_OUT);
    tl_barrier_arrive(group, &lone->barrier);
    expect(lone, tl_barrier_wait(group, &lone->barrier, 2, briefly()) == TL_DEVICE_OK);
    expect(lone, tl_barrier_wait(group, &lone->barrier, 1, deadline) == TL_DEVICE_ABORTED);
}

TEST(a_deadline_or_an_abort_ends_a_wait_for_the_whole_group)
{
    for (unsigned scope = 0; scope < SCOPES; scope++) {
        struct lone_signal *lone = NEW(lone_signal);
        lone->scope = scope;
        lone->abort = (tl_u64 *)pinned(sizeof(tl_u64));
        RUN(wait_in_vain, 1, threads_for(scope), lone);
    }
}

#define PARTIES 3
#define LETTER_SIZE 3001

struct circle {
    tl_u64 failed_line;
    tl_u32 scope, rounds;
    tl_u64 signals[PARTIES][16];
    tl_barrier barriers[PARTIES];
    unsigned char outbox[PARTIES][LETTER_SIZE], inbox[PARTIES][LETTER_SIZE];
};

TL_DEVICE unsigned char letter_byte(tl_u32 round, tl_u32 party, tl_u32 i)
{
    return (unsigned char)(round * 7 + party * 101 + i % 251);
}

TL_DEVICE void write_letter(tl_group group, unsigned char *letter, tl_u32 round, tl_u32 party)
{
    for (tl_u32 i = group.rank; i < LETTER_SIZE; i += group.size)
        letter[i] = letter_byte(round, party, i);
}

TL_DEVICE bool is_letter(tl_group group, const unsigned char *letter, tl_u32 round, tl_u32 party)
{
    bool same = true;
    for (tl_u32 i = group.rank; i < LETTER_SIZE; i += group.size)
        same = same && letter[i] == letter_byte(round, party, i);
    return same;
}

/* One letter goes round and round. The same bytes are used each time, so a stale cache shows. */
KERNEL pass_letter(void *argument)
{
    struct circle *circle = (struct circle *)argument;
    tl_group group = group_of(circle->scope);
    tl_u32 self = group.index, next = (self + 1) % PARTIES, last = (self + PARTIES - 1) % PARTIES;
    tl_deadline deadline = patiently();
    for (tl_u32 round = 0; round < circle->rounds; round++) {
        tl_u32 received = self == 0 ? round : round + 1;
        expect(circle, tl_signal_wait(group, circle->signals[self], TL_CMP_EQ, received,
                                      deadline) == TL_DEVICE_OK);
        expect(circle, !received || is_letter(group, circle->inbox[self], received - 1, last));
        write_letter(group, circle->outbox[self], round, self);
        tl_put_signal(group, circle->inbox[next], circle->outbox[self], LETTER_SIZE,
                      circle->signals[next], TL_SIGNAL_ADD, 1);
    }
}

TEST(a_signal_follows_its_put)
{
    for (unsigned scope = 0; scope < SCOPES; scope++) {
        struct circle *circle = NEW(circle);
        circle->scope = scope;
        circle->rounds = ROUNDS(20, 5);
        RUN(pass_letter, PARTIES, threads_for(scope), circle);
        require(circle->signals[0][0] == circle->rounds);
    }
}

KERNEL read_all_letters(void *argument)
{
    struct circle *circle = (struct circle *)argument;
    tl_group group = group_of(circle->scope);
    tl_barrier *barriers[PARTIES] = {circle->barriers, circle->barriers + 1, circle->barriers + 2};
    tl_deadline deadline = patiently();
    for (tl_u32 round = 0; round < circle->rounds; round++) {
        write_letter(group, circle->outbox[group.index], round, group.index);
        expect(circle,
               tl_barrier_sync(group, barriers, PARTIES, group.index, deadline) == TL_DEVICE_OK);
        for (tl_u32 party = 0; party < PARTIES; party++)
            expect(circle, is_letter(group, circle->outbox[party], round, party));
        expect(circle,
               tl_barrier_sync(group, barriers, PARTIES, group.index, deadline) == TL_DEVICE_OK);
    }
}

TEST(a_barrier_holds_across_rounds_and_launches)
{
    struct circle *circle = NEW(circle);
    circle->rounds = ROUNDS(20, 5);
    for (circle->scope = 0; circle->scope < SCOPES; circle->scope++)
        RUN(read_all_letters, PARTIES, threads_for(circle->scope), circle);
    require(circle->barriers[0].arrived == SCOPES * circle->rounds * 2ull * (PARTIES - 1));
}
