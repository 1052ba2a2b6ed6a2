/* Choosing NICs, in a made-up sysfs. */
#include "platform/nics.h"
#include "support/fixture.h"
#include "support/network.h"

static char root[] = "/tmp/towline-sysfs-XXXXXX";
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
    run_in(NULL, "rm -rf %s/*", root);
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
    assert_ok(nics_find(root, "TCP", &nics));
    assert_string_equal(nics.at->name, "lo");
    assert_fails(nics_find(root, "e_down", &nics), TL_ERR_UNSUPPORTED, "no port of 'e_down' is up");
    assert_fails(nics_find(root, "mlx9", &nics), TL_ERR_INVALID, "no RDMA device 'mlx9'");
    assert_fails(nics_find(root, "d_far:2", &nics), TL_ERR_INVALID, "with a port 2");
    assert_fails(nics_find(root, "d_far:x", &nics), TL_ERR_INVALID, "TOWLINE_RDMA_DEVICES");
    assert_fails(nics_find(root, "tcp:nonesuch0", &nics), TL_ERR_INVALID, "no interface");
    assert_fails(nics_find(root, "d_far,tcp", &nics), TL_ERR_INVALID, "different kinds");
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test_teardown(software_and_dead_ports_are_never_chosen_unasked, empty_root),
        cmocka_unit_test_teardown(the_fastest_are_chosen_and_the_nearest_preferred, empty_root),
        cmocka_unit_test_teardown(a_choice_is_followed_or_refused_by_name, empty_root),
    };
    require(mkdtemp(root));
    int failures = RUN_SUITE(tests, "shm");
    return remove(root) || failures;
}
