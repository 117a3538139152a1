#include "departures.h"

#include <algorithm>
#include <thread>

namespace mpiad {
namespace {

constexpr int kQuestionTag = 1, kAnswerTag = 2;
constexpr std::size_t kBytes = sizeof(std::uint64_t);
constexpr std::chrono::milliseconds kNap{1};
// A finished rank's last message may still be on its way.
// Messages are not counted, since mpi4py may have sent them.
constexpr std::chrono::seconds kDelivery{5};

}  // namespace

Departures& Departures::Get() {
  static Departures* const departures = new Departures;
  return *departures;
}

void Departures::Start(const Library& library, Handle comm) {
  const std::lock_guard lock(mutex_);
  mpi_ = Binding::Create(library);
  library_ = library;
  comm_ = comm;
}

// Every rank gets here in the end, so every question is answered.
// The barrier then shows that no question is left.
void Departures::Finish() {
  const std::lock_guard lock(mutex_);
  if (!mpi_) return;
  const auto serve_until = [this](auto is_done) {
    for (; !is_done(); std::this_thread::sleep_for(kNap)) AnswerOthers();
  };
  for (auto& entry : questions_) serve_until([&] { return IsAnswered(entry.second); });
  Handle barrier = mpi_->Start({}, nullptr, nullptr, {library_.byte, 1}, comm_);
  serve_until([&] { return mpi_->Test(barrier, nullptr); });
  mpi_.reset();
}

void Departures::AnswerOthers() {
  const Envelope anyone{library_.any_source, kQuestionTag};
  for (Envelope asker = anyone; mpi_->Iprobe(asker, comm_); asker = anyone) {
    std::uint64_t key = 0;
    Complete(mpi_->Irecv(&key, kBytes, {library_.byte, 1}, asker.peer, kQuestionTag, comm_));
    Complete(mpi_->Isend(&entered_[key], kBytes, {library_.byte, 1}, asker.peer, kAnswerTag, comm_,
                         false));
  }
}

// For a few bytes whose other end has been posted.
void Departures::Complete(Handle request) {
  while (!mpi_->Test(request, nullptr)) std::this_thread::yield();
}

int Departures::Group(const int* members, int size, Kind kind) {
  const std::lock_guard lock(mutex_);
  std::uint64_t key = 1 + static_cast<std::uint64_t>(kind);
  for (int n = 0; n < size; ++n) {
    key = (key * 0x9e3779b97f4a7c15 + static_cast<std::uint64_t>(members[n]) + 1) ^ (key >> 29);
  }
  const auto [found, is_new] = numbers_.try_emplace(key, static_cast<int>(groups_.size()));
  if (is_new) groups_.push_back({{members, members + size}, key});
  return found->second;
}

void Departures::Enter(int group) {
  const std::lock_guard lock(mutex_);
  ++entered_[groups_.at(static_cast<std::size_t>(group)).key];
}

Departures::Question& Departures::Ask(int rank, std::uint64_t key) {
  const auto [found, is_new] = questions_.try_emplace({rank, key});
  Question& question = found->second;
  if (is_new) {
    question.key = key;
    question.receiving =
        mpi_->Irecv(&question.answer, kBytes, {library_.byte, 1}, rank, kAnswerTag, comm_);
    question.sending =
        mpi_->Isend(&question.key, kBytes, {library_.byte, 1}, rank, kQuestionTag, comm_, false);
  }
  return question;
}

bool Departures::IsAnswered(Question& question) {
  if (!question.answered && mpi_->Test(question.receiving, nullptr)) {
    Complete(question.sending);
    question.answered = Clock::now();
  }
  return question.answered.has_value();
}

// Each rank begins with the member after itself,
// so in a large job a finished rank is soon asked by someone.
int Departures::Absentee(int group, bool all_needed) {
  const std::lock_guard lock(mutex_);
  if (!mpi_) return kNobody;
  const auto& [members, key] = groups_.at(static_cast<std::size_t>(group));
  const auto mine = std::find(members.begin(), members.end(), library_.world_rank);
  const auto me = static_cast<std::size_t>(mine - members.begin());
  for (std::size_t step = 1; step < members.size(); ++step) {
    const int rank = members[(me + step) % members.size()];
    if (rank < 0) continue;  // It belongs to another job.
    const bool is_new = !questions_.count({rank, key});
    Question& question = Ask(rank, key);
    if (IsAnswered(question) && (all_needed || question.answer < entered_[key])) return rank;
    if (is_new) break;
  }
  return kNobody;
}

bool Departures::IsGone(int rank) {
  if (rank < 0 || rank == library_.world_rank) return false;
  Question& question = Ask(rank, 0);
  return IsAnswered(question) && Clock::now() - *question.answered > kDelivery;
}

int Departures::GonePeer(int group, int place) {
  const std::lock_guard lock(mutex_);
  if (!mpi_) return kNobody;
  const std::vector<int>& members = groups_.at(static_cast<std::size_t>(group)).members;
  if (place >= 0) {
    const int rank = members.at(static_cast<std::size_t>(place));
    return IsGone(rank) ? rank : kNobody;
  }
  int gone = kNobody;
  bool are_all_gone = true;
  for (const int rank : members) {
    if (rank == library_.world_rank) continue;
    if (rank < 0 || !IsAnswered(Ask(rank, 0))) return kNobody;
    are_all_gone = are_all_gone && IsGone(rank);
    gone = rank;
  }
  return are_all_gone ? gone : kNobody;
}

}  // namespace mpiad
