// The posts and waits of handlers.h, on the host's memory, for programs that are not compiled.
// A post that `reverses` a request is an adjoint, and so is a wait for a negative one.
// Posts return the forward request.
// All return -1 when they fail. exports.cc defines them.

#pragma once

#include <cstddef>
#include <cstdint>

#include "runtime.h"

#define MPIAD_EXPORT extern "C" __attribute__((visibility("default")))

namespace mpiad {

// The arguments of a post or a wait. ctypes passes them twice as fast in one piece.
struct Packed {
  const char* site;
  std::int64_t comm, datatype, tape, request;  // A post has the request that it reverses, if any.
  void* const* data;                           // Where the address of its elements is.
  std::size_t bytes;
  std::int64_t peer, tag, mode;

  RequestId Id() const { return Int(request); }
  Span Data() const { return {*data, bytes}; }
  Call Post() const { return {site, Int(comm), Int(datatype), Int(tape), request != 0}; }
  Call Wait() const { return {site, Int(comm), Int(datatype), Int(tape), request < 0}; }
};

// In memory, the counts that it sends and then those that it receives follow.
struct PackedCollective {
  std::int64_t kind, op, root, sends, receives;
  std::uint64_t terms, balance;
};

}  // namespace mpiad

MPIAD_EXPORT int mpiad_isend(const mpiad::Packed* p);
MPIAD_EXPORT int mpiad_irecv(const mpiad::Packed* p);
MPIAD_EXPORT int mpiad_wait_send(const mpiad::Packed* p);
MPIAD_EXPORT int mpiad_wait_recv(const mpiad::Packed* p);
// `lent` is null, or where the address of memory for the result is.
MPIAD_EXPORT int mpiad_icollective(const mpiad::Packed* p, const mpiad::PackedCollective* c,
                                   void* const* lent);
MPIAD_EXPORT int mpiad_wait_collective(const mpiad::Packed* p);
