// Finding out that a rank has finished, so that a wait which only it could end becomes an error.
//
// A rank that reaches MPI_Finalize stays there, as it would anyway, and answers questions until all
// have come. A rank that has waited for a while asks those that it waits for. One that is merely
// slow does not answer, so it is never taken for finished, and a job in which nobody waits long
// sends nothing but one barrier.
//
// A rank may finish while the others still complete its last collective. So every rank counts the
// collectives that it has entered in each group, and answers with that count: a wait is hopeless
// only if the count is behind.
#pragma once

#include <chrono>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "binding.h"

namespace mpiad {

// Thread-safe. Ranks are those of the world.
class Departures {
 public:
  static constexpr int kNobody = -1;
  // The calls of compiled code and those of mpiad's Python are counted apart,
  // since a sweep may fail half way.
  enum Kind { kCompiled, kPython };

  // Lives until the process ends, as MPI_Finalize may be called after static objects are destroyed.
  static Departures& Get();

  // `comm` is a duplicate of the world that nothing else uses.
  // Until this is called, no rank is found to have finished.
  void Start(const Library& library, Handle comm);
  // Collective, from MPI_Finalize.
  void Finish();

  // A number for the collectives of one `kind` among these ranks.
  // Equal arguments give the same number.
  int Group(const int* members, int size, Kind kind);
  void Enter(int group);

  // A member that has finished without entering all of the collectives that this rank has, or
  // `kNobody`. If the members are `all_needed` again, one that has finished at all. Each call asks
  // at most one more member.
  int Absentee(int group, bool all_needed);
  // The member at this place in the group, if it finished so long ago that its messages have
  // arrived, or `kNobody`. A negative place stands for any source, and then all the other members
  // must have finished.
  int GonePeer(int group, int place);

 private:
  using Clock = std::chrono::steady_clock;

  struct Company {
    std::vector<int> members;
    std::uint64_t key;  // The same on all of them.
  };

  struct Question {
    std::uint64_t key = 0, answer = 0;
    Handle sending = 0, receiving = 0;
    std::optional<Clock::time_point> answered;
  };

  Question& Ask(int rank, std::uint64_t key);
  bool IsAnswered(Question& question);
  bool IsGone(int rank);
  void AnswerOthers();
  void Complete(Handle request);

  std::mutex mutex_;
  Library library_{};
  std::unique_ptr<Binding> mpi_;
  Handle comm_ = 0;
  std::vector<Company> groups_;
  std::map<std::uint64_t, int> numbers_;            // Of the groups, by key.
  std::map<std::uint64_t, std::uint64_t> entered_;  // By key.
  std::map<std::pair<int, std::uint64_t>, Question>
      questions_;  // By rank and key. MPI points into them.
};

}  // namespace mpiad
