/* Numbers, sizes, durations and addresses as people type them. */
#include "platform/text.h"
#include "platform/address.h"
#include "support/fixture.h"

TEST(integers_are_whole_and_in_range)
{
    static const char *const refused[] = {"",
                                          "0",
                                          "101",
                                          "-1",
                                          "1.000",
                                          "1,000",
                                          "1 0",
                                          "0x10",
                                          "1e1",
                                          "10k",
                                          "18446744073709551626"};
    uint64_t value;
    assert_ok(text_to_integer(" 010\n", 1, 100, &value));
    assert_int_equal(value, 10);
    for (size_t i = 0; i < COUNT_OF(refused); i++)
        assert_fails(text_to_integer(refused[i], 1, 100, &value), TL_ERR_INVALID, "from 1 to 100");
}

TEST(sizes_count_in_1024s)
{
    static const struct {
        const char *text;
        uint64_t bytes;
    } accepted[] = {{"0", 0},      {"4096", 4096},       {"64k", 64 * KIB}, {" 64 KiB ", 64 * KIB},
                    {"512B", 512}, {"1.5G", 1536 * MIB}, {".5mi", MIB / 2}};
    static const char *const refused[] = {"",    "k",      ".",     "-1k",
                                          "1.5", "1.2.3k", "4 k b", "9999999999G"};
    uint64_t bytes;
    for (size_t i = 0; i < COUNT_OF(accepted); i++) {
        assert_ok(text_to_bytes(accepted[i].text, &bytes));
        assert_int_equal(bytes, accepted[i].bytes);
    }
    for (size_t i = 0; i < COUNT_OF(refused); i++)
        assert_fails(text_to_bytes(refused[i], &bytes), TL_ERR_INVALID, "not a size");
    assert_fails(text_to_bytes("64KB", &bytes), TL_ERR_INVALID, "1000s or in 1024s");
}

TEST(durations_default_to_seconds)
{
    static const struct {
        const char *text;
        int64_t duration;
    } accepted[] = {{"30", 30 * SECOND},
                    {"0.25S", 250 * MILLISECOND},
                    {"500 ms", SECOND / 2},
                    {"2m", 120 * SECOND},
                    {"1h", 3600 * SECOND}};
    static const char *const refused[] = {"", "s", "-1", "1d", "1m30s", "inf", "9999999999"};
    int64_t duration;
    for (size_t i = 0; i < COUNT_OF(accepted); i++) {
        assert_ok(text_to_duration(accepted[i].text, &duration));
        assert_int_equal(duration, accepted[i].duration);
    }
    for (size_t i = 0; i < COUNT_OF(refused); i++)
        assert_fails(text_to_duration(refused[i], &duration), TL_ERR_INVALID, "not a duration");
}

TEST(lists_split_at_commas_and_spaces)
{
    const char *list = " a,,bb\tlonger , ";
    char item[4], joined[10] = "";
    while (text_next_item(&list, item, sizeof item))
        text_append(joined, sizeof joined, "%s|", item);
    assert_string_equal(joined, "a|bb|lon|");
    text_append(joined, sizeof joined, "no room");
    assert_string_equal(joined, "a|bb|lon|");
}

TEST(names_hold_no_control_characters)
{
    require(text_is_name("d\xc3\xa9 0", 5));
    require(!text_is_name("", 0) && !text_is_name("a\nb", 3) && !text_is_name("a\0b", 3) &&
            !text_is_name("\x7f", 1));
}

TEST(no_part_of_an_ipv6_address_is_taken_for_the_port)
{
    static const struct {
        const char *text, *meaning;
    } accepted[] = {
        {"10.0.0.1", "10.0.0.1:7"},
        {"10.0.0.1:65535", "10.0.0.1:65535"},
        {"::1", "[::1]:7"},
        {"2001:db8::1:8080", "[2001:db8::1:8080]:7"},
        {"[::1]", "[::1]:7"},
        {"[2001:db8::1]:80", "[2001:db8::1]:80"},
        {"fe80::1%lo", "[fe80::1%lo]:7"},
        {"[fe80::1%lo]:80", "[fe80::1%lo]:80"},
    };
    for (size_t i = 0; i < COUNT_OF(accepted); i++) {
        union ip_address address;
        size_t count;
        char text[ADDRESS_TEXT_SIZE];
        assert_ok(address_resolve(accepted[i].text, 7, &address, 1, &count));
        assert_int_equal(count, 1);
        assert_string_equal(address_format(&address, address_size(&address), text),
                            accepted[i].meaning);
    }
}

/* None of these gets as far as a name server. */
TEST(a_malformed_address_is_refused_with_a_reason)
{
    static const struct {
        const char *text, *reason;
    } refused[] = {
        {"", "no usable host"},
        {":80", "no usable host"},
        {"[]:80", "no usable host"},
        {"[::1", "[IPv6]:port"},
        {"[::1]80", "[IPv6]:port"},
        {"[::1]:", "port"},
        {"10.0.0.1:65536", "port"},
        {"localhost:http", "port"},
        {"1:2:3:4:5:6:7:8:80", "[address]:port"},
        {"fe80::1%no-such-zone", "cannot resolve"},
    };
    for (size_t i = 0; i < COUNT_OF(refused); i++) {
        union ip_address address;
        size_t count;
        assert_fails(address_resolve(refused[i].text, 7, &address, 1, &count), TL_ERR_INVALID,
                     refused[i].reason);
    }
}

TEST(a_host_name_is_looked_up)
{
    union ip_address addresses[4];
    size_t count;
    assert_ok(address_resolve("localhost:80", 7, addresses, COUNT_OF(addresses), &count));
    assert_in_range(count, 1, COUNT_OF(addresses));
    for (size_t i = 0; i < count; i++)
        require(address_is_loopback(&addresses[i]) && address_port(&addresses[i]) == 80);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        CASE(integers_are_whole_and_in_range),
        CASE(sizes_count_in_1024s),
        CASE(durations_default_to_seconds),
        CASE(lists_split_at_commas_and_spaces),
        CASE(names_hold_no_control_characters),
        CASE(no_part_of_an_ipv6_address_is_taken_for_the_port),
        CASE(a_malformed_address_is_refused_with_a_reason),
        CASE(a_host_name_is_looked_up),
    };
    return RUN_SUITE(tests, "shm");
}
