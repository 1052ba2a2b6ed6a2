/* The Prometheus endpoint: its sockets, and the thread that runs the http plugin. */
#pragma once

#include <towline/towline.h>

/* Obeys the `metrics` option. Call it without the lock. */
tl_status endpoint_start_as_configured(tl_agent *agent);
