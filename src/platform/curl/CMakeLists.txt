# Not a plugin. Each plugin that speaks HTTP compiles http_client.c in; this file keeps it out of the
# library, which links only libc.
