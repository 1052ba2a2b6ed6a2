/* Choosing NICs, in a made-up /sys and /dev. */
#include "platform/nics.h"
#include "support/fixture.h"
#include "support/network.h"

static char top[] = "/tmp/towline-nics-XXXXXX";
static char root[sizeof top + 4]; /* of sysfs */
static unsigned node_count;
static struct nics nics;

static void add_device(const char *path, int numa_node)
{
    run_in(NULL,
           "cd %s && mkdir -p devices/%s bus/pci/devices && echo %d > devices/%s/numa_node && "
           "ln -s ../../../devices/%s bus/pci/devices/",
           root, path, numa_node, path, path);
}

static void add_nic(const char *name, const char *path, int numa_node, const char *driver,
                    const char *state, const char *link_layer, int rate)
{
    run_in(NULL,
           "mkdir -p %s/class/infiniband/%s/ports/1 && cd %s/class/infiniband/%s/ports/1 && "
           "echo '%s' > state && echo %s > link_layer && echo '%d Gb/sec' > rate",
           root, name, root, name, state, link_layer, rate);
    run_in(NULL,
           "cd %s && n=uverbs%u && mkdir -p class/infiniband_verbs/$n ../dev/infiniband && "
           "echo %s > class/infiniband_verbs/$n/ibdev && touch ../dev/infiniband/$n",
           root, node_count++, name);
    if (!path)
        return;
    add_device(path, numa_node);
    run_in(NULL,
           "cd %s && mkdir -p drivers/%s && ln -s $PWD/drivers/%s devices/%s/driver && "
           "ln -s $PWD/devices/%s class/infiniband/%s/device",
           root, driver, driver, path, path, name);
}

static void add_cluster_node(void)
{
    add_nic("a_front", "pci0/port0/0000:01:00.0", 0, "mlx5", "4: ACTIVE", "Ethernet", 400);
    add_nic("b_near", "pci0/switch/down0/0000:3a:00.0", 0, "mlx5", "4: ACTIVE", "InfiniBand", 400);
    add_nic("c_socket", "pci1/port0/0000:5a:00.0", 0, "mlx5", "4: ACTIVE", "InfiniBand", 400);
    add_nic("d_far", "pci2/port0/0000:9a:00.0", 1, "mlx5", "4: ACTIVE", "InfiniBand", 400);
    add_nic("e_down", "pci2/port1/0000:9b:00.0", 1, "mlx5", "1: DOWN", "InfiniBand", 800);
    add_nic("f_efa", "pci2/port2/0000:9c:00.0", 1, "efa", "4: ACTIVE", "Unknown", 100);
    add_nic("rxe0", NULL, -1, NULL, "4: ACTIVE", "Ethernet", 1000);
}

static int empty_root(void **state)
{
    run_in(NULL, "rm -rf %s/*", top);
    node_count = 0;
    return clean_up(state);
}

TEST(software_and_dead_ports_are_never_chosen_unasked)
{
    assert_fails(nics_find(root, NULL, &nics), TL_ERR_UNSUPPORTED, "no RDMA NIC");
    add_nic("rxe0", NULL, -1, NULL, "4: ACTIVE", "Ethernet", 10);
    add_nic("mlx5_0", "pci0/0000:01:00.0", 0, "mlx5", "1: DOWN", "InfiniBand", 10);
    assert_fails(nics_find(root, NULL, &nics), TL_ERR_UNSUPPORTED,
                 "mlx5_0:1 is down; rxe0:1 is software");
    assert_ok(nics_find(root, "rxe0", &nics));
    assert_int_equal(nics.count, 1);
}

TEST(the_fastest_are_chosen_and_the_nearest_preferred)
{
    add_cluster_node();
    assert_ok(nics_find(root, NULL, &nics));
    assert_int_equal(nics.count, 3);
    assert_string_equal(nics.at[0].name, "b_near");
    assert_string_equal(nics.at[2].name, "d_far");
    assert_int_equal(nics.at[2].gbits, 400);
    assert_int_equal(nics_near_node(&nics, 0), 3);
    assert_int_equal(nics_near_node(&nics, 1), 4);
    assert_int_equal(nics_near_node(&nics, -1), 7);
    add_device("pci0/switch/down1/0000:3b:00.0", 0);
    add_device("pci3/port0/0000:bb:00.0", 1);
    assert_int_equal(nics_near_device(&nics, root, "0000:3b:00.0"), 1);
    assert_int_equal(nics_near_device(&nics, root, "0000:bb:00.0"), 4);
    assert_int_equal(nics_near_device(&nics, root, "unknown"), 7);
}

