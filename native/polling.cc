#include "polling.h"

#include <cstdio>
#include <thread>
#include <utility>

#include "binding.h"
#include "interrupts.h"

namespace mpiad {
namespace {

constexpr int kSpins = 64;
// Large messages move only while both ends poll,
// so sleeping starts well after a typical transfer has ended.
constexpr double kYieldSeconds = 0.02;
constexpr std::chrono::microseconds kNap{100};
constexpr double kAskEverySeconds = 0.5;
constexpr std::chrono::seconds kLongestPause{2};
constexpr std::chrono::microseconds kLongYield{5}, kBetweenMoves{1000};

// Two ranks that yield to each other stay on one core for a tenth of a second, though another is
// idle. A thread that wakes from a sleep is given the idle one.
void Yield() {
  thread_local std::chrono::steady_clock::time_point moved;
  const auto start = std::chrono::steady_clock::now();
  std::this_thread::yield();
  if (const auto now = std::chrono::steady_clock::now();
      now - start > kLongYield && now - moved > kBetweenMoves) {
    moved = now;
    std::this_thread::sleep_for(kLongYield);
  }
}

}  // namespace

Poller::Poller(Patience patience, std::function<std::string()> describe,
               std::function<int()> absentee)
    : patience_(patience),
      describe_(std::move(describe)),
      absentee_(std::move(absentee)),
      interrupts_(Interrupts()) {}

void Poller::Pause(std::unique_lock<std::mutex>& lock) {
  Review();
  lock.unlock();
  Rest();
  lock.lock();
}

void Poller::Rest() {
  if (spins_ < kSpins) {
    if (++spins_ == kSpins) start_ = std::chrono::steady_clock::now();
    return;
  }
  seconds_ = std::chrono::duration<double>(std::chrono::steady_clock::now() - start_).count();
  if (seconds_ < kYieldSeconds) {
    Yield();
  } else {
    std::this_thread::sleep_for(kNap);
  }
}

void Poller::Review() {
  if (Interrupts() != interrupts_) throw PlacedError(describe_() + ": interrupted.");
  if (patience_.timeout > 0 && seconds_ > patience_.timeout) {
    throw PlacedError(
        describe_() +
        ": gave up at MPIAD_TIMEOUT. Check that the other ranks make the matching call.");
  }
  if (absentee_ && seconds_ > asked_at_ + kAskEverySeconds) {
    asked_at_ = seconds_;
    if (const int rank = absentee_(); rank >= 0) {
      throw PlacedError(
          describe_() + ": rank " + std::to_string(rank) +
          " has finished without making the matching call. Make it on that rank too.");
    }
  }
  if (!reported_ && seconds_ > patience_.report_after) {
    reported_ = true;
    std::fprintf(stderr,
                 "mpiad: %s: still waiting after %.0f s. MPIAD_TIMEOUT=SECONDS ends such a job.\n",
                 describe_().c_str(), seconds_);
  }
}

void Streak::Extend(Patience patience, const std::function<std::string()>& describe) {
  const auto now = std::chrono::steady_clock::now();
  if (!is_open_ || now - last_ > kLongestPause) {
    start_ = now;
    reported_ = false;
  }
  is_open_ = true;
  last_ = now;
  const double seconds = std::chrono::duration<double>(now - start_).count();
  if (!reported_ && seconds > patience.report_after) {
    reported_ = true;
    std::fprintf(stderr, "mpiad: %s: still polling after %.0f s.\n", describe().c_str(), seconds);
  }
}

}  // namespace mpiad
