/* Compares Towline's own declarations of a vendor's library with the vendor's, as the compiler
 * reads them. The files beside this one have only to compile. */
#pragma once

#include <cstddef>
#include <type_traits>

template <class T> constexpr bool is_word = std::is_scalar_v<T> && !std::is_floating_point_v<T>;

/* An integer may stand for an enum or a pointer of its size, and a void pointer for any pointer. */
template <class Ours, class Theirs> constexpr bool agree()
{
    if constexpr (std::is_void_v<Ours> || std::is_void_v<Theirs>)
        return std::is_void_v<Ours> && std::is_void_v<Theirs>;
    else if constexpr (!std::is_pointer_v<Ours> || !std::is_pointer_v<Theirs>)
        return sizeof(Ours) == sizeof(Theirs) && is_word<Ours> == is_word<Theirs>;
    else if constexpr (std::is_void_v<std::remove_pointer_t<Ours>>)
        return true;
    else
        return agree<std::remove_pointer_t<Ours>, std::remove_pointer_t<Theirs>>();
}

template <class OurResult, class... Ours, class TheirResult, class... Theirs>
constexpr bool calls_agree(OurResult (*)(Ours...), TheirResult (*)(Theirs...))
{
    if constexpr (sizeof...(Ours) != sizeof...(Theirs))
        return false;
    else
        return agree<OurResult, TheirResult>() && (agree<Ours, Theirs>() && ...);
}

static_assert(!agree<int *, size_t *>() && !agree<int, void *>() && !agree<long, double>());

#define SAME_CALL(ours, theirs) \
    static_assert(calls_agree((ours) nullptr, (theirs) nullptr), #theirs);
#define SAME_VALUE(ours, theirs) static_assert((long)(ours) == (long)(theirs), #theirs)
#define SAME_FIELD(ours, our_field, theirs, their_field)                            \
    static_assert(sizeof(ours) == sizeof(theirs) &&                                 \
                      offsetof(ours, our_field) == offsetof(theirs, their_field) && \
                      sizeof(ours::our_field) == sizeof(theirs::their_field),       \
                  #theirs "." #their_field)
