/* What a test starts from: a node in this process, a child with another, and handles that are
 * released when the test ends, whether or not it passed. */
#pragma once

#include "support/child.h"

/* One way to move bytes. Every conformance suite runs once for each. */
struct setup {
    const char *name;
    const char *options;
    const char *transport;         /* what transfers must report */
    struct placement ours, theirs; /* of this process's pools, and of its children's */
    bool maps;                     /* large transfers take the one-copy path */
    bool is_direct;                /* RDMA may take the direct path */
    unsigned rdma;                 /* one of the kinds below, or 0 */
};

enum { UCX_ON_TCP = 1, FABRIC_ON_TCP = 2, UCX_ON_VERBS = 4, FABRIC_ON_VERBS = 8 };
enum { ON_TCP = 3, ON_VERBS = 12, ANY_RDMA = 15 };

enum direction { READ, WRITE };

#define IS_ON_GPU(placement) ((placement).memory >= GPU_BLOCK)

/* Long enough that a busy machine does not look like a frozen peer. */
#ifdef THREAD_SANITIZED
#define SHORT_STALL "stall_timeout=1500ms"
#else
#define SHORT_STALL "stall_timeout=500ms"
#endif

extern const struct setup *setup;
extern struct node us;
extern struct child them, bystander;
extern tl_peer *self, *peer; /* `us` and `them`, as `us` knows them */

#define CASE(test) cmocka_unit_test_teardown(test, clean_up)

/* The program's arguments are a set-up's name, unless it is given here, and a pattern that picks
 * tests, such as "stale_*". */
#define RUN_SUITE(tests, setup_name) \
    (prepare_suite(argc, argv, setup_name), cmocka_run_group_tests(tests, NULL, NULL))

void prepare_suite(int argc, char **argv, const char *setup_name);
void choose_setup(const char *name);
/* Skips the test where the direct path is taken on those kinds of RDMA. */
#define skip_on(kinds, reason) \
    (setup->is_direct && setup->rdma & (kinds) ? skip_because(reason) : (void)0)
/* An agent with RDMA or a secret takes tens of milliseconds to start. */
#define STARTS_SLOWLY (setup->rdma || strcmp(setup->name, "tls") == 0)
#define AGENT_ROUNDS(plain, sanitized) (STARTS_SLOWLY ? 6 : ROUNDS(plain, sanitized))
/* Ends the program as skipped, unless the library that these options ask for is installed. */
void need_rdma_library(const char *options);
void release_handles(void);
int clean_up(void **state);

/* Lets a test that loops start afresh. */
void start_over(void);

struct config config_for(const char *name, const char *options, size_t pool_size);
void open_us(const char *options, size_t pool_size);
void open_child(struct child *child, const char *name, const char *options, size_t pool_size);
/* Opens `us` and `them`, and adds `peer` without dialling. */
void open_pair(const char *our_options, const char *their_options, size_t pool_size);
/* The same with default options, and every link up. */
void connect_pair(void);

/* The handles that come from here on are released by clean_up(). */

tl_peer *add_peer(struct blob metadata);
tl_layout *keep_layout(tl_layout *layout);
tl_transfer *keep_transfer(tl_transfer *transfer);
tl_layout *layout_of(tl_peer *owner, tl_region_id region, tl_run run);
/* The first blocks of our main pool. */
tl_layout *main_blocks(uint64_t size, uint64_t count);
tl_layout *both_of(tl_layout *first, tl_layout *second);
tl_transfer *transfer_of(tl_layout *source, tl_layout *destination);
tl_transfer *directed(enum direction direction, tl_layout *ours, tl_layout *theirs);

/* Between the same range of the two main pools. */
tl_transfer *main_transfer(enum direction direction, uint64_t offset, uint64_t size);

/* Moves one main pool to the other a million times, so it is certain to be caught in flight. */
tl_transfer *endless_transfer(enum direction direction);
void post_until_moving(tl_transfer *transfer);

/* Nothing that was sent before this has reached the child's inbox, or ever will. */
void assert_child_not_notified(void);
