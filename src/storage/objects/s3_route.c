/* Maps a bucket to its URL and the scope of its signatures, by the endpoint rules that AWS's SDKs
 * share. The rules know partitions, FIPS, access points and directory buckets. */
#include "aws_library.h"
#include "s3.h"

#include <aws/common/json.h>
#include <aws/s3/s3_endpoint_resolver.h>
#include <aws/sdkutils/endpoints_rule_engine.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

#define ANY_REGION "us-east-1"

static struct aws_endpoints_rule_engine *engine;

static void load_rules(void)
{
    engine = aws_s3_endpoint_resolver_new(aws_default_allocator());
}

static void set_text(struct aws_endpoints_request_context *context, const char *name,
                     const char *text)
{
    if (text)
        aws_endpoints_request_context_add_string(aws_default_allocator(), context, cursor_of(name),
                                                 cursor_of(text));
}

static void set_switch(struct aws_endpoints_request_context *context, const char *name, bool is_on)
{
    aws_endpoints_request_context_add_boolean(aws_default_allocator(), context, cursor_of(name),
                                              is_on);
}

static bool is_arn(const struct s3_bucket *bucket)
{
    return bucket->name && !strncmp(bucket->name, "arn:", 4);
}

/* Gives the URL, and the endpoint's properties as JSON. */
static tl_status apply_rules(const struct s3_bucket *bucket, const char *region, struct string *url,
                             struct string *properties)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_rules);
    bool is_aws = !bucket->endpoint;
    bool is_path = !is_arn(bucket) && (bucket->addressing == ADDRESSING_PATH ||
                                       (bucket->addressing == ADDRESSING_AUTO && !is_aws));
    struct aws_endpoints_request_context *context =
        aws_endpoints_request_context_new(aws_default_allocator());
    set_text(context, "Bucket", bucket->name);
    set_text(context, "Region", region);
    set_text(context, "Endpoint", bucket->endpoint);
    set_switch(context, "ForcePathStyle", is_path);
    /* The rules refuse these beside an endpoint, but a profile may have them for other buckets. */
    set_switch(context, "UseFIPS", is_aws && bucket->uses_fips);
    set_switch(context, "UseDualStack", is_aws && bucket->uses_dual_stack);
    set_switch(context, "Accelerate", is_aws && !is_path && bucket->uses_acceleration);
    set_switch(context, "UseArnRegion", bucket->uses_arn_region);
    set_switch(context, "DisableS3ExpressSessionAuth", bucket->skips_sessions);

    struct aws_endpoints_resolved_endpoint *resolved = NULL;
    struct aws_byte_cursor text = cursor_of("no rule applies"), json = {0};
    bool is_found = engine && !aws_endpoints_rule_engine_resolve(engine, context, &resolved) &&
                    !aws_endpoints_resolved_endpoint_get_url(resolved, &text) &&
                    !aws_endpoints_resolved_endpoint_get_properties(resolved, &json);
    if (!is_found && resolved)
        aws_endpoints_resolved_endpoint_get_error(resolved, &text);
    string_add(url, PRInSTR, AWS_BYTE_CURSOR_PRI(text));
    string_add(properties, PRInSTR, AWS_BYTE_CURSOR_PRI(json));
    aws_endpoints_resolved_endpoint_release(resolved);
    aws_endpoints_request_context_release(context);
    if (url->is_broken || properties->is_broken)
        return FAIL_NO_MEMORY("a URL");
    if (!is_found)
        return FAIL(TL_ERR_INVALID, "bucket, region and endpoint give no address: %s", url->data);
    return TL_OK;
}

static const struct aws_json_value *member(const struct aws_json_value *object, const char *name)
{
    return object ? aws_json_value_get_from_object(object, cursor_of(name)) : NULL;
}

static const struct aws_json_value *first_of(const struct aws_json_value *array)
{
    return array ? aws_json_get_array_element(array, 0) : NULL;
}

static struct aws_byte_cursor text_of(const struct aws_json_value *value, const char *fallback)
{
    struct aws_byte_cursor text;
    return value && !aws_json_value_get_string(value, &text) ? text : cursor_of(fallback);
}

static void read_scope(const char *properties, bool has_own_region, const char *region,
                       struct route *route)
{
    struct aws_json_value *root =
        aws_json_value_new_from_string(aws_default_allocator(), cursor_of(properties));
    const struct aws_json_value *scheme = first_of(member(root, "authSchemes"));
    struct aws_byte_cursor name = text_of(member(scheme, "name"), "sigv4");
    route->is_multi_region = aws_byte_cursor_eq_c_str(&name, "sigv4a");
    route->has_sessions = aws_byte_cursor_eq_c_str(&name, "sigv4-s3express");
    struct aws_byte_cursor service = text_of(member(scheme, "signingName"), "s3");
    struct aws_byte_cursor scope = text_of(
        first_of(member(scheme, "signingRegionSet")) ?: member(scheme, "signingRegion"), region);
    route->signing_name = strndup((const char *)service.ptr, service.len);
    route->region = has_own_region ? strdup(region) : strndup((const char *)scope.ptr, scope.len);
    aws_json_value_destroy(root);
}

tl_status s3_find_route(const struct s3_bucket *bucket, const char *region, struct route *route)
{
    /* Another server's operator may have chosen a region's name that the rules would refuse. */
    bool has_own_region = bucket->endpoint && !is_arn(bucket) && strcmp(region, "aws-global") != 0;
    struct string url = {0}, properties = {0};
    struct address *address = &route->address;
    tl_status status = apply_rules(bucket, has_own_region ? ANY_REGION : region, &url, &properties)
                           ?: address_parse(address, "the bucket's address", url.data, NULL);
    if (!status) {
        read_scope(string_text(&properties), has_own_region, region, route);
        size_t length = strlen(bucket->name);
        const char *path = string_text(&address->path), *last = strrchr(path, '/');
        if (!strncmp(address->host.data, bucket->name, length) &&
            address->host.data[length] == '.' && !(last && !strcmp(last + 1, bucket->name)))
            route->bucket_in_host = length + 1;
        route->bucket_path_length = address->path.length;
        if (bucket->prefix) {
            string_add(&address->path, "/");
            string_add_escaped(&address->path, bucket->prefix, "/");
        }
        if (address->path.is_broken || !route->signing_name || !route->region)
            status = FAIL_NO_MEMORY("a store");
    }
    string_free(&url);
    string_free(&properties);
    return status;
}

tl_status s3_add_regional_domain(const char *region, struct string *host)
{
    struct string url = {0}, properties = {0};
    const struct s3_bucket none = {.addressing = ADDRESSING_AUTO};
    tl_status status = apply_rules(&none, region, &url, &properties);
    if (!status)
        string_add(host, "%s", url.data + strcspn(url.data, ".") + 1);
    string_free(&url);
    string_free(&properties);
    return status;
}