TEST(a_choice_is_followed_or_refused_by_name)
{
    add_cluster_node();
    assert_ok(nics_find(root, "d_far:1, e_down,a_front", &nics));
    assert_int_equal(nics.count, 2);
    assert_string_equal(nics.at[1].name, "a_front");
    assert_ok(nics_find(root, "f_efa", &nics));
    assert_int_equal(nics.at->kind, TL_NIC_EFA);
    assert_ok(nics_find(root, "TCP,tcp:lo", &nics));
    assert_int_equal(nics.count, 2);
    assert_string_equal(nics.at->name, "lo");
    assert_fails(nics_find(root, "e_down", &nics), TL_ERR_UNSUPPORTED, "e_down:1 is down");
    assert_fails(nics_find(root, "mlx9", &nics), TL_ERR_INVALID, "no RDMA device 'mlx9'");
    assert_fails(nics_find(root, "d_far:2", &nics), TL_ERR_INVALID, "with a port 2");
    assert_fails(nics_find(root, "d_far:x", &nics), TL_ERR_INVALID, "TOWLINE_RDMA_DEVICES");
    assert_fails(nics_find(root, "tcp:nonesuch0", &nics), TL_ERR_INVALID, "no interface");
    assert_fails(nics_find(root, "d_far,tcp", &nics), TL_ERR_INVALID, "different kinds");
}

/* More equal NICs than an agent can use, named mlx5_0 and so on. */
static void add_many(void)
{
    for (unsigned i = 0; i < TL_MAX_NICS + 4; i++) {
        char name[16], path[32];
        snprintf(name, sizeof name, "mlx5_%u", i);
        snprintf(path, sizeof path, "pci0/0000:%02x:00.0", i);
        add_nic(name, path, 0, "mlx5", "4: ACTIVE", "Ethernet", 200);
    }
}

static void assert_finds(const char *chosen, size_t count, const char *last)
{
    assert_ok(nics_find(root, chosen, &nics));
    assert_int_equal(nics.count, count);
    assert_string_equal(nics.at[count - 1].name, last);
}

TEST(a_pod_gets_the_devices_that_it_can_open)
{
    add_many();
    add_nic("z_faster", "pci1/0000:99:00.0", 0, "mlx5", "4: ACTIVE", "InfiniBand", 400);
    assert_finds(NULL, 1, "z_faster");
    run_in(NULL, "cd %s/dev/infiniband && rm * && touch uverbs9 uverbs35", top);
    assert_finds(NULL, 2, "mlx5_35");
    assert_finds("mlx5_9,mlx5_10", 1, "mlx5_9");
    run_in(NULL, "rm -r %s/dev", top);
    assert_fails(nics_find(root, NULL, &nics), TL_ERR_UNSUPPORTED,
                 "mlx5_0 needs access to /dev/infiniband/uverbs0 (No such file");
    assert_fails(nics_find(root, "mlx5_9", &nics), TL_ERR_UNSUPPORTED, "/dev/infiniband/uverbs9");
    run_in(NULL, "rm -r %s/class/infiniband_verbs", root);
    assert_fails(nics_find(root, NULL, &nics), TL_ERR_UNSUPPORTED, "load the module ib_uverbs");
}

TEST(among_equals_that_all_open_our_own_and_physical_functions_win)
{
    add_many();
    assert_finds(NULL, TL_MAX_NICS, "mlx5_31");
    run_in(NULL,
           "cd %s/class/infiniband && for n in *; do mkdir $n/device/net $n/device/physfn; done && "
           "rmdir mlx5_33/device/physfn",
           root);
    assert_finds(NULL, 1, "mlx5_33");
    run_in(NULL, "cd %s/class/infiniband && mkdir mlx5_4/device/net/a mlx5_35/device/net/b", root);
    assert_finds(NULL, 2, "mlx5_35");
}

TEST(nics_of_equal_speed_are_still_of_one_kind)
{
    add_nic("mlx5_0", "pci0/0000:01:00.0", 0, "mlx5", "4: ACTIVE", "Ethernet", 100);
    add_nic("rdmap1s0", "pci0/0000:02:00.0", 0, "efa", "4: ACTIVE", "Unknown", 100);
    add_nic("roce0", "pci0/0000:03:00.0", 0, "mlx5", "4: ACTIVE", "Ethernet", 100);
    assert_finds(NULL, 1, "rdmap1s0");
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(software_and_dead_ports_are_never_chosen_unasked, empty_root),
        cmocka_unit_test_teardown(the_fastest_are_chosen_and_the_nearest_preferred, empty_root),
        cmocka_unit_test_teardown(a_choice_is_followed_or_refused_by_name, empty_root),
        cmocka_unit_test_teardown(a_pod_gets_the_devices_that_it_can_open, empty_root),
        cmocka_unit_test_teardown(among_equals_that_all_open_our_own_and_physical_functions_win,
                                  empty_root),
        cmocka_unit_test_teardown(nics_of_equal_speed_are_still_of_one_kind, empty_root),
    };
    require(mkdtemp(top));
    snprintf(root, sizeof root, "%s/sys", top);
    int failures = RUN_SUITE(tests, "shm");
    return remove(top) || failures;
}
