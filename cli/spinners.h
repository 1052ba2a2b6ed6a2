/* Processes that keep this host's cores busy, as an inference engine's threads do. */
#pragma once

#include <towline/towline.h>

#define MOST_SPINNERS_PER_CORE 16

/* Pins spinners to each core that this process may use. Call spinners_stop() even on failure. */
tl_status spinners_start(unsigned per_core);
void spinners_stop(void);

/* Gives 0 unless spinners run. */
unsigned spinners_per_core(void);
