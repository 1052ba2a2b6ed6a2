/* The timer heap, against a plain list. */
#include "loop/timer.h"
#include "support/fixture.h"

#include <sys/timerfd.h>
#include <unistd.h>

#define COUNT 100

static struct timers timers;
static struct timer all[COUNT];
static int64_t due[COUNT]; /* 0 while stopped */
static int64_t now;

static void change_one(void)
{
    size_t index = random_below(COUNT);
    due[index] = random_below(4) ? now + 1 + (int64_t)random_below(300) : 0;
    if (due[index])
        timer_start(&timers, &all[index], due[index]);
    else
        timer_stop(&timers, &all[index]);
}

static int64_t earliest(void)
{
    int64_t first = NEVER;
    for (size_t i = 0; i < COUNT; i++)
        first = due[i] ? MIN(first, due[i]) : first;
    return first;
}

static void fire(struct timer *timer)
{
    require(due[timer - all] == earliest() && earliest() <= now && !timer->running);
    due[timer - all] = 0;
    change_one(); /* as real handlers do */
}

TEST(timers_fire_once_each_and_in_order)
{
    timers = (struct timers){.fd = -1, .alarm = NEVER};
    for (size_t i = 0; i < COUNT; i++)
        all[i].fire = fire;
    for (int round = 0; round < ROUNDS(50000, 5000); round++) {
        change_one();
        require(timers.alarm <= earliest());
        if (random_below(4) == 0) {
            now += (int64_t)random_below(20);
            timers_expire(&timers, now);
            require(earliest() > now && timers.alarm == earliest());
        }
    }
}

TEST(the_descriptor_rings_for_the_earliest_timer)
{
    struct timer late = {0}, soon = {0};
    timers = (struct timers){.fd = timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC), .alarm = NEVER};
    timer_start(&timers, &late, clock_now() + 100 * PATIENCE);
    require(!is_readable(timers.fd, 0));
    timer_start(&timers, &soon, clock_now() + MILLISECOND);
    require(is_readable(timers.fd, PATIENCE) && clock_now() >= soon.when);
    close(timers.fd);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        CASE(timers_fire_once_each_and_in_order),
        CASE(the_descriptor_rings_for_the_earliest_timer),
    };
    return RUN_SUITE(tests, "shm");
}
