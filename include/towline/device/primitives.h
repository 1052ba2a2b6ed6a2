/* All of the device primitives. Each of these headers also stands alone. */
#ifndef TOWLINE_DEVICE_PRIMITIVES_H
#define TOWLINE_DEVICE_PRIMITIVES_H

#include "copy.h"
#include "deadline.h"
#include "group.h"
#include "partition.h"
#include "pipe.h"
#include "signals.h"
#include "view.h"

#endif
