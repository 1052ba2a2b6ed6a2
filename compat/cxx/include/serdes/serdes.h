/* NIXL's buffer of tagged fields, as Towline provides it. Fields are read in the order in which
 * they were added, and a read that fails consumes nothing. */
#pragma once

#include "../nixl_types.h"

#include <sys/types.h>

#pragma GCC visibility push(default)

class nixlSerDes
{
  public:
    nixlSerDes();

    nixl_status_t addStr(const std::string &tag, const std::string &text);
    nixl_status_t addBuf(const std::string &tag, const void *bytes, ssize_t size);

    /* If the next field is damaged or has another tag, these give "", -1 and NIXL_ERR_MISMATCH. */
    std::string getStr(const std::string &tag);
    ssize_t getBufLen(const std::string &tag) const;
    nixl_status_t getBuf(const std::string &tag, void *bytes, ssize_t size);

    std::string exportStr() const;
    nixl_status_t importStr(const std::string &exported);

    static std::string _bytesToString(const void *bytes, ssize_t size);
    static void _stringToBytes(void *bytes, const std::string &text, ssize_t size);

  private:
    std::string buffer;
    ssize_t next; /* the offset of the next field to read */
    [[maybe_unused]] int reserved = 0;
};

#pragma GCC visibility pop
