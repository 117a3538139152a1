#include "tape.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <iterator>
#include <limits>
#include <numeric>
#include <sstream>
#include <utility>

namespace mpiad {
namespace {

constexpr std::size_t kSamples = 61;
constexpr std::size_t kLanes = 4;
// The term of a sum over the ranks is often a long sum itself, and may differ by so many roundings.
constexpr int kRoundings = 1000;
// Beyond this the backward sweep would seem to hang.
// With ten checkpoints no loop is long enough to get there.
constexpr int kMostRepetitions = 64;

// The end of what `Tape::Store` gets.
// Its start is the iteration, and what lies between is the record.
struct Footer {
  std::int32_t loop, depth, seeks, lasting_gibibytes, lasting_bytes;
};

std::uint64_t Mix(std::uint64_t state, std::uint64_t value) {
  return (state ^ value) * 0x100000001b3 + 1;
}

std::uint64_t Stir(std::uint64_t state, std::uint64_t word) {
  state = (state ^ word) * 0x9e3779b97f4a7c15 + 1;
  return state ^ (state >> 32);  // A product alone would let two changes of sign cancel.
}

// Whether equally long arrays differ by no more than rounding.
template <class Real>
bool AreClose(Span first, Span second) {
  for (std::size_t at = 0; at < first.bytes; at += sizeof(Real)) {
    Real a, b;
    std::memcpy(&a, first.From(at).data, sizeof a);
    std::memcpy(&b, second.From(at).data, sizeof b);
    const Real noise = kRoundings * std::numeric_limits<Real>::epsilon() * std::abs(a);
    const bool is_close = std::isfinite(a) && std::abs(a - b) <= noise;
    if (!is_close && std::memcmp(&a, &b, sizeof a) != 0) return false;
  }
  return true;
}

template <class Real>
double SizeOfProducts(Span first, Span second) {
  const Real *const a = static_cast<Real*>(first.data), *const b = static_cast<Real*>(second.data);
  double total = 0;
  for (std::size_t n = 0; n < std::min(first.bytes, second.bytes) / sizeof(Real); ++n)
    total += std::abs(static_cast<double>(a[n]) * static_cast<double>(b[n]));
  return total;
}

bool HasOperand(const Arrival& share, Span operand) {
  if (share.is_digest)
    return *static_cast<std::uint64_t*>(share.operand.data) == FullDigest(operand);
  if (share.operand.bytes != operand.bytes) return false;
  return (share.width == sizeof(float) ? AreClose<float> : AreClose<double>)(share.operand,
                                                                             operand);
}

// Takes the first arrival if it fits the buffer, and returns whether it does. If not, gives zeros.
bool Fill(Span buffer, std::deque<Arrival>& arrivals) {
  if (arrivals.empty() || arrivals.front().data.bytes != buffer.bytes) {
    if (buffer.bytes) std::memset(buffer.data, 0, buffer.bytes);
    return false;
  }
  HostMemory().Read(buffer.data, arrivals.front().data);
  arrivals.pop_front();
  return true;
}

}  // namespace

std::uint64_t Digest(Memory& memory, Span data) {
  // An odd step, so that the samples fall on every byte of a number.
  const std::size_t step = (data.bytes / kSamples) | 1;
  char samples[2 * kSamples];
  memory.Sample(samples, data, step);
  std::uint64_t digest = data.bytes;
  for (std::size_t n = 0; n * step < data.bytes; ++n)
    digest = Mix(digest, static_cast<unsigned char>(samples[n]));
  return digest;
}

std::uint64_t FullDigest(Span data) {
  // Several lanes, so that each product need not wait for the last.
  std::uint64_t lanes[kLanes] = {};
  for (std::size_t at = 0; at < data.bytes; at += sizeof lanes) {
    std::uint64_t words[kLanes] = {};
    const char* const from = static_cast<const char*>(data.data) + at;
    if (data.bytes - at >= sizeof words) {
      std::memcpy(words, from, sizeof words);
    } else {
      std::memcpy(words, from, data.bytes - at);
    }
    for (std::size_t n = 0; n < kLanes; ++n) lanes[n] = Stir(lanes[n], words[n]);
  }
  return std::accumulate(lanes, lanes + kLanes, std::uint64_t{data.bytes}, Stir);
}

bool Tape::Unmute() {
  const bool has_spare_shares = Mutes(Role::kCollective) && !arrivals_->shares->empty();
  arrivals_.reset();
  return !std::exchange(has_other_operands_, false) && !has_spare_shares;
}

// If nothing fits, the census shows that these zeros were not sent.
void Tape::Deliver(Span buffer) { Fill(buffer, arrivals_.value().receives); }

void Tape::Share(RequestId id, Span operand, Span result) {
  std::deque<Arrival>& shares = arrivals_.value().shares.value();
  // A broadcast's result overwrites its operand.
  const bool is_alike = !shares.empty() && HasOperand(shares.front(), operand);
  if (is_alike && shares.front().width) sums_[id] = shares.front();
  if (!Fill(result, shares) || !is_alike) has_other_operands_ = true;
}

void Tape::Weigh(RequestId id, Span cotangent) {
  const auto found = sums_.find(id);
  if (found == sums_.end()) return;
  const Arrival& sum = found->second;
  const auto size = sum.width == sizeof(float) ? SizeOfProducts<float> : SizeOfProducts<double>;
  leverage_ += size(sum.data, cotangent);
}

int Tape::AdjointComm(int comm) const {
  const auto found = adjoint_comms_.find(comm);
  if (found == adjoint_comms_.end())
    throw Error("this communicator has no duplicate for its adjoint.");
  return found->second;
}

void Tape::Add(RequestId id, int comm, Role role, Envelope envelope, int datatype,
               std::string_view site) {
  auto known = sites_.find(site);
  if (known == sites_.end()) known = sites_.emplace(site).first;
  positions_[id] = messages_.size();
  messages_.push_back({id, comm, role, envelope, datatype, &*known});
}

void Loop::Keep(int iteration, std::vector<char> record) {
  DropAfter(iteration);
  if (!firm_.empty() && firm_.back().iteration == iteration) return;
  bytes_ += record.size() - lasting_ * remains_.erase(iteration);
  firm_.push_back({iteration, 0, std::move(record)});
}

Loop::Checkpoint* Loop::Find(int iteration) {
  Checkpoint* found = nullptr;
  for (std::vector<Checkpoint>* list : {&firm_, &spare_}) {
    const auto after =
        std::partition_point(list->begin(), list->end(),
                             [&](const Checkpoint& other) { return other.iteration <= iteration; });
    if (after != list->begin() && (!found || after[-1].iteration > found->iteration))
      found = &after[-1];
  }
  return found;
}

int Loop::Latest(int iteration) {
  const Checkpoint* found = Find(iteration);
  return found ? found->iteration : -1;
}

std::vector<char>& Loop::Record(int iteration) {
  Checkpoint* found = Find(iteration);
  return found && found->iteration == iteration ? found->record : remains_.at(iteration);
}

void Loop::DropLast(std::vector<Checkpoint>& list) {
  const std::vector<char>& record = list.back().record;
  if (lasting_) remains_[list.back().iteration].assign(record.data(), record.data() + lasting_);
  bytes_ -= record.size() - lasting_;
  list.pop_back();
}

void Loop::DropAfter(int iteration) {
  for (std::vector<Checkpoint>* list : {&firm_, &spare_}) {
    while (!list->empty() && list->back().iteration > iteration) DropLast(*list);
  }
  if (!spare_.empty() && (firm_.empty() || firm_.back().iteration < spare_.back().iteration)) {
    std::move(spare_.begin(), spare_.end(), std::back_inserter(firm_));
    spare_.clear();
  }
  if (firm_.empty()) {
    firm_.shrink_to_fit();
    spare_.shrink_to_fit();
  }
}

void Loop::Thin() {
  if (!spare_.empty()) return DropLast(spare_);
  Checkpoint last = std::move(firm_.back());
  firm_.pop_back();
  last.level = firm_.back().level + 1;
  DropLast(firm_);
  const auto lower = std::partition_point(firm_.begin(), firm_.end(), [&](const Checkpoint& other) {
    return other.level >= last.level;
  });
  std::move(lower, firm_.end(), std::back_inserter(spare_));
  firm_.erase(lower, firm_.end());
  firm_.push_back(std::move(last));
}

int Tape::Store(std::vector<char> bytes) {
  std::int32_t iteration;
  Footer footer;
  if (bytes.size() < sizeof iteration + sizeof footer)
    throw Error("malformed custom call: it has no footer.");
  std::memcpy(&iteration, bytes.data(), sizeof iteration);
  std::memcpy(&footer, bytes.data() + bytes.size() - sizeof footer, sizeof footer);
  bytes.resize(bytes.size() - sizeof footer);
  if (iteration < 0)
    throw Error("a while loop has run more than 2**31 times, which is too long to reverse.");
  if (footer.loop < 0) {
    const std::size_t lasting = (static_cast<std::size_t>(footer.lasting_gibibytes) << 30) +
                                static_cast<std::size_t>(footer.lasting_bytes);
    footer.loop = static_cast<int>(loops_.size());
    loops_.emplace_back(lasting ? sizeof iteration + lasting : 0).depth =
        static_cast<std::size_t>(footer.depth);
  }
  Loop& loop = Enter(footer.loop);
  loop.due = iteration;
  if (footer.seeks) return loop.Latest(iteration);
  if (!loop.whole()) holders_.insert(footer.loop);
  room_ += static_cast<double>(loop.bytes());
  loop.Keep(iteration, std::move(bytes));
  room_ -= static_cast<double>(loop.bytes());
  while (room_ < 0) {
    if (!MakeRoom() || loop.repetitions() > kMostRepetitions) {
      throw Error(
          "after " + std::to_string(iteration) +
          " iterations, while loops have filled the tape even with checkpoints. It must hold all "
          "that their "
          "messages brought, and several of their states. Raise memory= if the node has room.");
    }
  }
  return footer.loop;
}

const std::vector<char>& Tape::Load(int number) {
  Loop& loop = Enter(number);
  std::vector<char>& record = loop.Record(loop.due--);
  const std::int32_t is_whole = loop.due >= 0 && loop.Latest(loop.due) == loop.due;
  std::memcpy(record.data(), &is_whole, sizeof is_whole);
  return record;
}

Loop& Tape::Enter(int number) {
  Loop& loop = loops_.at(static_cast<std::size_t>(number));
  running_.resize(loop.depth + 1, -1);
  running_.back() = number;
  return loop;
}

// A loop that is not running gives up all its records, since that costs just one more run of it. Of
// the others the largest gives up one, but never that which is due.
bool Tape::MakeRoom() {
  const auto release = [&](Loop& loop, auto drop) {
    const std::size_t bytes = loop.bytes(), whole = loop.whole();
    drop();
    room_ += static_cast<double>(bytes - loop.bytes());
    return loop.whole() < whole;
  };
  for (const int number : holders_) {
    Loop& loop = loops_[static_cast<std::size_t>(number)];
    if (std::find(running_.begin(), running_.end(), number) == running_.end()) {
      release(loop, [&] { loop.DropAfter(-1); });
      holders_.erase(holders_.find(number));
      return true;
    }
  }
  Loop* largest = nullptr;
  for (const int number : holders_) {
    Loop& loop = loops_[static_cast<std::size_t>(number)];
    if (release(loop, [&] { loop.DropAfter(loop.due); })) return true;
    if (loop.droppable_bytes() > (largest ? largest->droppable_bytes() : 0)) largest = &loop;
  }
  return largest && release(*largest, [&] { largest->Thin(); });
}

std::string Tape::Census() const {
  struct Total {
    std::uint64_t digest = 0;
    std::size_t count = 0;
    const std::string* site = nullptr;
  };
  std::map<Channel, Total> totals;
  for (const Message& message : messages_) {
    if (message.role == Role::kCollective) continue;
    Total& total = totals[ChannelOf(message)];
    total = {Mix(Mix(total.digest, message.digest), static_cast<std::uint64_t>(message.datatype)),
             total.count + 1, message.site};
  }
  std::ostringstream text;
  for (const auto& [channel, total] : totals) {
    const auto [comm, peer, tag, role] = channel;
    const bool is_send = role == Role::kSend;
    text << comm << ' ' << peer << ' ' << tag << ' ' << is_send << ' ' << total.digest << ' '
         << total.count << ' ' << *total.site << '\n';
  }
  return text.str();
}

Message& Tape::Find(RequestId id) {
  const auto found = positions_.find(id);
  if (found == positions_.end()) {
    throw Error(
        "this request was posted outside the differentiated function. Post it and wait for it "
        "inside.");
  }
  return messages_[found->second];
}

Tape::Channel Tape::ChannelOf(const Message& message) {
  return {message.comm, message.envelope.peer, message.envelope.tag, message.role};
}

void Tape::StartReverse() {
  channels_.emplace();
  for (Message& message : messages_) {
    message.adjoint_ready = false;
    (*channels_)[ChannelOf(message)].push_back(&message);
  }
}

int Tape::HighestTag(int comm) const {
  int highest = 0;
  for (const auto& [channel, due] : channels_.value()) {
    const auto [its_comm, peer, tag, role] = channel;
    if (its_comm == comm) highest = std::max(highest, tag);
  }
  return highest;
}

std::vector<RequestId> Tape::Release(RequestId id) {
  Message& message = Find(id);
  message.adjoint_ready = true;
  std::vector<Message*>& channel = channels_.value().at(ChannelOf(message));
  std::vector<RequestId> released;
  while (!channel.empty() && channel.back()->adjoint_ready) {
    released.push_back(channel.back()->id);
    channel.pop_back();
  }
  return released;
}

}  // namespace mpiad
