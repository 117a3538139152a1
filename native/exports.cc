// What Python calls through ctypes.
// A function returns -1 when it fails, and `mpiad_take_error` then says why.

#include <cstdint>
#include <cstdlib>
#include <exception>
#include <string>
#include <type_traits>
#include <utility>

#include "cuda_memory.h"
#include "departures.h"
#include "interrupts.h"
#include "packed.h"
#include "runtime.h"

namespace {

using mpiad::Departures;
using mpiad::Handle;
using mpiad::HostMemory;
using mpiad::Int;
using mpiad::Packed;
using mpiad::PackedCollective;
using mpiad::Runtime;

thread_local std::string text;

template <class Body>
int Caught(Body body) {
  try {
    return body();
  } catch (const std::exception& error) {
    Runtime::Get().KeepError(error.what());
    return -1;
  }
}

template <class Owner, class Result, class... Parameters, class... Args>
int Guarded(Result (Owner::*method)(Parameters...), Args... args) {
  return Caught([&]() -> int {
    if constexpr (std::is_void_v<Result>) {
      (Owner::Get().*method)(args...);
      return 0;
    } else if constexpr (std::is_same_v<Result, std::string>) {
      text = (Owner::Get().*method)(args...);
      return 0;
    } else {
      return (Owner::Get().*method)(args...);
    }
  });
}

// An `Arrival`, with the places of its arrays' addresses.
struct PackedArrival {
  void* const* data;
  std::size_t bytes;
  void* const* operand;  // Null for a receive.
  std::size_t operand_bytes, is_digest, width;
};

mpiad::Collective::Counts CountsOf(const std::int64_t* counts, std::int64_t size) {
  mpiad::Collective::Counts all;
  for (std::int64_t n = 0; n < size; ++n) all.Add(static_cast<std::size_t>(counts[n]));
  return all;
}

}  // namespace

MPIAD_EXPORT int mpiad_start(const mpiad::Library* library, double report_after, double timeout) {
  return Guarded(&Runtime::Start, *library, mpiad::Patience{report_after, timeout});
}

MPIAD_EXPORT int mpiad_set_datatype(int number, Handle type, int size) {
  return Guarded(&Runtime::SetDatatype, number,
                 mpiad::Datatype{type, static_cast<std::size_t>(size)});
}

MPIAD_EXPORT int mpiad_add_operator(Handle op) { return Guarded(&Runtime::AddOperator, op); }

MPIAD_EXPORT int mpiad_add_comm(Handle comm, const int* members, int size, int is_private) {
  return Guarded(&Runtime::AddComm, comm, members, size, is_private != 0);
}

MPIAD_EXPORT int mpiad_remove_comm(int comm) { return Guarded(&Runtime::RemoveComm, comm); }

MPIAD_EXPORT int mpiad_open_tape(double budget) { return Guarded(&Runtime::OpenTape, budget); }

MPIAD_EXPORT int mpiad_set_adjoint_comm(int tape, int comm, int adjoint) {
  return Guarded(&Runtime::SetAdjointComm, tape, comm, adjoint);
}

MPIAD_EXPORT int mpiad_mute_tape(int tape, const PackedArrival* rows, int count, int has_shares) {
  return Caught([&] {
    mpiad::Arrivals arrivals;
    if (has_shares) arrivals.shares.emplace();
    for (const PackedArrival* row = rows; row != rows + count; ++row) {
      const mpiad::Span operand{row->operand ? *row->operand : nullptr, row->operand_bytes};
      (row->operand ? arrivals.shares.value() : arrivals.receives)
          .push_back({{*row->data, row->bytes}, operand, row->is_digest != 0, row->width});
    }
    Runtime::Get().MuteTape(tape, std::move(arrivals));
    return 0;
  });
}

MPIAD_EXPORT int mpiad_unmute_tape(int tape) { return Guarded(&Runtime::UnmuteTape, tape); }

MPIAD_EXPORT int mpiad_leverage(int tape, double* leverage) {
  return Caught([&] {
    *leverage = Runtime::Get().Leverage(tape);
    return 0;
  });
}

// The first two are the places of two arrays' addresses.
MPIAD_EXPORT int mpiad_digest(void* const* data, std::uint64_t* const* digest, std::size_t bytes) {
  **digest = mpiad::FullDigest({*data, bytes});
  return 0;
}

// `rows` has five integers for each message: its communicator, role, peer, tag and bytes.
// The first of each becomes its request.
MPIAD_EXPORT int mpiad_note_messages(int tape, std::int64_t* rows, int count) {
  return Caught([&] {
    for (std::int64_t* row = rows; count-- > 0; row += 5) {
      const mpiad::Envelope envelope{static_cast<int>(row[2]), static_cast<int>(row[3]),
                                     static_cast<std::size_t>(row[4])};
      row[0] = Runtime::Get().NoteMessage(tape, static_cast<int>(row[0]),
                                          static_cast<mpiad::Role>(row[1]), envelope);
    }
    return 0;
  });
}

