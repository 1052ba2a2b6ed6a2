/* The buffer is a signature, and then for each field its tag, its length in 8 bytes, its bytes and
 * a bar. That is NIXL's format, in which programs also send fields of their own. */

#include "serdes/serdes.h"
#include "front.h"

#include <cstring>
#include <string_view>

static constexpr std::string_view SIGNATURE = "nixlSerDes|";

static nixl_status_t mismatch(const char *reason)
{
    return static_cast<nixl_status_t>(nx_refuse(NX_ERR_MISMATCH, reason));
}

nixlSerDes::nixlSerDes() : buffer(SIGNATURE), next(SIGNATURE.size())
{
}

nixl_status_t nixlSerDes::addStr(const std::string &tag, const std::string &text)
{
    return addBuf(tag, text.data(), std::ssize(text));
}

nixl_status_t nixlSerDes::addBuf(const std::string &tag, const void *bytes, ssize_t size)
{
    return front::guarded([&] {
        if (size < 0 || (size && !bytes))
            throw front::Refusal{"a field's bytes are null, or its size is negative"};
        buffer.reserve(buffer.size() + tag.size() + sizeof size + size + 1);
        buffer.append(tag).append(reinterpret_cast<const char *>(&size), sizeof size);
        buffer.append(static_cast<const char *>(bytes), size).push_back('|');
        return NX_SUCCESS;
    });
}

ssize_t nixlSerDes::getBufLen(const std::string &tag) const
{
    std::string_view rest = std::string_view(buffer).substr(next);
    size_t size, header = tag.size() + sizeof size;
    if (rest.size() > header && rest.starts_with(tag)) {
        std::memcpy(&size, rest.data() + tag.size(), sizeof size);
        if (size < rest.size() - header)
            return static_cast<ssize_t>(size);
    }
    mismatch("the next serialised field is damaged, or has another tag");
    return -1;
}

nixl_status_t nixlSerDes::getBuf(const std::string &tag, void *bytes, ssize_t size)
{
    ssize_t found = getBufLen(tag);
    if (found < 0)
        return NIXL_ERR_MISMATCH;
    if (found != size)
        return mismatch("the next serialised field has another size");
    return front::guarded([&] {
        if (size && !bytes)
            throw front::Refusal{"the place for a field's bytes is null"};
        size_t start = next + tag.size() + sizeof size;
        buffer.copy(static_cast<char *>(bytes), size, start);
        next = static_cast<ssize_t>(start) + size + 1;
        return NX_SUCCESS;
    });
}

std::string nixlSerDes::getStr(const std::string &tag)
{
    ssize_t size = getBufLen(tag);
    if (size < 0)
        return {};
    std::string text(size, '\0');
    getBuf(tag, text.data(), size);
    return text;
}

std::string nixlSerDes::exportStr() const
{
    return buffer;
}

nixl_status_t nixlSerDes::importStr(const std::string &exported)
{
    if (!exported.starts_with(SIGNATURE))
        return mismatch("these bytes did not come from nixlSerDes::exportStr");
    buffer = exported;
    next = SIGNATURE.size();
    return NIXL_SUCCESS;
}

std::string nixlSerDes::_bytesToString(const void *bytes, ssize_t size)
{
    return {static_cast<const char *>(bytes), static_cast<size_t>(size)};
}

void nixlSerDes::_stringToBytes(void *bytes, const std::string &text, ssize_t size)
{
    text.copy(static_cast<char *>(bytes), size);
}
