// The messages of one forward sweep, and the order in which their adjoints may be posted.
//
// Messages on one channel (communicator, peer, tag, direction) match in the order of their posts,
// but an adjoint is posted where its message was waited for, and two ranks may wait in different
// orders. So an adjoint is held until those of all later messages on its channel have gone out:
// both ends then post in exactly the reverse order. The collectives of a communicator are one
// channel too.
#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <tuple>
#include <unordered_map>
#include <utility>
#include <vector>

#include "binding.h"
#include "memory.h"

namespace mpiad {

// A request as compiled code sees it.
// Forward requests are positive, and the adjoint of `id` is `-id`.
using RequestId = std::int32_t;

enum class Role { kReceive, kSend, kCollective };

struct Message {
  RequestId id;
  int comm;
  Role role;
  Envelope envelope;  // For a receive, final only once it has completed.
  int datatype;
  const std::string* site;
  std::uint64_t digest = 0;  // Of a sample of its bytes, or on a muted tape of all.
  bool adjoint_ready = false;
};

std::uint64_t Digest(Memory& memory, Span data);
// Of all the bytes, which are on the host.
std::uint64_t FullDigest(Span data);

// What a receive or a collective has brought in the program's own run.
struct Arrival {
  Span data{};
  Span operand{};  // A collective's, or its `FullDigest`.
  bool is_digest = false;
  std::size_t width = 0;  // For a sum, the bytes of each real number. Otherwise zero.
};

// The messages that a muted sweep reads, in the order of their posts. See
// mpiad/runtime/arrivals.py. The caller owns their memory, and keeps it until the last backward
// sweep has ended.
struct Arrivals {
  std::deque<Arrival> receives;
  std::optional<std::deque<Arrival>> shares;  // Without these, collectives reach MPI.
};

// The records of one run of a while loop. To make room it drops all but the lasting part of some,
// and the reverse computes those again from the last whole one before them. Which ones go follows
// Wang, Moin and Iaccarino's dynamic checkpointing: it needs no length in advance, and the
// repetitions grow with the logarithm of that.
class Loop {
 public:
  // `lasting` is the bytes at the start of each record that cannot be computed again.
  explicit Loop(std::size_t lasting) : lasting_(lasting) {}

  void Keep(int iteration, std::vector<char> record);
  std::vector<char>& Record(int iteration);
  // The last iteration up to this one whose record is whole, or -1.
  int Latest(int iteration);
  void DropAfter(int iteration);
  // Drops one record, but not the last. There must be two.
  void Thin();

  std::size_t bytes() const { return bytes_; }
  std::size_t whole() const { return firm_.size() + spare_.size(); }
  std::size_t droppable_bytes() const {
    return whole() > 1 ? whole() * firm_.back().record.size() : 0;
  }
  // How often an iteration may have to run again.
  int repetitions() const { return firm_.empty() ? 0 : firm_.front().level; }

  int due = 0;  // The iteration that is read next.
  std::size_t depth = 0;

 private:
  struct Checkpoint {
    int iteration;
    int level;
    std::vector<char> record;
  };
  Checkpoint* Find(int iteration);
  void DropLast(std::vector<Checkpoint>& list);

  std::size_t lasting_;
  std::size_t bytes_ = 0;
  // Both are in the order of iterations. A checkpoint is spare if a later one has a higher level.
  std::vector<Checkpoint> firm_, spare_;
  std::map<int, std::vector<char>> remains_;
};

class Tape {
 public:
  // `budget` is the bytes that may be stored.
  explicit Tape(double budget) : room_(budget) {}

  void SetAdjointComm(int comm, int adjoint) { adjoint_comms_[comm] = adjoint; }
  int AdjointComm(int comm) const;

  void Add(RequestId id, int comm, Role role, Envelope envelope, int datatype,
           std::string_view site);
  Message& Find(RequestId id);
  const std::vector<Message>& messages() const { return messages_; }

  // Until `Unmute`, forward messages get these `arrivals` and do not reach MPI. `Census` then shows
  // whether the sends had the same bytes, and `Unmute` returns whether the collectives had.
  void Mute(Arrivals arrivals) { arrivals_ = std::move(arrivals); }
  bool Unmute();
  bool Mutes(Role role) const {
    return arrivals_ && (role != Role::kCollective || arrivals_->shares);
  }
  // These fill a buffer on the host with the next arrival of a receive, or of a collective.
  void Deliver(Span buffer);
  void Share(RequestId id, Span operand, Span result);
  // Adds to the leverage, if `id` is a sum that was muted. Its cotangent is on the host.
  void Weigh(RequestId id, Span cotangent);
  // The total of |sum * cotangent|, which shows how far the sums' rounding could move the
  // objective.
  double leverage() const { return leverage_; }

  // `keep`, `seek` and `recall` of mpiad/rules/storage.py. Reading a record leaves it in place.
  int Store(std::vector<char> bytes);
  const std::vector<char>& Load(int number);

  // A line for each channel of sends or receives, for the ranks to compare: its communicator, peer,
  // tag and direction, a digest of its messages in order, their number, and the site of the last.
  std::string Census() const;

  // Sorts the messages into channels. Every receive must have completed.
  void StartReverse();
  void EndReverse() { channels_.reset(); }
  bool reversing() const { return channels_.has_value(); }

  // Of the messages on a communicator, while they are being reversed.
  int HighestTag(int comm) const;

  // Notes that the adjoint of `id` is ready.
  // Returns the messages whose adjoints go out now, in order.
  std::vector<RequestId> Release(RequestId id);

 private:
  using Channel = std::tuple<int, int, int, Role>;
  static Channel ChannelOf(const Message& message);
  Loop& Enter(int number);
  bool MakeRoom();

  double room_;
  std::unordered_map<int, int> adjoint_comms_;
  std::set<std::string, std::less<>> sites_;
  std::vector<Loop> loops_;
  std::set<int> holders_;     // The loops that may have whole records.
  std::vector<int> running_;  // The loop that was used last, and those around it, by depth.
  std::optional<Arrivals> arrivals_;
  bool has_other_operands_ = false;
  std::unordered_map<RequestId, Arrival> sums_;  // Those that were muted.
  double leverage_ = 0;
  std::vector<Message> messages_;
  std::unordered_map<RequestId, std::size_t> positions_;
  std::optional<std::map<Channel, std::vector<Message*>>> channels_;
};

}  // namespace mpiad
