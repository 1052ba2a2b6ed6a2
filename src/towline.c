/* The top of the library: an agent, with the services that its options turn on. */
#include "agent/service.h"
#include "metrics/endpoint.h"

const char *tl_version(void)
{
    return TL_VERSION;
}

tl_status tl_agent_create(const char *name, const tl_option *options, size_t option_count,
                          tl_agent **result)
{
    REQUIRE(name && result);
    REQUIRE(options || !option_count);
    return agent_create_with(name, options, option_count, endpoint_start_as_configured, result);
}
