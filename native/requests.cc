// The life of a request: its post, its turn on the channel if it is an adjoint, and its wait.

#include <string_view>
#include <utility>

#include "runtime.h"

namespace mpiad {
namespace {

// How long a private send is helped along before the rank goes on without it.
constexpr double kSendGraceSeconds = 0.002;
// Smaller messages are copied in no time.
constexpr std::size_t kSmallestLoan = 1 << 10;
constexpr double kRecallSeconds = 1;
// So many of the highest tags serve, one after another, for the gathers that are made in turns.
constexpr int kTagsForTurns = 1 << 12;

// Where a collective's operand starts in its buffer:
// after the result, aligned, and never at the same address.
std::size_t OperandOffset(std::size_t result_bytes) { return (result_bytes / 64 + 1) * 64; }

}  // namespace

Runtime::Request Runtime::Begin(const Call& call, const char* name, Role role, RequestId reverses) {
  Request request;
  request.call = name;
  request.site = call.site;
  request.adjoint = call.adjoint;
  request.role = role;
  request.comm = call.adjoint ? ReversedTape(call.tape).AdjointComm(call.comm) : call.comm;
  request.datatype = call.datatype;
  request.tape = call.tape;
  request.is_held = reverses != 0;
  return request;
}

void Runtime::CheckEnvelope(Envelope envelope, Role role, int comm) const {
  const int size = FindComm(comm).size;
  const bool is_send = role == Role::kSend;
  if ((envelope.peer < 0 || envelope.peer >= size) &&
      (is_send || envelope.peer != library_.any_source)) {
    throw Error("there is no rank " + std::to_string(envelope.peer) + " among " +
                std::to_string(size) + ". Use MPI.PROC_NULL where there is no neighbour.");
  }
  if ((envelope.tag < 0 || envelope.tag > library_.tag_bound) &&
      (is_send || envelope.tag != library_.any_tag)) {
    throw Error("tag " + std::to_string(envelope.tag) + " is not between 0 and " +
                std::to_string(library_.tag_bound) + ". Only a receive may use ANY_TAG.");
  }
}

Runtime::Request Runtime::Prepare(const Call& call, Role role, Envelope envelope,
                                  RequestId reverses, Span lent) {
  Request request = Begin(call, role == Role::kSend ? "send" : "receive", role, reverses);
  // An adjoint has the peer, the tag and the length of the message that really travelled.
  if (reverses) envelope = FindTape(call.tape).Find(reverses).envelope;
  if (envelope.peer == library_.proc_null) {
    request.envelope = {envelope.peer, 0, 0};
    return request;
  }
  CheckEnvelope(envelope, role, request.comm);
  Count(envelope.bytes, datatypes_.at(call.datatype));
  request.envelope = envelope;
  request.is_muted = call.tape && !call.adjoint && FindTape(call.tape).Mutes(role);
  if (!request.is_muted && envelope.bytes >= kSmallestLoan && envelope.bytes <= lent.bytes) {
    request.lent = static_cast<char*>(lent.data);
  } else {
    request.buffer = pool_.Take(envelope.bytes);
  }
  return request;
}

void Runtime::Launch(Request& request) {
  const auto [peer, tag, bytes] = request.envelope;
  request.is_held = false;
  if (request.role != Role::kCollective && peer == library_.proc_null) return;
  if (request.is_muted) {
    if (request.role == Role::kReceive) FindTape(request.tape).Deliver({request.data(), bytes});
    return;
  }
  const Datatype type = datatypes_.at(request.datatype);
  const Comm& on = FindComm(request.comm);
  const Handle comm = on.handle;
  request.group = on.group;
  request.ranks = static_cast<std::uint64_t>(on.size);
  char* const data = request.data();
  if (!request.adjoint && request.role != Role::kReceive) forward_sends_ = Next(forward_sends_);
  if (request.role == Role::kCollective) {
    if (request.collective->in_turns) return Offer(request);
    Departures::Get().Enter(request.group);
    // Waiting for the check before the post would hold up a rank with other work or requests.
    if (request.collective->checksums[0])
      request.checking = mpi_->SumChecksums(*request.collective, comm);
    request.handle = mpi_->Start(*request.collective, request.operand, data, type, comm);
  } else if (request.role == Role::kSend) {
    request.handle =
        mpi_->Isend(data, bytes, type, peer, tag, comm, request.mode == SendMode::kSynchronous);
  } else {
    request.handle = mpi_->Irecv(data, bytes, type, peer, tag, comm);
  }
  request.in_flight = true;
}

Runtime::Request Runtime::PartOf(const Request& gather, Role role, int peer) {
  Request part;
  part.call = gather.call;
  part.site = gather.site;
  part.adjoint = true;
  part.role = role;
  part.comm = gather.comm;
  part.datatype = gather.datatype;
  part.tape = gather.tape;
  part.envelope = {peer, gather.envelope.tag, gather.envelope.bytes};
  return part;
}

// Starts a gather in turns, which sends one buffer to every rank. Collectives are launched in one
// order on all ranks, so those pick the same tag.
void Runtime::Offer(Request& gather) {
  Comm& on = comms_.at(gather.comm);
  on.last_gather = (on.last_gather + 1) % kTagsForTurns;
  gather.envelope.tag = library_.tag_bound - on.last_gather;
  for (int peer = 0; peer < on.size; ++peer) {
    Request send = PartOf(gather, Role::kSend, peer);
    send.lent = gather.operand;
    // Lingering sends end in order, so the last one owns the bytes.
    if (peer == on.size - 1) send.buffer = std::move(gather.buffer);
    Launch(send);
    lingering_.push_back(std::move(send));
  }
}

// Receives the next rank's block of a gather in turns, which stays open until it has had them all.
void Runtime::TakeTurn(Lock& lock, Memory& memory, RequestId id, Request&& gather, Span result) {
  Request receive = PartOf(gather, Role::kReceive, gather.turn++);
  receive.buffer = pool_.Take(result.bytes);
  Launch(receive);
  Complete(lock, receive);
  memory.Write(result, receive.data());
  pool_.Return(std::move(receive.buffer));
  if (gather.turn < FindComm(gather.comm).size) open_.emplace(id, std::move(gather));
}

RequestId Runtime::Post(const Call& call, Request&& request, RequestId reverses) {
  ReapLingering();
  streak_.End();
  if (reverses) {
    open_.insert_or_assign(-reverses, std::move(request));
    for (const RequestId id : FindTape(call.tape).Release(reverses)) Launch(open_.at(-id));
    return -reverses;
  }
  do last_request_ = Next(last_request_);
  while (open_.count(last_request_));
  if (call.tape && !call.adjoint) {
    FindTape(call.tape).Add(last_request_, call.comm, request.role, request.envelope, call.datatype,
                            call.site);
  }
  Launch(request);
  open_.emplace(last_request_, std::move(request));
  return last_request_;
}

RequestId Runtime::Isend(Memory& memory, const Call& call, Span data, int peer, int tag,
                         SendMode mode, RequestId reverses, Span lent) {
  return At(call, "send", [&](Lock&) {
    // A send that may outlast its wait needs bytes of its own.
    const bool may_linger =
        mode == SendMode::kBuffered || call.adjoint || FindComm(call.comm).is_private;
    Request request =
        Prepare(call, Role::kSend, {peer, tag, data.bytes}, reverses, may_linger ? Span{} : lent);
    if (request.envelope.bytes > data.bytes)
      throw Error("the cotangent is shorter than its message.");
    request.mode = mode;
    if (!request.lent) memory.Read(request.data(), data.First(request.envelope.bytes));
    if (!call.tape || call.adjoint) return Post(call, std::move(request), reverses);
    const std::uint64_t digest = request.Digest(memory);
    const RequestId id = Post(call, std::move(request), reverses);
    FindTape(call.tape).Find(id).digest = digest;
    return id;
  });
}

RequestId Runtime::Irecv(const Call& call, std::size_t bytes, int peer, int tag, RequestId reverses,
                         Span lent) {
  return At(call, "receive", [&](Lock&) {
    return Post(call, Prepare(call, Role::kReceive, {peer, tag, bytes}, reverses, lent), reverses);
  });
}

void Runtime::Recall(const std::vector<RequestId>& ids) {
  Lock lock(mutex_);
  for (const RequestId id : ids) {
    if (auto node = open_.extract(id)) Recall(lock, node.mapped());
  }
}

// After a failure, MPI must let go of XLA's memory.
// A send that is past cancelling can only be given some time.
void Runtime::Recall(Lock& lock, Request& request) {
  if (!request.lent || !request.in_flight || request.role == Role::kCollective) return;
  try {
    if (request.role == Role::kReceive) mpi_->Cancel(request.handle);
    Poller poller({}, [] { return std::string(); });
    while (!Test(request) && poller.Seconds() < kRecallSeconds) poller.Pause(lock);
  } catch (const Error&) {
    // The failure that led here is the one to report.
  }
}

RequestId Runtime::Icollective(Memory& memory, const Call& call, Collective collective, int op,
                               Span data, RequestId reverses, void* lent) {
  const char* const name = kCollectiveNames[static_cast<std::size_t>(collective.kind)];
  return At(call, name, [&](Lock&) {
    Request request = Begin(call, name, Role::kCollective, reverses);
    if (collective.in_turns &&
        ReversedTape(call.tape).HighestTag(call.comm) > library_.tag_bound - kTagsForTurns) {
      throw Error("it needs the " + std::to_string(kTagsForTurns) +
                  " highest tags, and the program uses one of those. Use lower tags.");
    }
    const std::size_t bytes =
        static_cast<std::size_t>(collective.receive.total) * datatypes_.at(call.datatype).size;
    request.envelope.bytes = bytes;
    request.lent = static_cast<char*>(lent);
    if (!lent) request.buffer = pool_.Take(OperandOffset(bytes) + data.bytes);
    request.operand = lent ? static_cast<char*>(data.data) : request.data() + OperandOffset(bytes);
    if (collective.kind == CollectiveKind::kBcast) {  // It has only one buffer.
      memory.Read(request.data(), data);
    } else if (!lent) {
      memory.Read(request.operand, data);
    }
    const Span result{request.data(), bytes};
    const Span operand{collective.kind == CollectiveKind::kBcast ? result.data : request.operand,
                       data.bytes};
    const bool is_muted = call.tape && !call.adjoint && FindTape(call.tape).Mutes(request.role);
    request.is_muted = is_muted;
    if (reverses) FindTape(call.tape).Weigh(reverses, operand);
    collective.op = operators_.at(static_cast<std::size_t>(op));
    request.collective = std::make_unique<Collective>(std::move(collective));
    const RequestId id = Post(call, std::move(request), reverses);
    if (is_muted) FindTape(call.tape).Share(id, operand, result);
    return id;
  });
}

// Takes a request out of the table for its wait.
Runtime::Request Runtime::Claim(const Call& call, RequestId id, Role role) {
  if (call.tape && id < 0) {
    const Message& message = ReversedTape(call.tape).Find(-id);
    // The adjoint of a send is posted at its wait. If there was none, it is posted now.
    if (message.role == Role::kSend && !message.adjoint_ready) {
      Post(call, Prepare(call, Role::kReceive, message.envelope, -id), -id);
    }
  } else if (call.tape && !call.adjoint) {
    FindTape(call.tape).Find(id);
  }
  const auto found = open_.find(id);
  if (found == open_.end() || found->second.role != role) {
    throw Error(
        "this request is not open. Wait for each request once, and use what that wait returns.");
  }
  if (found->second.is_held)
    throw Error("its turn on the channel never came: the sweeps ran out of order.");
  Request request = std::move(found->second);
  open_.erase(found);
  return request;
}

// False while the outcome is not known yet.
// A call on which the ranks disagree is never tested: it might fail in any way.
bool Runtime::IsAgreed(Request& request) {
  if (!request.checking) return true;
  if (!mpi_->Test(*request.checking, nullptr)) return false;
  const Collective& call = *request.collective;
  if (call.totals[0] != call.checksums[0] * request.ranks || call.totals[1] != 0) {
    throw PlacedError(DescribeWait(request) + ": the ranks disagree on this call. Here it sends " +
                      std::to_string(call.send.total) + " and receives " +
                      std::to_string(call.receive.total) +
                      " elements.\nOn every rank, make the same call with the same shape, dtype, "
                      "op and root, with "
                      "counts that match,\nand under a jax.vmap of the same size. Off a scatter's "
                      "root, pass an array "
                      "shaped like one block.");
  }
  request.checking.reset();
  return true;
}

bool Runtime::Test(Request& request) {
  if (!IsAgreed(request)) return false;
  if (request.in_flight &&
      mpi_->Test(request.handle, request.role == Role::kReceive ? &request.envelope : nullptr)) {
    request.in_flight = false;
  }
  return !request.in_flight;
}

int Runtime::Absentee(const Request& request) const {
  Departures& departures = Departures::Get();
  if (request.role == Role::kCollective) return departures.Absentee(request.group, false);
  return departures.GonePeer(
      request.group, request.envelope.peer == library_.any_source ? -1 : request.envelope.peer);
}

// Polls until the request completes, or for `give_up_after` seconds if that is not negative.
bool Runtime::Complete(Lock& lock, Request& request, double give_up_after) {
  try {
    if (Test(request)) return true;
    Poller poller(
        patience_, [this, &request] { return DescribeWait(request); },
        [this, &request] { return Absentee(request); });
    while (!Test(request)) {
      if (give_up_after >= 0 && poller.Seconds() >= give_up_after) return false;
      poller.Pause(lock);
    }
  } catch (const Error& error) {
    const bool is_placed = dynamic_cast<const PlacedError*>(&error) != nullptr;
    const PlacedError placed((is_placed ? "" : DescribeWait(request) + ": ") + error.what());
    Recall(lock, request);
    throw placed;
  }
  return true;
}

void Runtime::ReapLingering() {
  while (!lingering_.empty() && Test(lingering_.front())) {
    pool_.Return(std::move(lingering_.front().buffer));
    lingering_.pop_front();
  }
}

Envelope Runtime::WaitSend(const Call& call, RequestId id) {
  return At(call, "wait", [&](Lock& lock) {
    Request request = Claim(call, id, Role::kSend);
    const Envelope envelope = request.envelope;
    // The user's program may have relied on buffering, which MPI need not grant again.
    // The runtime owns the bytes, so it can do the buffering itself.
    const bool is_buffered = request.mode == SendMode::kBuffered || IsPrivate(request.comm);
    if (Complete(lock, request, is_buffered ? kSendGraceSeconds : -1)) {
      pool_.Return(std::move(request.buffer));
    } else {
      lingering_.push_back(std::move(request));
    }
    return envelope;
  });
}

Envelope Runtime::WaitRecv(Memory& memory, const Call& call, RequestId id, Span old, Span result) {
  return At(call, "wait", [&](Lock& lock) {
    Request request = Claim(call, id, Role::kReceive);
    Complete(lock, request);
    const std::size_t bytes = request.envelope.bytes;
    if (bytes > result.bytes || bytes % datatypes_.at(call.datatype).size) {
      throw PlacedError(Describe(request) + ": a message of " + std::to_string(bytes) +
                        " bytes does not fit this buffer. Use the same dtype at both ends.");
    }
    const bool may_be_herald = !request.lent && datatypes_.at(call.datatype).size > 1;
    if (may_be_herald && std::string_view(request.data(), bytes) == kHerald) {
      throw PlacedError(Describe(request) +
                        ": JAX is differentiating the sender's call, and not this one.\n"
                        "Use mpiad.grad or mpiad.vjp, or wrap the function in "
                        "mpiad.differentiable.");
    }
    if (!request.lent) memory.Write(result.First(bytes), request.data());
    memory.Copy(result.From(bytes), old.From(bytes));
    if (call.tape && !call.adjoint) {
      Message& message = FindTape(call.tape).Find(id);
      message.envelope = request.envelope;
      message.digest = request.Digest(memory);
    }
    pool_.Return(std::move(request.buffer));
    return request.envelope;
  });
}

void Runtime::WaitCollective(Memory& memory, const Call& call, RequestId id, Span result) {
  At(call, "wait", [&](Lock& lock) {
    Request request = Claim(call, id, Role::kCollective);
    Complete(lock, request);
    if (request.envelope.bytes != result.bytes)
      throw Error("this request was posted for a result of another size.");
    if (request.collective->in_turns) return TakeTurn(lock, memory, id, std::move(request), result);
    if (result.data != request.lent) memory.Write(result, request.data());
    pool_.Return(std::move(request.buffer));
  });
}

int Runtime::Ready(const Call& call, const std::vector<RequestId>& ids, bool blocks) {
  return At(call, "waitany", [&](Lock& lock) {
    const auto describe = [&] {
      std::string text = Place(call.site, blocks ? "waitany" : "test", false);
      for (const RequestId id : ids) {
        if (open_.count(id)) text += " [" + DescribeWait(open_.at(id)) + "]";
      }
      return text;
    };
    Poller poller(patience_, describe, [&] {
      int absentee = Departures::kNobody;
      for (const RequestId id : ids) {
        if (open_.count(id) && (absentee = Absentee(open_.at(id))) < 0) break;
      }
      return absentee;
    });
    for (;; poller.Pause(lock)) {
      bool is_any_open = false;
      for (std::size_t index = 0; index < ids.size(); ++index) {
        const auto found = open_.find(ids[index]);
        if (found == open_.end()) continue;
        if (found->second.mode == SendMode::kBuffered || Test(found->second))
          return static_cast<int>(index);
        is_any_open = true;
      }
      if (!blocks) {
        if (is_any_open) streak_.Extend(patience_, describe);
        return -1;
      }
      if (!is_any_open) throw Error("every one of these requests has been waited for already.");
    }
  });
}

std::optional<Envelope> Runtime::Probe(const Call& call, int peer, int tag, bool blocks) {
  return At(call, "probe", [&](Lock& lock) -> std::optional<Envelope> {
    Envelope envelope{peer, tag, 0};
    if (peer == library_.proc_null) return envelope;
    CheckEnvelope(envelope, Role::kReceive, call.comm);
    Request wanted = Begin(call, "probe", Role::kReceive, 0);
    wanted.envelope = envelope;
    wanted.group = FindComm(call.comm).group;
    const auto describe = [&] { return DescribeWait(wanted); };
    Poller poller(patience_, describe, [&] { return Absentee(wanted); });
    for (; !mpi_->Iprobe(envelope, FindComm(call.comm).handle); poller.Pause(lock)) {
      if (blocks) continue;
      streak_.Extend(patience_, describe);
      return std::nullopt;
    }
    return envelope;
  });
}

void Runtime::Drop(const Call& call, RequestId id) {
  At(call, "cancel", [&](Lock&) {
    const auto found = open_.find(id);
    if (found == open_.end()) throw Error("this request is not open.");
    if (found->second.role == Role::kSend) {
      lingering_.push_back(std::move(found->second));
      open_.erase(found);
    } else if (found->second.in_flight) {
      mpi_->Cancel(found->second.handle);
    }
  });
}

}  // namespace mpiad
