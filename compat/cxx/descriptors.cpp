/* Descriptors, and lists of them. */

#include "front.h"
#include "serdes/serdes.h"

#include <cstdio>
#include <stdexcept>

/* ---- Descriptors. Serialised, each is its three numbers, and then its text. ---- */

static void print_line(const std::string &line)
{
    std::fwrite(line.data(), 1, line.size(), stdout);
    std::fputc('\n', stdout);
    std::fflush(stdout);
}

static std::string describe(const nixlBasicDesc &desc)
{
    char text[96];
    std::snprintf(text, sizeof text, "%zu bytes at %#zx on device %zu", desc.len, size_t{desc.addr},
                  size_t{desc.devId});
    return text;
}

static std::string range_part(const nixl_blob_t &serialized)
{
    return serialized.substr(0, sizeof(nixlBasicDesc));
}

static std::string text_part(const nixl_blob_t &serialized)
{
    return serialized.substr(std::min(serialized.size(), sizeof(nixlBasicDesc)));
}

nixlBasicDesc::nixlBasicDesc(const uintptr_t &address, const size_t &length, const uint64_t &device)
    : addr(address), len(length), devId(device)
{
}

nixlBasicDesc::nixlBasicDesc(const nixl_blob_t &serialized)
{
    if (serialized.size() == sizeof *this)
        serialized.copy(reinterpret_cast<char *>(this), sizeof *this);
}

bool nixlBasicDesc::overlaps(const nixlBasicDesc &other) const
{
    if (devId != other.devId)
        return false;
    if (addr == other.addr)
        return len && other.len;
    return addr < other.addr ? other.addr - addr < len : addr - other.addr < other.len;
}

nixl_blob_t nixlBasicDesc::serialize() const
{
    return {reinterpret_cast<const char *>(this), sizeof *this};
}

void nixlBasicDesc::print(const std::string &suffix) const
{
    print_line(describe(*this) + suffix);
}

nixlBlobDesc::nixlBlobDesc(const uintptr_t &address, const size_t &length, const uint64_t &device,
                           const nixl_blob_t &meta)
    : nixlBasicDesc(address, length, device), metaInfo(meta)
{
}

nixlBlobDesc::nixlBlobDesc(const nixlBasicDesc &range, const nixl_blob_t &meta)
    : nixlBasicDesc(range), metaInfo(meta)
{
}

nixlBlobDesc::nixlBlobDesc(const nixl_blob_t &serialized)
    : nixlBasicDesc(range_part(serialized)), metaInfo(text_part(serialized))
{
}

nixl_blob_t nixlBlobDesc::serialize() const
{
    return nixlBasicDesc::serialize() + metaInfo;
}

void nixlBlobDesc::print(const std::string &suffix) const
{
    nixlBasicDesc::print(": " + metaInfo + suffix);
}

nixlRemoteDesc::nixlRemoteDesc(uintptr_t address, size_t length, uint64_t device,
                               const std::string &owner)
    : nixlBasicDesc(address, length, device), remoteAgent(owner)
{
}

nixlRemoteDesc::nixlRemoteDesc(const nixlBasicDesc &range, const std::string &owner)
    : nixlBasicDesc(range), remoteAgent(owner)
{
}

nixlRemoteDesc::nixlRemoteDesc(const nixl_blob_t &serialized)
    : nixlBasicDesc(range_part(serialized)), remoteAgent(text_part(serialized))
{
}

nixl_blob_t nixlRemoteDesc::serialize() const
{
    return nixlBasicDesc::serialize() + remoteAgent;
}

bool operator==(const nixlBasicDesc &left, const nixlBasicDesc &right)
{
    return left.addr == right.addr && left.len == right.len && left.devId == right.devId;
}

bool operator!=(const nixlBasicDesc &left, const nixlBasicDesc &right)
{
    return !(left == right);
}

static bool same_range(const nixlBasicDesc &left, const nixlBasicDesc &right)
{
    return left == right;
}

bool operator==(const nixlBlobDesc &left, const nixlBlobDesc &right)
{
    return same_range(left, right) && left.metaInfo == right.metaInfo;
}

bool operator==(const nixlRemoteDesc &left, const nixlRemoteDesc &right)
{
    return same_range(left, right) && left.remoteAgent == right.remoteAgent;
}

/* ---- Lists. Serialised, each is one field, which holds the core's bytes. ---- */

/* The core has no strided list, so such a list has its own tag, and each row's stride and count
 * travel as that row's text. */
template <class T> static constexpr bool is_strided = std::is_same_v<T, nixlStrideDesc>;
template <class T> static constexpr const char *TAG = is_strided<T> ? "nixlStrided" : "nixlDList";
static constexpr size_t STRIDE_BYTES = sizeof(nixlStrideDesc) - sizeof(nixlBasicDesc);

