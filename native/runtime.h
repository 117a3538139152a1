// What the handlers do, whatever the device: open requests, their adjoints, and the collectives.
#pragma once

#include <deque>
#include <limits>
#include <mutex>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "binding.h"
#include "departures.h"
#include "memory.h"
#include "polling.h"
#include "staging.h"
#include "tape.h"

namespace mpiad {

// What every custom call carries.
// Communicators, datatypes and operators are indices into tables that Python fills, because Open
// MPI's handles change from run to run and would defeat XLA's compilation cache.
struct Call {
  std::string_view site;  // The user's file and line.
  int comm = 0;
  int datatype = 0;  // The same number on all ranks.
  int tape = 0;      // Zero for a call that will not be reversed.
  bool adjoint = false;
};

inline int Int(std::int64_t field) { return static_cast<int>(field); }

inline int Next(int last) { return last == std::numeric_limits<int>::max() ? 1 : last + 1; }

// Thread-safe. Methods throw `Error`, with the rank and the user's line.
class Runtime {
 public:
  // The runtime lives until the process ends,
  // since MPI may still point into its buffers when static objects are destroyed.
  static Runtime& Get();

  void Start(const Library& library, Patience patience);
  void SetDatatype(int number, Datatype type);
  int AddOperator(Handle op);
  // On a private communicator, which carries only replayed and adjoint messages, a send never
  // blocks. Its number is used again once it is removed, so that equal programs stay equal. The
  // user's own are not: compiled code may still name one.
  int AddComm(Handle comm, const int* members, int size, bool is_private);
  void RemoveComm(int comm);
  // A line for each kind of thing that the runtime holds: its name, and how many there are.
  std::string Usage();

  int OpenTape(double budget);
  void SetAdjointComm(int tape, int comm, int adjoint);
  void MuteTape(int tape, Arrivals arrivals);
  bool UnmuteTape(int tape);
  double Leverage(int tape);
  // Puts a message on the tape that the program itself has completed, and returns its request.
  RequestId NoteMessage(int tape, int comm, Role role, Envelope envelope);
  // How many sends and collectives of forward sweeps have reached MPI, until that wraps around.
  int ForwardSends();
  // Ends a sweep in either direction: waits for the sends that are still under way.
  // Tape zero has the untaped sends.
  void SettleTape(int tape);
  std::string Census(int tape);
  // Gives up whatever the tape still has in flight, which is nothing unless a sweep has failed.
  void CloseTape(int tape);

  // An adjoint call names the forward request that it `reverses`; a forward call passes zero.
  // A large message may travel from or into `lent` without a copy.
  // Then `Recall` must end its request if its wait does not.
  RequestId Isend(Memory& memory, const Call& call, Span data, int peer, int tag, SendMode mode,
                  RequestId reverses, Span lent);
  RequestId Irecv(const Call& call, std::size_t bytes, int peer, int tag, RequestId reverses,
                  Span lent);
  void Recall(const std::vector<RequestId>& ids);
  Envelope WaitSend(const Call& call, RequestId id);
  // `result` gets the message, and `old` where the message does not reach.
  Envelope WaitRecv(Memory& memory, const Call& call, RequestId id, Span old, Span result);
  // If the host's memory is `lent` for the result, so is `data`, and both must outlive a failure.
  RequestId Icollective(Memory& memory, const Call& call, Collective collective, int op, Span data,
                        RequestId reverses, void* lent = nullptr);
  void WaitCollective(Memory& memory, const Call& call, RequestId id, Span result);

  // The index of an open request that a wait would not block on, or -1.
  int Ready(const Call& call, const std::vector<RequestId>& ids, bool blocks);
  std::optional<Envelope> Probe(const Call& call, int peer, int tag, bool blocks);
  // Cancels a receive, which must still be waited for, or lets a send finish on its own.
  void Drop(const Call& call, RequestId id);

  int Store(Memory& memory, const Call& call, const std::vector<Span>& values);
  void Load(Memory& memory, const Call& call, int slot, const std::vector<Span>& values);

  // An asynchronous error is lost if nobody reads the result,
  // so the first one is also kept here until it is taken.
  void KeepError(const std::string& error);
  std::string TakeError();
  // What an error begins with: the rank, the line and the call.
  std::string Place(std::string_view site, const char* name = "", bool adjoint = false) const;

