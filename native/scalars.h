// Running a flat tape of operations on single numbers, forward and backward.
// mpiad/execute/scalars.py owns the arrays.

#pragma once

#include <cstdint>

#include "abi.h"

namespace mpiad::scalars {

// Its result has the slot of its own position. An operation on one number names it twice.
struct Instruction {
  Operation operation;
  std::int32_t first, second;
};

#pragma GCC visibility push(default)
extern "C" {

// `values` holds the given slots, and gets the others.
void mpiad_scalars_forward(const Instruction* code, std::int64_t length, double* values);

// `bars` holds the cotangents of the results, and gets those of the given slots.
// The derivative is that of `Care.PINNED`.
void mpiad_scalars_reverse(const Instruction* code, std::int64_t length, const double* values,
                           double* bars);

// The same for `Care.WATCHFUL`.
// No zero wins there, so `is_reached` marks the slots that have a cotangent at all.
void mpiad_scalars_reverse_watchfully(const Instruction* code, std::int64_t length,
                                      const double* values, double* bars, std::uint8_t* is_reached);
}
#pragma GCC visibility pop

}  // namespace mpiad::scalars
