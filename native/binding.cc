#include "binding.h"

#include <climits>
#include <cstring>
#include <string>

namespace mpiad {
namespace {

constexpr std::size_t kStatusBytes = 128;
constexpr std::size_t kErrorBytes =
    4096;  // MPI_MAX_ERROR_STRING is at most 1024 in the known MPIs.

// `H` is an integer as wide as this MPI's handles.
template <class H>
class BindingOf final : public Binding {
 public:
  explicit BindingOf(const Library& library) : mpi_(library) {}

  Handle Isend(const void* data, std::size_t bytes, Datatype type, int peer, int tag, Handle comm,
               bool is_synchronous) override {
    void* const function = is_synchronous ? mpi_.issend : mpi_.isend;
    return Post(function, data, Count(bytes, type), Narrow(type.handle), peer, tag, Narrow(comm));
  }

  Handle Irecv(void* data, std::size_t bytes, Datatype type, int peer, int tag,
               Handle comm) override {
    return Post(mpi_.irecv, data, Count(bytes, type), Narrow(type.handle), peer, tag, Narrow(comm));
  }

  Handle Start(const Collective& call, const void* in, void* out, Datatype datatype,
               Handle communicator) override {
    const H type = Narrow(datatype.handle), op = Narrow(call.op), comm = Narrow(communicator);
    const Collective::Counts &send = call.send, &receive = call.receive;
    const int *sends = send.counts.data(), *receives = receive.counts.data();
    switch (call.kind) {
      case CollectiveKind::kBarrier:
        return Post(mpi_.ibarrier, comm);
      case CollectiveKind::kBcast:
        return Post(mpi_.ibcast, out, receive.total, type, call.root, comm);
      case CollectiveKind::kReduce:
        return Post(mpi_.ireduce, in, out, send.total, type, op, call.root, comm);
      case CollectiveKind::kAllreduce:
        return Post(mpi_.iallreduce, in, out, send.total, type, op, comm);
      case CollectiveKind::kGather:
        return Post(mpi_.igatherv, in, send.total, type, out, receives, receive.starts.data(), type,
                    call.root, comm);
      case CollectiveKind::kScatter:
        return Post(mpi_.iscatterv, in, sends, send.starts.data(), type, out, receive.total, type,
                    call.root, comm);
      case CollectiveKind::kAllgather:
        return Post(mpi_.iallgatherv, in, send.total, type, out, receives, receive.starts.data(),
                    type, comm);
      case CollectiveKind::kReduceScatter:
        return Post(mpi_.ireduce_scatter, in, out, sends, type, op, comm);
      case CollectiveKind::kAlltoall:
        return Post(mpi_.ialltoallv, in, sends, send.starts.data(), type, out, receives,
                    receive.starts.data(), type, comm);
      case CollectiveKind::kScan:
        return Post(mpi_.iscan, in, out, send.total, type, op, comm);
      case CollectiveKind::kExscan:
        return Post(mpi_.iexscan, in, out, send.total, type, op, comm);
    }
    throw Error("unknown collective.");
  }

  Handle SumChecksums(Collective& call, Handle comm) override {
    return Post(mpi_.iallreduce, call.checksums.data(), call.totals.data(),
                static_cast<int>(call.totals.size()), Narrow(mpi_.uint64), Narrow(mpi_.sum),
                Narrow(comm));
  }

  void Cancel(Handle request) override {
    H narrow = Narrow(request);
    Call(mpi_.cancel, &narrow);
  }

  bool Iprobe(Envelope& wanted, Handle comm) override {
    Status status;
    int found = 0;
    Call(mpi_.iprobe, wanted.peer, wanted.tag, Narrow(comm), &found, &status);
    if (found) wanted = Read(status);
    return found != 0;
  }

  bool Test(Handle& request, Envelope* matched) override {
    Status status;
    H narrow = Narrow(request);
    int done = 0, cancelled = 0;
    Call(mpi_.test, &narrow, &done, &status);
    request = narrow;
    if (done && matched) {
      Call(mpi_.test_cancelled, &status, &cancelled);
      *matched = cancelled ? Envelope{mpi_.proc_null, 0, 0} : Read(status);
    }
    return done != 0;
  }

 private:
  struct Status {
    alignas(std::max_align_t) char bytes[kStatusBytes] = {};
  };

  Envelope Read(const Status& status) const {
    Envelope envelope;
    std::int64_t bytes = 0;  // An MPI_Count.
    std::memcpy(&envelope.peer, status.bytes + mpi_.source_offset, sizeof(int));
    std::memcpy(&envelope.tag, status.bytes + mpi_.tag_offset, sizeof(int));
    Call(mpi_.get_elements_x, &status, Narrow(mpi_.byte), &bytes);
    envelope.bytes = static_cast<std::size_t>(bytes);
    return envelope;
  }

  static H Narrow(Handle handle) { return static_cast<H>(handle); }

  template <class... Args>
  void Call(void* function, Args... args) const {
    const int code = reinterpret_cast<int (*)(Args...)>(function)(args...);
    if (code == 0) return;
    char text[kErrorBytes] = {};
    int length = 0;
    if (reinterpret_cast<int (*)(int, char*, int*)>(mpi_.error_string)(code, text, &length) != 0) {
      throw Error("MPI reports error code " + std::to_string(code));
    }
    throw Error(std::string("MPI reports: ") + text);
  }

  template <class... Args>
  Handle Post(void* function, Args... args) const {
    H request = 0;
    Call(function, args..., &request);
    return request;
  }

  const Library mpi_;
};

}  // namespace

int Count(std::size_t bytes, Datatype type) {
  const std::size_t count = bytes / type.size;
  if (count > INT_MAX) {
    throw Error("a message of " + std::to_string(count) +
                " elements is more than MPI can count. Send it in parts.");
  }
  return static_cast<int>(count);
}

void Collective::Counts::Add(std::size_t count) {
  const int end = Count(static_cast<std::size_t>(total) + count, {0, 1});
  starts.push_back(total);
  counts.push_back(end - total);
  total = end;
}

std::unique_ptr<Binding> Binding::Create(const Library& library) {
  if (static_cast<std::size_t>(library.status_size) <= kStatusBytes) {
    if (library.handle_size == 4) return std::make_unique<BindingOf<std::uint32_t>>(library);
    if (library.handle_size == 8) return std::make_unique<BindingOf<std::uint64_t>>(library);
  }
  throw Error(
      "this MPI's handles or statuses have a size that mpiad does not know. Use MPICH or Open "
      "MPI.");
}

}  // namespace mpiad