 private:
  using Lock = std::unique_lock<std::mutex>;

  struct Comm {
    Handle handle;
    int size;
    bool is_private;
    int group;            // As `Departures` knows it.
    int last_gather = 0;  // The number of the last one that was made in turns.
  };

  struct Request {
    const char* call = "";
    std::string site;
    bool adjoint = false;
    Role role = Role::kCollective;
    // The runtime owns the bytes, so a buffered send needs no more than its mode.
    SendMode mode = SendMode::kStandard;
    std::unique_ptr<Collective> collective;
    int comm = 0;
    int group =
        0;  // The communicator's, like `ranks`. It may be freed once the request has started.
    std::uint64_t ranks = 0;
    int datatype = 0;
    int tape = 0;
    Envelope envelope;
    Staging buffer;           // For a collective, its result and then its operand.
    char* lent = nullptr;     // In the place of the buffer.
    char* operand = nullptr;  // A collective's.
    Handle handle = 0;
    bool in_flight = false;
    std::optional<Handle> checking;  // The sum of a collective's checksums, until it has arrived.
    bool is_held = false;            // An adjoint that waits for its turn on the channel.
    bool is_muted = false;           // It reads an arrival of its tape, or sends nothing.
    int turn = 0;                    // For a gather in turns, the rank whose block comes next.

    char* data() const { return lent ? lent : buffer.data.get(); }
    std::uint64_t Digest(Memory& device) const {
      if (is_muted) return FullDigest({data(), envelope.bytes});
      HostMemory host;
      return mpiad::Digest(lent ? device : host, {data(), envelope.bytes});
    }

    Request() = default;
    Request(Request&&) = default;
    Request& operator=(Request&&) = default;
    // After a failure MPI may yet use the buffer, and the counts, so they are never freed.
    ~Request() {
      if (!in_flight) return;
      static_cast<void>(buffer.data.release());
      static_cast<void>(collective.release());
    }
  };

  template <class Body>
  auto At(const Call& call, const char* name, Body body);
  std::string Describe(const Request& request) const;
  std::string DescribeWait(const Request& request) const;

  const Comm& FindComm(int comm) const;
  bool IsPrivate(int comm) const;
  Tape& FindTape(int tape);
  Tape& ReversedTape(int tape);

  Request Begin(const Call& call, const char* name, Role role, RequestId reverses);
  Request Prepare(const Call& call, Role role, Envelope envelope, RequestId reverses,
                  Span lent = {});
  void CheckEnvelope(Envelope envelope, Role role, int comm) const;
  RequestId Post(const Call& call, Request&& request, RequestId reverses);
  void Launch(Request& request);
  static Request PartOf(const Request& gather, Role role, int peer);
  void Offer(Request& gather);
  void TakeTurn(Lock& lock, Memory& memory, RequestId id, Request&& gather, Span result);
  Request Claim(const Call& call, RequestId id, Role role);
  bool Test(Request& request);
  bool IsAgreed(Request& request);
  int Absentee(const Request& request) const;
  bool Complete(Lock& lock, Request& request, double give_up_after = -1);
  void Recall(Lock& lock, Request& request);
  void ReapLingering();
  std::deque<Request> TakeLingering(int tape);

  std::mutex mutex_;
  Library library_{};
  Patience patience_;
  std::unique_ptr<Binding> mpi_;
  std::unordered_map<int, Datatype> datatypes_;
  std::vector<Handle> operators_;
  std::unordered_map<int, Comm> comms_;
  std::set<int> vacant_comms_;
  int next_comm_ = 0;
  StagingPool pool_;
  std::unordered_map<RequestId, Request> open_;
  std::deque<Request> lingering_;  // Sends that compiled code no longer waits for.
  std::unordered_map<int, Tape> tapes_;
  RequestId last_request_ = 0;
  int last_tape_ = 0;
  int forward_sends_ = 0;
  Streak streak_;
  std::string error_;
};

// Runs `body` under the lock, and puts the rank and the line before any error.
template <class Body>
auto Runtime::At(const Call& call, const char* name, Body body) {
  Lock lock(mutex_);
  try {
    return body(lock);
  } catch (const PlacedError&) {
    throw;
  } catch (const std::exception& error) {
    throw PlacedError(Place(call.site, name, call.adjoint) + ": " + error.what());
  }
}

}  // namespace mpiad
