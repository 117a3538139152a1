#include "scalars.h"

#include "formulas.h"

namespace mpiad::scalars {

void mpiad_scalars_forward(const Instruction* code, std::int64_t length, double* values) {
  for (std::int64_t slot = 0; slot < length; ++slot) {
    const auto [operation, first, second] = code[slot];
    values[slot] = Evaluate(operation, values[first], values[second]);
  }
}

[[gnu::flatten]] void mpiad_scalars_reverse(const Instruction* code, std::int64_t length,
                                            const double* values, double* bars) {
  for (std::int64_t slot = length - 1; slot >= 0; --slot) {
    const auto [operation, first, second] = code[slot];
    if (operation == kGiven) continue;
    const Shares shares =
        Pinned(operation, bars[slot], values[first], values[second], values[slot]);
    bars[first] += shares.first;
    bars[second] += shares.second;
  }
}

[[gnu::flatten]] void mpiad_scalars_reverse_watchfully(const Instruction* code, std::int64_t length,
                                                       const double* values, double* bars,
                                                       std::uint8_t* is_reached) {
  for (std::int64_t slot = length - 1; slot >= 0; --slot) {
    const auto [operation, first, second] = code[slot];
    if (!is_reached[slot] || operation == kGiven) continue;
    is_reached[first] = is_reached[second] = true;
    const Shares shares = Watchful(operation, bars[slot], values[first], values[second],
                                   values[slot], first == second);
    bars[first] += shares.first;
    bars[second] += shares.second;
  }
}

}  // namespace mpiad::scalars
