/* An agent's options, from the caller and from the environment. */
#include "agent/options.h"
#include "support/fixture.h"

TEST(the_defaults_are_the_documented_ones)
{
    struct options options;
    assert_ok(options_load(&options, NULL, 0));
    assert_int_equal(options.stall_timeout, 30 * SECOND);
    assert_int_equal(options.notification_backlog, 65536);
    assert_int_equal(options.transport_count, 2);
    assert_string_equal(known_transports[options.transports[0]]->name, "shm");
    options_free(&options);
}

TEST(a_given_option_beats_the_environment)
{
    setenv("TOWLINE_STREAMS", "3", 1);
    setenv("TOWLINE_STALL_TIMEOUT", "nonsense", 1);
    setenv("TOWLINE_TRANSPORTS", " TCP, shm,tcp ", 1);
    setenv("TOWLINE_TCP_PORT", "", 1);
    struct options options;
    assert_ok(options_load(&options, &(tl_option){"Stall_Timeout", " 2m "}, 1));
    assert_int_equal(options.stall_timeout, 120 * SECOND);
    assert_int_equal(options.streams, 3);
    assert_int_equal(options.transport_count, 2);
    assert_string_equal(known_transports[options.transports[0]]->name, "tcp");
    options_free(&options);
    assert_ok(options_load(&options, (tl_option[]){{"stall_timeout", "1"}, {"streams", " "}}, 2));
    assert_int_equal(options.streams, 3); /* an empty option is no option */
    options_free(&options);
    assert_fails(options_load(&options, NULL, 0), TL_ERR_INVALID,
                 "TOWLINE_STALL_TIMEOUT: 'nonsense'");
    options_free(&options);
    unsetenv("TOWLINE_STREAMS");
    unsetenv("TOWLINE_STALL_TIMEOUT");
    unsetenv("TOWLINE_TRANSPORTS");
    unsetenv("TOWLINE_TCP_PORT");
}

TEST(a_bad_option_is_named_with_its_remedy)
{
    static const struct {
        const char *options, *message;
    } cases[] = {
        {"transport=shm", "no option 'transport'; there are transports"},
        {"transports=rdma", "no transport 'rdma'; choose from shm, ucx, libfabric, tcp"},
        {"transports=,", "transports: choose from"},
        {"interfaces=no-such-if", "'no-such-if' is not up"},
        {"advertise=[::1", "advertise: '[::1'"},
        {"advertise=fe80::1%lo", "link-local"},
        {"socket_dir=/no/such/folder", "socket_dir: cannot use '/no/such/folder'"},
        {"tcp_port=65536", "tcp_port: '65536'"},
        {"streams=0", "from 1 to 8"},
        {"streams=9", "from 1 to 8"},
        {"stall_timeout=1ms", "the least, 10ms"},
        {"notification_backlog=0", "notification_backlog: '0'"},
        {"log=loud", "warn, info or debug"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        tl_agent *agent = NULL;
        assert_fails(agent_create("agent", cases[i].options, &agent), TL_ERR_INVALID,
                     cases[i].message);
        assert_null(agent);
    }
}

TEST(an_agent_says_which_transports_it_listens_on)
{
    tl_transport_info info;
    open_us("transports=tcp", 4 * KIB);
    assert_ok(tl_agent_transport(us.agent, 0, &info, sizeof info));
    require(!info.listening);
    assert_contains(info.detail, "TOWLINE_TRANSPORTS");
    assert_ok(tl_agent_transport(us.agent, 1, &info, sizeof info));
    require(info.listening);
    assert_contains(info.detail, "127.0.0.1:");
    assert_status(tl_agent_transport(us.agent, 4, &info, sizeof info), TL_ERR_NOT_FOUND);
}

TEST(both_ends_lists_of_transports_are_obeyed)
{
    static const struct {
        const char *ours, *theirs, *explanation;
    } cases[] = {
        {"transports=tcp,shm", "", "prefers another"},
        {"", "transports=tcp", "shm: the peer does not offer it"},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        open_pair(cases[i].ours, cases[i].theirs, 4 * KIB);
        assert_string_equal(assert_works(&us, peer), "tcp");
        assert_contains(peer_info(peer).explanation, cases[i].explanation);
        start_over();
    }
    open_pair("transports=shm", "transports=tcp", 4 * KIB);
    assert_fails(run(main_transfer(READ, 0, 8)), TL_ERR_UNREACHABLE, "does not offer it");
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        CASE(the_defaults_are_the_documented_ones),
        CASE(a_given_option_beats_the_environment),
        CASE(a_bad_option_is_named_with_its_remedy),
        CASE(an_agent_says_which_transports_it_listens_on),
        CASE(both_ends_lists_of_transports_are_obeyed),
    };
    return RUN_SUITE(tests, "shm");
}
