// How a rank waits: it spins, then yields, then sleeps, and says so when the wait grows long.
#pragma once

#include <chrono>
#include <functional>
#include <mutex>
#include <string>

namespace mpiad {

// In seconds. A `timeout` of zero means none.
struct Patience {
  double report_after = 60;
  double timeout = 0;
};

// The state of one wait.
class Poller {
 public:
  // `describe` names the rank, the line and the call.
  // It runs under the lock, if there is something to report.
  // `absentee` gives a rank that has finished although the wait needs it, or a negative number.
  Poller(Patience patience, std::function<std::string()> describe,
         std::function<int()> absentee = {});

  // Call after each poll that found nothing. The lock is free meanwhile. Throws `PlacedError` at
  // the timeout, if there is an absentee, or if Ctrl-C has been pressed during the wait.
  void Pause(std::unique_lock<std::mutex>& lock);
  double Seconds() const { return seconds_; }

 private:
  void Rest();
  void Review();

  Patience patience_;
  std::function<std::string()> describe_;
  std::function<int()> absentee_;
  std::chrono::steady_clock::time_point start_;
  double seconds_ = 0;
  double asked_at_ = 0;
  int spins_ = 0;
  int interrupts_;
  bool reported_ = false;
};

// A program's own tests and probes that find nothing, with no pause and no other call between them.
// It may be working meanwhile, so a long streak is reported and never ended.
class Streak {
 public:
  void Extend(Patience patience, const std::function<std::string()>& describe);
  void End() { is_open_ = false; }

 private:
  std::chrono::steady_clock::time_point start_, last_;
  bool is_open_ = false;
  bool reported_ = false;
};

}  // namespace mpiad
