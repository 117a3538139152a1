// Reading the rows of an array that a mask selects, and adding to those that a mask or indices do.
// mpiad/execute/interpreter/selections.py is the caller.

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <vector>

namespace {

using Index = std::int64_t;

// Each pointer leads to an array's own field for the address of its elements.
struct Selection {
  double* const* whole;
  const void* const* keys;
  double* const* part;
  Index rows, count, width;  // The rows of the whole and of the part, and the length of each.
  Index key_bytes;           // Zero for a mask.
};

Selection Unpacked(const char* packed) {
  Selection selection;
  std::memcpy(&selection, packed, sizeof selection);
  return selection;
}

// Makes a negative index count from the end. Returns false if it lies outside.
bool Wrap(Index& at, Index rows) {
  if (__builtin_expect(at >= 0 && at < rows, 1)) return true;
  at += rows;
  return at >= 0 && at < rows;
}

void Add(double* __restrict totals, const double* __restrict terms, Index count) {
  for (Index n = 0; n < count; ++n) totals[n] += terms[n];
}

template <typename Key>
bool AddAt(const Selection& selection) {
  constexpr Index kCopies = 8, kTermsACopy = 4;
  const Index rows = selection.rows, count = selection.count, width = selection.width;
  double* const totals = *selection.whole;
  const double* const terms = *selection.part;
  const auto* const keys = static_cast<const Key*>(*selection.keys);
  Index n = 0;
  // In a short table, neighbours often have one index, and each addition would then wait for the
  // one before. So they go to different copies of the table, in turn.
  if (width == 1 && count > kTermsACopy * kCopies * rows) {
    std::vector<double> memory(static_cast<std::size_t>(kCopies * rows));
    double* const copies = memory.data();
    for (; n + kCopies <= count; n += kCopies) {
#pragma GCC unroll 8
      for (Index copy = 0; copy < kCopies; ++copy) {
        Index at = keys[n + copy];
        if (!Wrap(at, rows)) return false;
        copies[kCopies * at + copy] += terms[n + copy];
      }
    }
    for (Index at = 0; at < kCopies * rows; ++at) totals[at / kCopies] += copies[at];
  }
  for (; n < count; ++n) {
    Index at = keys[n];
    if (!Wrap(at, rows)) return false;
    if (width == 1) {
      totals[at] += terms[n];
    } else {
      Add(totals + at * width, terms + n * width, width);
    }
  }
  return true;
}

// These move elements between the whole and the part. `One` is also given unselected elements, so
// that a random mask costs no branch. It may spoil the part's element, which comes again.
struct Taking {
  static void Many(double* __restrict whole, double* __restrict part, Index count) {
    for (Index n = 0; n < count; ++n) part[n] = whole[n];
  }
  static void One(double& whole, double& part, bool) { part = whole; }
};
struct Adding {
  static void Many(double* whole, double* part, Index count) { Add(whole, part, count); }
  static void One(double& whole, double& part, bool is_selected) {
    const double terms[] = {0.0, part};
    whole += terms[is_selected];
  }
};

template <typename Move>
bool MoveWhere(const Selection& selection) {
  constexpr Index kWord = 8;
  constexpr std::uint64_t kAllTrue = 0x0101010101010101;
  const Index rows = selection.rows, count = selection.count, width = selection.width;
  const auto* const mask = static_cast<const std::uint8_t*>(*selection.keys);
  double *const whole = *selection.whole, *const part = *selection.part;
  const auto word_at = [&](Index at) {
    std::uint64_t word;
    std::memcpy(&word, mask + at, sizeof word);
    return word;
  };
  Index at = 0, used = 0;
  while (at < rows) {
    while (at + kWord <= rows && word_at(at) == 0) at += kWord;
    Index end = at;
    while (end + kWord <= rows && word_at(end) == kAllTrue) end += kWord;
    if (used + end - at > count) return false;
    Move::Many(whole + at * width, part + used * width, (end - at) * width);
    used += end - at;
    at = end;
    end = std::min(at + kWord, rows);
    const bool needs_no_branch = width == 1 && used + kWord <= count;
    for (; at < end && needs_no_branch; ++at) {
      Move::One(whole[at], part[used], mask[at] != 0);
      used += mask[at] != 0;
    }
    for (; at < end; ++at) {
      if (mask[at] == 0) continue;
      if (used == count) return false;
      Move::Many(whole + at * width, part + used++ * width, width);
    }
  }
  return used == count;
}

}  // namespace

// Both return zero if the keys do not fit the arrays.

extern "C" __attribute__((visibility("default"))) int mpiad_take_where(const char* packed) {
  return MoveWhere<Taking>(Unpacked(packed));
}

extern "C" __attribute__((visibility("default"))) int mpiad_add_selected(const char* packed) {
  const Selection selection = Unpacked(packed);
  switch (selection.key_bytes) {
    case 0:
      return MoveWhere<Adding>(selection);
    case 1:
      return AddAt<std::int8_t>(selection);
    case 2:
      return AddAt<std::int16_t>(selection);
    case 4:
      return AddAt<std::int32_t>(selection);
    default:
      return AddAt<std::int64_t>(selection);
  }
}
