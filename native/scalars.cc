// Running a flat tape of operations on single numbers, forward and backward.
// mpiad/execute/scalars.py owns the arrays.

#include <cmath>
#include <cstdint>

#include "abi.h"

namespace {

using namespace mpiad::scalars;

// Its result has the slot of its own position. An operation on one number names it twice.
struct Instruction {
  Operation operation;
  std::int32_t first, second;
};

// A cotangent is divided by `divisor` first, since a whole slope may be out of range
// where its product with the cotangent is not.
struct Slopes {
  double first, second = 0, divisor = 1;
};

// With the sign of the divisor, as in Python.
double Remainder(double a, double b) {
  const double r = std::fmod(a, b);
  return r != 0 && (r < 0) != (b < 0) ? r + b : r;
}

double Evaluate(Operation operation, double a, double b) {
  switch (operation) {
    case kGiven:
      return a;
    case kSingle:
      return static_cast<float>(a);
    case kAdd:
      return a + b;
    case kSubtract:
      return a - b;
    case kMultiply:
      return a * b;
    case kDivide:
      return a / b;
    case kPower:
      return std::pow(a, b);
    case kRemainder:
      return Remainder(a, b);
    case kHypot:
      return std::hypot(a, b);
    case kArctan2:
      return std::atan2(a, b);
    case kCopysign:
      return std::copysign(a, b);
    case kMaximum:
      return a > b || std::isnan(a) ? a : b;
    case kMinimum:
      return a < b || std::isnan(a) ? a : b;
    case kNegative:
      return -a;
    case kAbsolute:
      return std::fabs(a);
    case kSquare:
      return a * a;
    case kSqrt:
      return std::sqrt(a);
    case kCbrt:
      return std::cbrt(a);
    case kExp:
      return std::exp(a);
    case kExpm1:
      return std::expm1(a);
    case kLog:
      return std::log(a);
    case kLog2:
      return std::log2(a);
    case kLog10:
      return std::log10(a);
    case kLog1p:
      return std::log1p(a);
    case kSin:
      return std::sin(a);
    case kCos:
      return std::cos(a);
    case kTan:
      return std::tan(a);
    case kArcsin:
      return std::asin(a);
    case kArccos:
      return std::acos(a);
    case kArctan:
      return std::atan(a);
    case kSinh:
      return std::sinh(a);
    case kCosh:
      return std::cosh(a);
    case kTanh:
      return std::tanh(a);
  }
  return NAN;
}

Slopes Differentiate(Operation operation, double a, double b, double y) {
  switch (operation) {
    case kGiven:
      return {0};
    case kSingle:
      return {1};
    case kAdd:
      return {1, 1};
    case kSubtract:
      return {1, -1};
    case kMultiply:
      return {b, a};
    case kDivide:
      return {1, -y, b};
    case kPower:
      if (b < 0 && a != 0) return {b * y, a * y * std::log(a), a};
      return {b == 0 ? 0 : b * std::pow(a, b - 1), a == 0 ? 0 : y * std::log(a)};
    case kRemainder:
      return {1, -std::round((a - y) / b)};
    case kHypot:
      return y == 0 ? Slopes{0} : Slopes{a / y, b / y};
    case kArctan2: {
      const double radius = std::hypot(a, b);
      return {b / radius, -a / radius, radius};
    }
    case kCopysign:
      return {(a < 0) == std::signbit(b) ? 1.0 : -1.0};
    case kMaximum:
    case kMinimum:
      return a == b ? Slopes{0.5, 0.5} : y == a ? Slopes{1, 0} : Slopes{0, 1};
    case kNegative:
      return {-1};
    case kAbsolute:
      return {a < 0 ? -1.0 : 1.0};
    case kSquare:
      return {2 * a};
    case kSqrt:
      return {0.5 / y};
    case kCbrt:
      return {1 / (3 * y * y)};
    case kExp:
      return {y};
    case kExpm1:
      return {std::exp(a)};
    case kLog:
      return {1 / a};
    case kLog2:
      return {1 / (a * std::log(2.0))};
    case kLog10:
      return {1 / (a * std::log(10.0))};
    case kLog1p:
      return {1 / (1 + a)};
    case kSin:
      return {std::cos(a)};
    case kCos:
      return {-std::sin(a)};
    case kTan:
      return {1 + y * y};
    case kArcsin:
      return {1 / std::sqrt(1 - a * a)};
    case kArccos:
      return {-1 / std::sqrt(1 - a * a)};
    case kArctan:
      return {1 / (1 + a * a)};
    case kSinh:
      return {std::cosh(a)};
    case kCosh:
      return {std::sinh(a)};
    case kTanh:
      return {std::pow(std::cosh(a), -2)};
  }
  return {NAN, NAN};
}

bool IsKink(Operation operation, double a, double b) {
  switch (operation) {
    case kMaximum:
    case kMinimum:
      return a == b;
    case kAbsolute:
    case kCopysign:
      return a == 0;
    case kHypot:
      return a == 0 && b == 0;
    default:
      return false;
  }
}

// Whether the value is finite here and the slope is not.
bool IsAtRoot(Operation operation, double a, double b) {
  switch (operation) {
    case kSqrt:
    case kCbrt:
      return a == 0;
    case kPower:
      return a == 0 && b < 1;
    case kArcsin:
    case kArccos:
      return std::fabs(a) == 1;
    case kArctan2:
      return a == 0 && b == 0;
    default:
      return false;
  }
}

}  // namespace

