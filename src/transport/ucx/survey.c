/* UCX lists a memory domain for each device whose module, and whose verbs provider or GPU driver,
 * it could load. Unlike a failed ucp_init(), asking for that list prints nothing. */
#include "transport/ucx/survey.h"

#include "platform/libraries.h"

#include <stdlib.h>
#include <string.h>
#include <ucp/api/ucp.h>
#include <uct/api/uct.h>

/* A bit for each NIC that the domain serves. Several components may list one device. */
static uint32_t nics_of(const char *domain, const tl_nic *nics, size_t count)
{
    uint32_t served = 0;
    for (size_t i = 0; i < count; i++) {
        if (strcmp(domain, nics[i].kind == TL_NIC_TCP ? "tcp" : nics[i].name) == 0)
            served |= 1U << i;
    }
    return served;
}

/* Before 1.19, UCX cannot connect over RoCE NICs other than mlx5, and 1.18 has no NIC do a get on
 * an endpoint that handles errors. The wheel's copy, whose names have a prefix, is mended. */
static bool is_too_old_for_nics(void *library)
{
    __typeof__(ucp_get_version) *get_version;
    if (library_bind(library, "towline_ucp_get_version", (void *)&get_version))
        return false;
    unsigned major = 0, minor = 0, patch;
    if (library_bind(library, "ucp_get_version", (void *)&get_version))
        get_version(&major, &minor, &patch);
    return major <= 1 && minor < 19;
}

tl_rdma_survey ucx_survey(void *library, const tl_nic *nics, size_t count)
{
    __typeof__(uct_query_components) *list;
    __typeof__(uct_component_query) *query;
    __typeof__(uct_release_component_list) *release;
    tl_rdma_survey survey = {0};
    uct_component_h *components;
    unsigned component_count;
    if ((nics->kind != TL_NIC_TCP && is_too_old_for_nics(library)) ||
        !library_bind(library, "uct_query_components", (void *)&list) ||
        !library_bind(library, "uct_component_query", (void *)&query) ||
        !library_bind(library, "uct_release_component_list", (void *)&release) ||
        list(&components, &component_count))
        return survey;
    uint32_t served = 0;
    for (unsigned i = 0; i < component_count; i++) {
        uct_component_attr_t found = {.field_mask = UCT_COMPONENT_ATTR_FIELD_MD_RESOURCE_COUNT};
        if (query(components[i], &found) || !found.md_resource_count)
            continue;
        found.field_mask = UCT_COMPONENT_ATTR_FIELD_MD_RESOURCES;
        found.md_resources = calloc(found.md_resource_count, sizeof *found.md_resources);
        if (found.md_resources && !query(components[i], &found)) {
            for (unsigned domain = 0; domain < found.md_resource_count; domain++) {
                const char *name = found.md_resources[domain].md_name;
                survey.has_gpu |= strcmp(name, "cuda_cpy") == 0 || strcmp(name, "rocm_cpy") == 0;
                served |= nics_of(name, nics, count);
            }
        }
        free(found.md_resources);
    }
    release(components);
    survey.nics = (size_t)__builtin_popcount(served);
    return survey;
}