MPIAD_EXPORT int mpiad_forward_sends() { return Guarded(&Runtime::ForwardSends); }

MPIAD_EXPORT int mpiad_settle_tape(int tape) { return Guarded(&Runtime::SettleTape, tape); }

MPIAD_EXPORT int mpiad_close_tape(int tape) { return Guarded(&Runtime::CloseTape, tape); }

MPIAD_EXPORT int mpiad_census(int tape) { return Guarded(&Runtime::Census, tape); }

MPIAD_EXPORT int mpiad_usage() { return Guarded(&Runtime::Usage); }

MPIAD_EXPORT int mpiad_isend(const Packed* p) {
  return Caught([&] {
    HostMemory host;
    return std::abs(Runtime::Get().Isend(host, p->Post(), p->Data(), Int(p->peer), Int(p->tag),
                                         static_cast<mpiad::SendMode>(p->mode), p->Id(), {}));
  });
}

MPIAD_EXPORT int mpiad_irecv(const Packed* p) {
  return Caught([&] {
    return std::abs(
        Runtime::Get().Irecv(p->Post(), p->bytes, Int(p->peer), Int(p->tag), p->Id(), {}));
  });
}

MPIAD_EXPORT int mpiad_wait_send(const Packed* p) {
  return Caught([&] {
    Runtime::Get().WaitSend(p->Wait(), p->Id());
    return 0;
  });
}

MPIAD_EXPORT int mpiad_wait_recv(const Packed* p) {
  return Caught([&] {
    HostMemory host;
    Runtime::Get().WaitRecv(host, p->Wait(), p->Id(), p->Data(), p->Data());
    return 0;
  });
}

MPIAD_EXPORT int mpiad_icollective(const Packed* p, const PackedCollective* c, void* const* lent) {
  return Caught([&] {
    HostMemory host;
    const auto* counts = reinterpret_cast<const std::int64_t*>(c + 1);
    mpiad::Collective collective{static_cast<mpiad::CollectiveKind>(c->kind), 0, Int(c->root),
                                 CountsOf(counts, c->sends),
                                 CountsOf(counts + c->sends, c->receives)};
    collective.checksums = {c->terms, c->balance};
    return std::abs(Runtime::Get().Icollective(host, p->Post(), std::move(collective), Int(c->op),
                                               p->Data(), p->Id(), lent ? *lent : nullptr));
  });
}

MPIAD_EXPORT int mpiad_wait_collective(const Packed* p) {
  return Caught([&] {
    HostMemory host;
    Runtime::Get().WaitCollective(host, p->Wait(), p->Id(), p->Data());
    return 0;
  });
}

MPIAD_EXPORT int mpiad_start_departures(const mpiad::Library* library, Handle comm) {
  return Guarded(&Departures::Start, *library, comm);
}

// The callbacks of an attribute of COMM_SELF, which need none of their arguments. MPI_Finalize
// deletes it first of all, and by then Python may have ended.
MPIAD_EXPORT int mpiad_depart() {
  Guarded(&Departures::Finish);
  return 0;
}

MPIAD_EXPORT int mpiad_copy_nothing(Handle, int, void*, void*, void*, int* is_copied) {
  return *is_copied = 0;
}

MPIAD_EXPORT int mpiad_group(const int* members, int size) {
  return Guarded(&Departures::Group, members, size, Departures::kPython);
}

MPIAD_EXPORT int mpiad_enter(int group) { return Guarded(&Departures::Enter, group); }

// These two also return -1 for nobody.
MPIAD_EXPORT int mpiad_absentee(int group, int all_needed) {
  return Guarded(&Departures::Absentee, group, all_needed != 0);
}

MPIAD_EXPORT int mpiad_gone_peer(int group, int place) {
  return Guarded(&Departures::GonePeer, group, place);
}

MPIAD_EXPORT void mpiad_set_cuda_lending(int lends) { mpiad::CudaMemory::SetLending(lends != 0); }

MPIAD_EXPORT void mpiad_count_interrupts() { mpiad::CountInterrupts(); }

MPIAD_EXPORT int mpiad_interrupts() { return mpiad::Interrupts(); }

// The text is empty if there was no error.
MPIAD_EXPORT int mpiad_take_error() { return Guarded(&Runtime::TakeError); }

// What the last function that makes a text made on this thread.
MPIAD_EXPORT const char* mpiad_text() { return text.c_str(); }
