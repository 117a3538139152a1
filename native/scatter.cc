// Sums at positions in a short array, which is the adjoint of looking up a table.
//
// Neighbours often have one position, and each addition would then wait for the one before. So they
// go to different copies of the array, in turn.

#include <cstdint>
#include <vector>

// Each of the three holders has the address of an array's elements, `field` bytes from its own.
// A negative position counts from the end. Returns zero if one lies outside.
extern "C" __attribute__((visibility("default"))) int mpiad_add_at(char* const* holders, int field,
                                                                   int size, std::int64_t count) {
  constexpr std::int64_t kCopies = 4;
  const auto elements = [&](int n) { return *reinterpret_cast<void* const*>(holders[n] + field); };
  auto* totals = static_cast<double*>(elements(0));
  const auto* positions = static_cast<const std::int64_t*>(elements(1));
  const auto* terms = static_cast<const double*>(elements(2));
  std::vector<double> memory(static_cast<std::size_t>(kCopies * size));
  double* const copies = memory.data();
  for (std::int64_t n = 0; n < count; ++n) {
    const std::int64_t at = positions[n] < 0 ? positions[n] + size : positions[n];
    if (static_cast<std::uint64_t>(at) >= static_cast<std::uint64_t>(size)) return 0;
    copies[kCopies * at + (n & (kCopies - 1))] += terms[n];
  }
  for (std::int64_t n = 0; n < kCopies * size; ++n) totals[n / kCopies] += copies[n];
  return 1;
}