template <class T>
static constexpr nx_list_kind KIND = std::is_same_v<T, nixlBasicDesc>    ? NX_XFER_LIST
                                     : std::is_same_v<T, nixlRemoteDesc> ? NX_REMOTE_LIST
                                                                         : NX_REG_LIST;

static nx_text stride_and_count(const nx_descs *descs, size_t row)
{
    const char *start = static_cast<const char *>(descs->first) + row * descs->step;
    return {start + sizeof(nixlBasicDesc), STRIDE_BYTES};
}

template <class T>
nixlDescList<T>::nixlDescList(const nixl_mem_t &memory, const int &count)
    : type(memory), descs(count)
{
}

template <class T> nixlDescList<T>::nixlDescList(nixlSerDes *source)
{
    front::guarded([&] {
        std::string bytes = front::required(source).getStr(TAG<T>);
        nx_descs_reader reader;
        if (nx_status status = nx_descs_open(bytes.data(), bytes.size(), &reader))
            return status;
        if (reader.kind != KIND<T>)
            throw front::Refusal{"the serialised list has another type of descriptor"};
        std::vector<T> rows(reader.count);
        for (T &row : rows) {
            nx_desc desc;
            nx_text text;
            nx_descs_next(&reader, &desc, &text);
            static_cast<nixlBasicDesc &>(row) = {desc.address, desc.length, desc.device};
            if constexpr (front::has_text<T>)
                (row.*front::text_member<T>).append(text.bytes, text.size);
            if constexpr (is_strided<T>) {
                if (text.size != STRIDE_BYTES)
                    throw front::Refusal{"the serialised list has no strides"};
                std::copy_n(text.bytes, text.size, reinterpret_cast<char *>(&row) + sizeof desc);
            }
        }
        type = static_cast<nixl_mem_t>(reader.memory);
        descs.swap(rows);
        return NX_SUCCESS;
    });
}

template <class T> nixl_status_t nixlDescList<T>::serialize(nixlSerDes *destination) const
{
    std::string serialized;
    nixl_status_t result = front::guarded([&] {
        front::required(destination);
        nx_descs rows = front::rows_of(*this);
        if (std::exchange(rows.is_strided, false))
            rows.text_of = stride_and_count;
        void *bytes;
        size_t size;
        nx_status status = nx_descs_serialize(&rows, KIND<T>, &bytes, &size);
        if (status == NX_SUCCESS)
            serialized = front::adopt(bytes, size);
        return status;
    });
    return result == NIXL_SUCCESS ? destination->addStr(TAG<T>, serialized) : result;
}

template <class T> void nixlDescList<T>::resize(const size_t &count)
{
    descs.resize(count);
}

template <class T> void nixlDescList<T>::addDesc(const T &desc)
{
    descs.push_back(desc);
}

template <class T> void nixlDescList<T>::remDesc(const int &index)
{
    if (index < 0 || index >= std::ssize(descs))
        throw std::out_of_range("the list has no descriptor at that index");
    descs.erase(descs.begin() + index);
}

template <class T> int nixlDescList<T>::getIndex(const nixlBasicDesc &range) const
{
    for (size_t index = 0; index < descs.size(); index++)
        if (same_range(descs[index], range))
            return static_cast<int>(index);
    return NIXL_ERR_NOT_FOUND;
}

template <class T> nixl_xfer_dlist_t nixlDescList<T>::trim() const
{
    nixl_xfer_dlist_t ranges(type, descCount());
    std::copy(descs.begin(), descs.end(), ranges.begin());
    return ranges;
}

template <class T> std::string nixlDescList<T>::to_string(bool compact) const
{
    std::string text = std::to_string(descs.size()) + " in " + nixlEnumStrings::memTypeStr(type);
    if (!compact)
        for (const T &desc : descs)
            text.append("\n    ").append(describe(desc));
    return text;
}

template <class T> void nixlDescList<T>::print() const
{
    print_line(to_string());
}

template <class T> bool operator==(const nixlDescList<T> &left, const nixlDescList<T> &right)
{
    return left.getType() == right.getType() &&
           std::equal(left.begin(), left.end(), right.begin(), right.end());
}

template class nixlDescList<nixlBasicDesc>;
template class nixlDescList<nixlStrideDesc>;
template class nixlDescList<nixlBlobDesc>;
template class nixlDescList<nixlRemoteDesc>;
template bool operator==(const nixl_xfer_dlist_t &, const nixl_xfer_dlist_t &);
template bool operator==(const nixl_stride_dlist_t &, const nixl_stride_dlist_t &);
template bool operator==(const nixl_reg_dlist_t &, const nixl_reg_dlist_t &);
template bool operator==(const nixl_remote_dlist_t &, const nixl_remote_dlist_t &);
