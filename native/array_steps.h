// The steps of an array tape's sweeps: loops over strided parts of arrays of doubles.
// array_plan.cc makes them.
//
// A step is a run of words: its head, the length of each axis, and for each operand its base, its
// offset and a stride for each axis. The last axis is the inner loop. The first operand is the
// target. If the step adds to that, a stride of zero there makes a sum.

#pragma once

#include <cstdint>
#include <vector>

#include "abi.h"

namespace mpiad::arrays {

using Index = std::int64_t;

enum class Kernel : std::int8_t {
  kMap,       // The operation, of two operands.
  kWhere,     // Of a condition and two operands.
  kWatchful,  // An operand's share. It reads the cotangent, both operands and the result.
  kPinned,    // The same with that care.
  // A copy along one axis. Two more words say where each side's positions are in the table, or are
  // negative for a side that is strided.
  kPick,
  // These run a flat tape, which one more word finds in the table. The backward ones have the
  // cotangents and the values as operands, and another word for their marks.
  kFlat,
  kFlatWatchful,
  kFlatPinned,
  // A post or a wait, of its data and its request. One more word finds its `PreparedCall`.
  kMessage,
};

struct Head {
  Kernel kernel;
  Row operation;
  bool adds;
  bool is_of_second;  // Which operand a share is for.
  std::int16_t axes, operands;
};
static_assert(sizeof(Head) == sizeof(Index));

// What the steps of one sweep work on.
struct Surroundings {
  double* const* bases;
  const std::int32_t* table;
  std::uint8_t* marks;  // For the slots of flat tapes, whether a cotangent reaches them.
  const Index* calls;
  Index tape;      // Of messages.
  int interrupts;  // Presses of Ctrl-C before the sweep.
};

// False if a message has failed or was interrupted, and the runtime then has the error.
bool Run(const std::vector<Index>& steps, const Surroundings& surroundings);

}  // namespace mpiad::arrays
