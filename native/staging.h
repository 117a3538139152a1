// Pooled host buffers for messages in flight.
//
// XLA may move or overwrite an operand as soon as a custom call returns,
// so an open request owns its bytes.
#pragma once

#include <array>
#include <cstddef>
#include <limits>
#include <memory>
#include <vector>

namespace mpiad {

struct Staging {
  std::unique_ptr<char[]> data;
  std::size_t power = 0;  // Of two: its capacity.
};

class StagingPool {
 public:
  Staging Take(std::size_t bytes);
  void Return(Staging buffer);

 private:
  std::array<std::vector<Staging>, std::numeric_limits<std::size_t>::digits>
      idle_;  // By their power.
  std::size_t idle_bytes_ = 0;
};

}  // namespace mpiad
