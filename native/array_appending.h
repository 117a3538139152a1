// From loops over the views of a row to the words of steps.

#pragma once

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <initializer_list>
#include <vector>

#include "array_rows.h"
#include "array_steps.h"

namespace mpiad::arrays {

constexpr Index kLine = 8;  // Doubles in a cache line.
// The bases. The caller's buffers follow, and then their cotangents.
constexpr Index kKept = 0, kScratch = 1, kCallers = 2;

// Appends steps. It merges their axes, and picks the inner loop.
class Steps {
 public:
  explicit Steps(std::vector<Index>& words) : words_(words) {}

  void Add(Head head, const Parsed& row, std::initializer_list<View> views) {
    struct Axis {
      Index length;
      Index strides[1 + kMostViews];
    } axes[kAxes];
    const int operands = static_cast<int>(views.size());
    const View* view = views.begin();
    int count = 0;
    for (std::size_t n = 0; n < static_cast<std::size_t>(row.axes); ++n) {
      Axis axis = {row.lengths[n], {}};
      bool merges = count > 0, is_needed = head.adds;
      for (int k = 0; k < operands; ++k) {
        axis.strides[k] = view[k].strides[n];
        merges = merges && axes[count - 1].strides[k] == axis.length * axis.strides[k];
      }
      // To store along a stride of zero would only repeat the same work.
      is_needed |= axis.strides[0] != 0 || head.kernel == Kernel::kPick;
      if (axis.length == 1 || !is_needed) continue;
      if (merges) axis.length *= axes[--count].length;
      axes[count++] = axis;
    }
    if (count == 0) axes[count++] = {1, {}};
    const auto cost = [operands](const Axis& axis) {  // Of an element, with this inner loop.
      double sum = 20 / static_cast<double>(axis.length);
      bool is_dense = true;
      for (int k = 0; k < operands; ++k) {
        sum += std::abs(axis.strides[k]) >= kLine ? 2 : 0;
        is_dense &= axis.strides[k] == 0 || axis.strides[k] == 1;
      }
      return sum + (is_dense ? 0 : 2);
    };
    Axis* inner = std::min_element(axes, axes + count,
                                   [&](const Axis& a, const Axis& b) { return cost(a) < cost(b); });
    std::rotate(inner, inner + 1, axes + count);
    head.axes = static_cast<std::int16_t>(count);
    head.operands = static_cast<std::int16_t>(operands);
    std::memcpy(&words_.emplace_back(), &head, sizeof(Head));
    for (int n = 0; n < count; ++n) words_.push_back(axes[n].length);
    for (int k = 0; k < operands; ++k) {
      Words({view[k].base, view[k].offset});
      for (int n = 0; n < count; ++n) words_.push_back(axes[n].strides[k]);
    }
  }

  void Map(Row operation, bool adds, const Parsed& row, const View& target, const View& a,
           const View& b) {
    Add({Kernel::kMap, operation, adds, false, 0, 0}, row, {target, a, b});
  }

  void Copy(bool adds, const Parsed& row, const View& target, const View& source) {
    if (!row.Picks()) return Map(Row::kGiven, adds, row, target, source, source);
    Add({Kernel::kPick, Row::kPick, adds, false, 0, 0}, row, {target, source});
    Words({target.positions, source.positions});
  }

  void Clear(Index base, Index offset, Index size) {
    const Index words[] = {static_cast<Index>(Row::kGiven), 1, 1, size, base, offset, -1, 1};
    const Parsed row(words);
    Copy(false, row, row.views[0], kZero);
  }

  void Message(const View& data, const View& request, Index call) {
    const Index words[] = {static_cast<Index>(Row::kPost), 0, 0};
    Add({Kernel::kMessage, Row::kPost, false, false, 0, 0}, Parsed(words), {data, request});
    Words({call});
  }

  void Words(std::initializer_list<Index> words) { words_.insert(words_.end(), words); }

  static constexpr View kZero = {kCallers, 0, -1, {}};

 private:
  std::vector<Index>& words_;
};

}  // namespace mpiad::arrays
