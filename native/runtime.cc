#include "runtime.h"

#include <utility>

namespace mpiad {

Runtime& Runtime::Get() {
  static Runtime* const runtime = new Runtime;
  return *runtime;
}

// Tables

void Runtime::Start(const Library& library, Patience patience) {
  Lock lock(mutex_);
  mpi_ = Binding::Create(library);
  library_ = library;
  patience_ = patience;
}

void Runtime::SetDatatype(int number, Datatype type) {
  Lock lock(mutex_);
  datatypes_[number] = type;
}

int Runtime::AddOperator(Handle op) {
  Lock lock(mutex_);
  operators_.push_back(op);
  return static_cast<int>(operators_.size()) - 1;
}

int Runtime::AddComm(Handle comm, const int* members, int size, bool is_private) {
  Lock lock(mutex_);
  const bool reuses = is_private && !vacant_comms_.empty();
  const int number = reuses ? vacant_comms_.extract(vacant_comms_.begin()).value() : next_comm_++;
  comms_[number] = {comm, size, is_private,
                    Departures::Get().Group(members, size, Departures::kCompiled)};
  return number;
}

void Runtime::RemoveComm(int comm) {
  Lock lock(mutex_);
  if (IsPrivate(comm)) vacant_comms_.insert(comm);
  comms_.erase(comm);
}

const Runtime::Comm& Runtime::FindComm(int comm) const {
  const auto found = comms_.find(comm);
  if (found == comms_.end())
    throw Error("its communicator has been freed. Free it after the last call that uses it.");
  return found->second;
}

bool Runtime::IsPrivate(int comm) const {
  const auto found = comms_.find(comm);
  return found != comms_.end() && found->second.is_private;
}

std::string Runtime::Usage() {
  Lock lock(mutex_);
  return "requests " + std::to_string(open_.size() + lingering_.size()) + "\ntapes " +
         std::to_string(tapes_.size()) + "\ncommunicators " + std::to_string(comms_.size());
}

// Errors

void Runtime::KeepError(const std::string& error) {
  Lock lock(mutex_);
  if (error_.empty()) error_ = error;
}

std::string Runtime::TakeError() {
  Lock lock(mutex_);
  return std::exchange(error_, {});
}

std::string Runtime::Place(std::string_view site, const char* name, bool adjoint) const {
  return "rank " + std::to_string(library_.world_rank) + ", " + std::string(site) + ": " +
         (adjoint ? "adjoint " : "") + name;
}

std::string Runtime::Describe(const Request& request) const {
  const std::string place = Place(request.site, request.call, request.adjoint);
  if (request.role == Role::kCollective) return place;
  const bool is_send = request.role == Role::kSend;
  const Envelope& envelope = request.envelope;
  if (envelope.peer == library_.proc_null)
    return place + (is_send ? " to" : " from") + " PROC_NULL";
  return place + (is_send ? " to " : " from ") +
         (envelope.peer == library_.any_source ? "ANY_SOURCE"
                                               : "rank " + std::to_string(envelope.peer)) +
         " with " +
         (envelope.tag == library_.any_tag ? "ANY_TAG" : "tag " + std::to_string(envelope.tag));
}

std::string Runtime::DescribeWait(const Request& request) const {
  return Describe(request) + (request.adjoint ? " in the reverse sweep"
                              : request.tape  ? " in the forward sweep"
                                              : "");
}

// Tapes

int Runtime::OpenTape(double budget) {
  Lock lock(mutex_);
  last_tape_ = Next(last_tape_);
  tapes_.try_emplace(last_tape_, budget);
  return last_tape_;
}

void Runtime::SetAdjointComm(int tape, int comm, int adjoint) {
  Lock lock(mutex_);
  FindTape(tape).SetAdjointComm(comm, adjoint);
}

void Runtime::MuteTape(int tape, Arrivals arrivals) {
  Lock lock(mutex_);
  FindTape(tape).Mute(std::move(arrivals));
}

bool Runtime::UnmuteTape(int tape) {
  Lock lock(mutex_);
  return FindTape(tape).Unmute();
}

double Runtime::Leverage(int tape) {
  Lock lock(mutex_);
  return FindTape(tape).leverage();
}

RequestId Runtime::NoteMessage(int tape, int comm, Role role, Envelope envelope) {
  Lock lock(mutex_);
  do last_request_ = Next(last_request_);
  while (open_.count(last_request_));
  FindTape(tape).Add(last_request_, comm, role, envelope, 0, {});
  return last_request_;
}

int Runtime::ForwardSends() {
  Lock lock(mutex_);
  return forward_sends_;
}

void Runtime::SettleTape(int id) {
  Lock lock(mutex_);
  if (id) ReversedTape(id).EndReverse();
  for (Request& request : TakeLingering(id)) {
    Complete(lock, request);
    pool_.Return(std::move(request.buffer));
  }
}

std::string Runtime::Census(int tape) {
  Lock lock(mutex_);
  return FindTape(tape).Census();
}

void Runtime::CloseTape(int tape) {
  Lock lock(mutex_);
  TakeLingering(tape);
  for (auto open = open_.begin(); open != open_.end();)
    open = open->second.tape == tape ? open_.erase(open) : ++open;
  tapes_.erase(tape);
}

std::deque<Runtime::Request> Runtime::TakeLingering(int tape) {
  std::deque<Request> taken, others;
  for (Request& request : lingering_)
    (request.tape == tape ? taken : others).push_back(std::move(request));
  lingering_ = std::move(others);
  return taken;
}

Tape& Runtime::FindTape(int tape) {
  const auto found = tapes_.find(tape);
  if (found == tapes_.end()) throw Error("the tape of its forward sweep is gone.");
  return found->second;
}

// The tape, with its forward sweep at an end.
// A send that nobody waited for lingers, and such a receive is an error.
Tape& Runtime::ReversedTape(int id) {
  Tape& tape = FindTape(id);
  if (tape.reversing()) return tape;
  for (const Message& message : tape.messages()) {
    const auto open = open_.find(message.id);
    if (open == open_.end()) continue;
    if (message.role != Role::kSend) {
      throw PlacedError(Describe(open->second) +
                        ": never waited for. Wait for it inside the differentiated function.");
    }
    lingering_.push_back(std::move(open->second));
    open_.erase(open);
  }
  tape.StartReverse();
  return tape;
}

int Runtime::Store(Memory& memory, const Call& call, const std::vector<Span>& values) {
  return At(call, "loop", [&](Lock&) {
    std::vector<char> bytes;
    for (const Span value : values) {
      bytes.resize(bytes.size() + value.bytes);
      memory.Read(bytes.data() + bytes.size() - value.bytes, value);
    }
    bytes.shrink_to_fit();
    return FindTape(call.tape).Store(std::move(bytes));
  });
}

void Runtime::Load(Memory& memory, const Call& call, int slot, const std::vector<Span>& values) {
  At(call, "loop", [&](Lock&) {
    const std::vector<char>& bytes = FindTape(call.tape).Load(slot);
    std::size_t offset = 0;
    for (const Span value : values) {
      if (offset + value.bytes > bytes.size())
        throw Error("the reverse reads more than the sweep stored.");
      memory.Write(value, bytes.data() + offset);
      offset += value.bytes;
    }
  });
}

}  // namespace mpiad
