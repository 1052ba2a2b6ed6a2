/* The descriptors and lists of NIXL's C++ API, as Towline provides it.
 *
 * Programs that were built against NIXL have these fields, and the order of a list's virtual
 * functions, compiled in. A constructor that is given a damaged blob leaves every field zero.
 */
#pragma once

#include "nixl_types.h"

#include <algorithm>
#include <limits>
#include <tuple>
#include <utility>

#pragma GCC visibility push(default)

/* A range of memory. For storage, `addr` is an offset, and `devId` names the file or object. */
class nixlBasicDesc
{
  public:
    uintptr_t addr = 0;
    size_t len = 0;
    uint64_t devId = 0;

    nixlBasicDesc() = default;
    nixlBasicDesc(const uintptr_t &address, const size_t &length, const uint64_t &device);
    nixlBasicDesc(const nixl_blob_t &serialized);

    bool operator<(const nixlBasicDesc &other) const noexcept
    {
        return std::tie(devId, addr, len) < std::tie(other.devId, other.addr, other.len);
    }

    bool covers(const nixlBasicDesc &other) const noexcept
    {
        return devId == other.devId && addr <= other.addr && other.len <= len &&
               other.addr - addr <= len - other.len;
    }

    bool overlaps(const nixlBasicDesc &other) const;
    nixl_blob_t serialize() const;
    void print(const std::string &suffix) const;
};

/* `count` ranges of `len` bytes, whose starts are `stride` bytes apart. */
struct nixlStrideDesc : nixlBasicDesc {
    size_t stride = 0;
    size_t count = 0;

    using nixlBasicDesc::nixlBasicDesc;
    nixlStrideDesc() = default;
    nixlStrideDesc(const uintptr_t &address, const size_t &length, const uint64_t &device,
                   const size_t &step, const size_t &ranges)
        : nixlBasicDesc(address, length, device), stride(step), count(ranges)
    {
    }
};

/* A range to register. For storage, `metaInfo` may hold a path or a key. */
class nixlBlobDesc : public nixlBasicDesc
{
  public:
    nixl_blob_t metaInfo;

    using nixlBasicDesc::nixlBasicDesc;
    nixlBlobDesc() = default;
    nixlBlobDesc(const uintptr_t &address, const size_t &length, const uint64_t &device,
                 const nixl_blob_t &meta);
    nixlBlobDesc(const nixlBasicDesc &range, const nixl_blob_t &meta);
    nixlBlobDesc(const nixl_blob_t &serialized);

    nixl_blob_t serialize() const;
    void print(const std::string &suffix) const;
};

/* A range of another agent's, in a memory view. */
struct nixlRemoteDesc : nixlBasicDesc {
    std::string remoteAgent;

    using nixlBasicDesc::nixlBasicDesc;
    nixlRemoteDesc() = default;
    nixlRemoteDesc(uintptr_t address, size_t length, uint64_t device, const std::string &owner);
    nixlRemoteDesc(const nixlBasicDesc &range, const std::string &owner);
    explicit nixlRemoteDesc(const nixl_blob_t &serialized);

    nixl_blob_t serialize() const;
};

bool operator==(const nixlBasicDesc &left, const nixlBasicDesc &right);
bool operator!=(const nixlBasicDesc &left, const nixlBasicDesc &right);
bool operator==(const nixlBlobDesc &left, const nixlBlobDesc &right);
bool operator==(const nixlRemoteDesc &left, const nixlRemoteDesc &right);

inline bool operator==(const nixlStrideDesc &left, const nixlStrideDesc &right)
{
    return static_cast<const nixlBasicDesc &>(left) == right && left.stride == right.stride &&
           left.count == right.count;
}

inline bool operator!=(const nixlStrideDesc &left, const nixlStrideDesc &right)
{
    return !(left == right);
}

/* Descriptors in one kind of memory. `T` is one of the four types above. */
template <class T> class nixlDescList
{
  public:
    nixlDescList(const nixl_mem_t &memory, const int &count = 0);
    /* Reads what serialize() wrote. A damaged list comes out empty. */
    nixlDescList(nixlSerDes *source);
    nixlDescList(const nixlDescList &) = default;
    nixlDescList(nixlDescList &&) noexcept = default;
    nixlDescList &operator=(const nixlDescList &) = default;
    nixlDescList &operator=(nixlDescList &&) noexcept = default;

    virtual ~nixlDescList() = default;
    virtual void resize(const size_t &count);
    virtual void addDesc(const T &desc);
    /* The position of the first descriptor with this range, or NIXL_ERR_NOT_FOUND. */
    virtual int getIndex(const nixlBasicDesc &range) const;

    /* Throws std::out_of_range. */
    void remDesc(const int &index);
    /* The ranges alone. */
    nixlDescList<nixlBasicDesc> trim() const;
    nixl_status_t serialize(nixlSerDes *destination) const;
    std::string to_string(bool compact = false) const;
    void print() const;

    // clang-format off
    nixl_mem_t getType() const { return type; }
    int descCount() const { return static_cast<int>(descs.size()); }
    bool isEmpty() const noexcept { return descs.empty(); }
    T &operator[](size_t index) { return descs[index]; }
    const T &operator[](size_t index) const { return descs[index]; }
    typename std::vector<T>::iterator begin() { return descs.begin(); }
    typename std::vector<T>::iterator end() { return descs.end(); }
    typename std::vector<T>::const_iterator begin() const { return descs.begin(); }
    typename std::vector<T>::const_iterator end() const { return descs.end(); }
    void reserve(size_t count) { descs.reserve(count); }
    void clear() { descs.clear(); }
    // clang-format on

    template <class... Arguments> T &emplace(Arguments &&...arguments)
    {
        return descs.emplace_back(std::forward<Arguments>(arguments)...);
    }

  protected:
    nixl_mem_t type = DRAM_SEG;
    std::vector<T> descs;
};

template <class T> bool operator==(const nixlDescList<T> &left, const nixlDescList<T> &right);

using nixl_xfer_dlist_t = nixlDescList<nixlBasicDesc>;
using nixl_local_dlist_t = nixlDescList<nixlBasicDesc>;
using nixl_stride_dlist_t = nixlDescList<nixlStrideDesc>;
using nixl_reg_dlist_t = nixlDescList<nixlBlobDesc>;
using nixl_remote_dlist_t = nixlDescList<nixlRemoteDesc>;

#pragma GCC visibility pop
