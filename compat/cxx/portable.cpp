/* What a new GCC expects of libstdc++, and the libstdc++ of the oldest system that a wheel promises
 * lacks. Only wheels link this, and packaging/wheels/audit.py finds whatever else is missing. */

#include <cxxabi.h>
#include <exception>
#include <new>
#include <string>

#if _GLIBCXX_RELEASE >= 11
void std::__throw_bad_array_new_length()
{
    throw std::bad_array_new_length();
}
#endif

#if _GLIBCXX_RELEASE >= 13
template void std::string::_M_replace_cold(char *, size_t, const char *, size_t, size_t);
#endif

#if _GLIBCXX_RELEASE >= 14
extern "C" [[noreturn]] void __cxa_call_terminate(void *exception) noexcept
{
    if (exception)
        abi::__cxa_begin_catch(exception);
    std::terminate();
}
#endif
