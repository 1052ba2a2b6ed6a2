#include "platform/environment.h"
#include "support/fixture.h"

static const char *const settings[] = {"OVERLAID=ours", "ADDED=1", NULL};

TEST(an_overlay_hides_variables_until_it_ends)
{
    setenv("OVERLAID", "theirs", 1);
    struct overlay first, second;
    assert_ok(overlay_begin(&first, settings));
    assert_string_equal(getenv("OVERLAID"), "ours");
    overlay_end(&first);
    assert_string_equal(getenv("OVERLAID"), "theirs");
    assert_null(getenv("ADDED"));

    assert_ok(overlay_begin(&second, settings));
    overlay_end(&second);
    assert_ptr_equal(first.during, second.during);
}

TEST(what_a_library_sets_meanwhile_stays)
{
    struct overlay overlay;
    assert_ok(overlay_begin(&overlay, settings));
    setenv("SET_BY_A_LIBRARY", "1", 1);
    overlay_end(&overlay);
    assert_non_null(getenv("SET_BY_A_LIBRARY"));
    assert_null(getenv("ADDED"));
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {CASE(an_overlay_hides_variables_until_it_ends),
                                       CASE(what_a_library_sets_meanwhile_stays)};
    return RUN_SUITE(tests, "shm");
}