// `values` holds the given slots, and gets the others.
extern "C" __attribute__((visibility("default"))) void mpiad_scalars_forward(
    const Instruction* code, std::int64_t length, double* values) {
  for (std::int64_t slot = 0; slot < length; ++slot) {
    const auto [operation, first, second] = code[slot];
    values[slot] = Evaluate(operation, values[first], values[second]);
  }
}

// `bars` holds the cotangents of the results, and gets those of the given slots.
// The derivative is that of `Care.PINNED`.
extern "C" __attribute__((visibility("default"))) void mpiad_scalars_reverse(
    const Instruction* code, std::int64_t length, const double* values, double* bars) {
  for (std::int64_t slot = length - 1; slot >= 0; --slot) {
    const auto [operation, first, second] = code[slot];
    const double bar = bars[slot];
    // A zero cotangent wins over an infinite slope: the program has discarded that value.
    if (bar == 0 || operation == kGiven || IsAtRoot(operation, values[first], values[second]))
      continue;
    const Slopes slopes = Differentiate(operation, values[first], values[second], values[slot]);
    if (slopes.first != 0) bars[first] += bar / slopes.divisor * slopes.first;
    if (slopes.second != 0) bars[second] += bar / slopes.divisor * slopes.second;
  }
}

// The same for `Care.WATCHFUL`, which mpiad/transform/special/kinks.py and singularities.py define.
// No zero wins there, so `is_reached` marks the slots that have a cotangent at all.
extern "C" __attribute__((visibility("default"))) void mpiad_scalars_reverse_watchfully(
    const Instruction* code, std::int64_t length, const double* values, double* bars,
    bool* is_reached) {
  for (std::int64_t slot = length - 1; slot >= 0; --slot) {
    if (!is_reached[slot]) continue;
    const auto [operation, first, second] = code[slot];
    is_reached[first] = is_reached[second] = true;
    const double bar = bars[slot], a = values[first], b = values[second];
    const bool is_square = operation == kSquare || (operation == kMultiply && first == second);
    if (operation == kGiven || (is_square && a == 0 && std::isnan(bar))) continue;
    if (bar != 0 && IsKink(operation, a, b)) {
      bars[first] = bars[second] = NAN;
      continue;
    }
    const Slopes slopes = Differentiate(operation, a, b, values[slot]);
    const bool selects = operation == kMaximum || operation == kMinimum;
    if (!selects || slopes.first != 0) bars[first] += bar / slopes.divisor * slopes.first;
    if (slopes.second != 0 || (!selects && first != second))
      bars[second] += bar / slopes.divisor * slopes.second;
  }
}
