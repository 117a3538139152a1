// The rows of an array tape, which mpiad/execute/arrays/writing.py writes.
//
// A row is a run of words: its operation, the numbers of its axes and of its views, the length of
// each axis, and then each view. A view is a buffer, an offset, the place of its positions in the
// table or -1, and a stride for each axis. The first view is the result.
//
//   sum, contract   The result has a stride of zero along the axes that are summed over.
//   mirror          A copy whose derivative has the wrong sign.
//   pick            A copy along one axis, on which either view may have positions.
//   write, put      A copy and a pick that overwrite a part of a buffer.
//   add_at          A pick that adds to a part of a buffer.
//   flat_tape       It fills in the slots of a buffer. Its "positions" are the tape.
//   post, wait      Of a request and its data, or the other way round. The data is a whole buffer,
//                   and the "positions" of the two views are the call and its adjoint.
//
// Every other row gives elements their first values.

#pragma once

#include <algorithm>
#include <array>
#include <cstddef>

#include "array_steps.h"

namespace mpiad::arrays {

constexpr int kMostViews = 4;

// In a row `base` is a buffer, and in a step it is a base.
struct View {
  Index base = 0, offset = 0, positions = -1;
  std::array<Index, kAxes> strides = {};
};

struct Parsed {
  Row operation;
  int axes, count;
  std::array<Index, kAxes> lengths;
  View views[kMostViews];

  explicit Parsed(const Index* words)
      : operation(static_cast<Row>(words[0])),
        axes(static_cast<int>(words[1])),
        count(static_cast<int>(words[2])) {
    std::copy_n(words + 3, axes, lengths.begin());
    words += 3 + axes;
    for (int k = 0; k < count; ++k, words += 3 + axes) {
      views[k] = {words[0], words[1], words[2]};
      std::copy_n(words + 3, axes, views[k].strides.begin());
    }
  }

  Index Words() const { return 3 + axes + count * (3 + axes); }
  bool Overwrites() const {
    return operation == Row::kWrite || operation == Row::kPut || operation == Row::kAddAt;
  }
  bool Picks() const {
    return operation == Row::kPick || operation == Row::kPut || operation == Row::kAddAt;
  }
  bool IsMessage() const { return operation == Row::kPost || operation == Row::kWait; }
  bool Compares() const { return operation >= Row::kLess && operation <= Row::kNotEqual; }

  // A dense view, from offset zero, with room for the distinct elements of `view`.
  View Dense(const View& view, Index* size) const {
    View dense;
    *size = 1;
    for (auto axis = static_cast<std::size_t>(axes); axis-- > 0;) {
      if (view.strides[axis] == 0 && view.positions < 0) continue;
      dense.strides[axis] = *size;
      *size *= lengths[axis];
    }
    return dense;
  }

  Index Distinct(const View& view) const {
    Index size;
    Dense(view, &size);
    return size;
  }

  Index Passes() const {
    Index passes = 1;
    for (std::size_t axis = 0; axis < static_cast<std::size_t>(axes); ++axis)
      passes *= lengths[axis];
    return passes;
  }

  // The views that the share of view `k` reads, as bits.
  int Reads(int k) const {
    constexpr int kResult = 1, kFirst = 2, kSecond = 4;
    const int operands = count > 2 ? kFirst | kSecond : kFirst;
    switch (operation) {
      case Row::kMultiply:
      case Row::kContract:
        return k == 1 ? kSecond : kFirst;
      case Row::kDivide:
        return k == 1 ? kSecond : kSecond | kResult;
      case Row::kWhere:
        return kFirst;
      case Row::kSqrt:
      case Row::kCbrt:
      case Row::kExp:
      case Row::kTan:
      case Row::kPower:
      case Row::kHypot:
      case Row::kMaximum:
      case Row::kMinimum:
        return operands | kResult;
      case Row::kGiven:
      case Row::kAdd:
      case Row::kSubtract:
      case Row::kNegative:
        return 0;
      default:
        return operation < Row::kLess ? operands : 0;
    }
  }
};

}  // namespace mpiad::arrays
