// The MPI that mpi4py loaded, called without mpi.h.
//
// Python supplies the functions' addresses, the constants and the layout of a status in a
// `Library`, so one binary serves every MPI.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <stdexcept>
#include <vector>

#include "abi.h"

namespace mpiad {

// An MPI handle of any kind, widened: an int in MPICH and a pointer in Open MPI.
using Handle = std::uint64_t;

struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// An error that already names its rank and line.
struct PlacedError : Error {
  using Error::Error;
};

struct Datatype {
  Handle handle;
  std::size_t size;
};

// The elements in so many bytes. Throws if they are more than MPI's `int` can count.
int Count(std::size_t bytes, Datatype type);

// What a message turned out to be.
struct Envelope {
  int peer = 0;
  int tag = 0;
  std::size_t bytes = 0;
};

// Counts are in elements: one a rank where MPI takes a vector, else one, or none if no data moves.
struct Collective {
  // What MPI points into until the call completes.
  struct Counts {
    std::vector<int> counts, starts;
    int total = 0;
    void Add(std::size_t count);
  };

  CollectiveKind kind = CollectiveKind::kBarrier;
  Handle op = 0;
  int root = 0;
  Counts send, receive;
  // This rank's checksums, from mpiad/rules/agreement.py, and their sums.
  // The first is zero if there is no check.
  std::array<std::uint64_t, 2> checksums{}, totals{};
  // For an adjoint's allgather, whether each wait brings only the next rank's block.
  bool in_turns = false;
};

// Every call is nonblocking, returns its request, and throws `Error` when MPI reports one.
class Binding {
 public:
  static std::unique_ptr<Binding> Create(const Library& library);
  virtual ~Binding() = default;

  virtual Handle Isend(const void* data, std::size_t bytes, Datatype type, int peer, int tag,
                       Handle comm, bool is_synchronous) = 0;
  virtual Handle Irecv(void* data, std::size_t bytes, Datatype type, int peer, int tag,
                       Handle comm) = 0;
  // A broadcast uses `out` alone.
  virtual Handle Start(const Collective& call, const void* in, void* out, Datatype type,
                       Handle comm) = 0;

  virtual Handle SumChecksums(Collective& call, Handle comm) = 0;

  virtual void Cancel(Handle request) = 0;
  virtual bool Iprobe(Envelope& wanted, Handle comm) = 0;
  // Whether the request has completed. Pass `matched` for a receive only.
  // A cancelled receive has matched a message from PROC_NULL.
  virtual bool Test(Handle& request, Envelope* matched) = 0;
};

}  // namespace mpiad
