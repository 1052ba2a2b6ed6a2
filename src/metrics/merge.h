/* Joins two agents' pages. Prometheus wants all samples of a family together, under one header. */
#pragma once

/* Frees both pages, and returns one for free(); or NULL without memory. */
char *metrics_merge(char *first, char *second);
