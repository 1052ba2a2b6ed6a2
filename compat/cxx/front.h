/* What the files of the C++ front share: the core's view of C++ containers, and the one place
 * where a failure becomes a status. */
#pragma once

#include "core/core.h"
#include "nixl_descriptors.h"

#include <cstdlib>
#include <memory>
#include <type_traits>

namespace front
{

/* Bad input that the front has found. It never leaves guarded(). */
struct Refusal {
    const char *reason;
};

/* Runs the body of a public call, and reports its error. */
template <class Body> nixl_status_t guarded(Body body) noexcept
{
    try {
        nx_status status = body();
        return static_cast<nixl_status_t>(status < 0 ? nx_report(status) : status);
    } catch (const Refusal &refusal) {
        return static_cast<nixl_status_t>(nx_refuse(NX_ERR_INVALID_PARAM, refusal.reason));
    } catch (const std::exception &error) {
        return static_cast<nixl_status_t>(nx_refuse(NX_ERR_BACKEND, error.what()));
    }
}

template <class Handle> Handle &required(Handle *handle)
{
    if (!handle)
        throw Refusal{"the handle is null"};
    return *handle;
}

/* The core would cut such a name short, and so might find another. */
inline const char *c_string(const std::string &name)
{
    if (name.find('\0') != std::string::npos)
        throw Refusal{"a name or a parameter has a zero byte"};
    return name.c_str();
}

inline nx_text text_of(const std::string &text)
{
    return {text.data(), text.size()};
}

/* Copies and frees the bytes that a call of the core has given. */
inline std::string adopt(void *bytes, size_t size)
{
    struct Free {
        void operator()(void *memory) const
        {
            std::free(memory);
        }
    };
    std::unique_ptr<void, Free> owner(bytes);
    return {static_cast<const char *>(bytes), size};
}

/* The member in which a descriptor keeps its text, if it has one. */
template <class T> inline constexpr std::nullptr_t text_member = nullptr;
template <> inline constexpr auto text_member<nixlBlobDesc> = &nixlBlobDesc::metaInfo;
template <> inline constexpr auto text_member<nixlRemoteDesc> = &nixlRemoteDesc::remoteAgent;

template <class T>
inline constexpr bool has_text = !std::is_null_pointer_v<decltype(text_member<T>)>;

/* The core reads the list in place. */
template <class T> nx_descs rows_of(const nixlDescList<T> &list)
{
    nx_descs rows{};
    rows.memory = static_cast<nx_memory>(list.getType());
    rows.first = std::to_address(list.begin());
    rows.count = list.end() - list.begin();
    rows.step = sizeof(T);
    rows.is_strided = std::is_same_v<T, nixlStrideDesc>;
    if constexpr (has_text<T>)
        rows.text_of = [](const nx_descs *descs, size_t row) {
            return text_of(static_cast<const T *>(descs->first)[row].*text_member<T>);
        };
    return rows;
}

} // namespace front
