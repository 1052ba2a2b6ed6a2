/* A program may use the names that the static library uses inside itself. */
int timer_start, plugin_load, text_append;
