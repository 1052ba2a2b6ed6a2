towline_plugin_library(libjansson)
towline_plugin(safetensors safetensors.c ../dtypes.c LIBRARIES libjansson)
