// The operations on single numbers and their derivatives, for both flat tapes and array tapes.

#pragma once

#include <cmath>

#include "abi.h"

namespace mpiad::scalars {

// A cotangent is divided by `divisor` first, since a whole slope may be out of range
// where its product with the cotangent is not.
struct Slopes {
  double first, second = 0, divisor = 1;
};

// With the sign of the divisor, as in Python.
inline double Remainder(double a, double b) {
  const double r = std::fmod(a, b);
  return r != 0 && (r < 0) != (b < 0) ? r + b : r;
}

inline double Evaluate(Operation operation, double a, double b) {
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

inline Slopes Differentiate(Operation operation, double a, double b, double y) {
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
      return {1, 0, a};
    case kLog2:
      return {1 / std::log(2.0), 0, a};
    case kLog10:
      return {1 / std::log(10.0), 0, a};
    case kLog1p:
      return {1 / (1 + a)};
    case kSin:
      return {std::cos(a)};
    case kCos:
      return {-std::sin(a)};
    case kTan:
      return {1 + y * y};
    case kArcsin:
      return {1 / std::sqrt((1 - a) * (1 + a))};
    case kArccos:
      return {-1 / std::sqrt((1 - a) * (1 + a))};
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

inline bool IsKink(Operation operation, double a, double b) {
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
inline bool IsAtRoot(Operation operation, double a, double b) {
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

// What an operation adds to the cotangents of its operands.
struct Shares {
  double first, second;
};

// The derivative of `Care.PINNED`.
inline Shares Pinned(Operation operation, double bar, double a, double b, double y) {
  // A zero cotangent wins over an infinite slope: the program has discarded that value.
  if (bar == 0 || IsAtRoot(operation, a, b)) return {0, 0};
  const Slopes slopes = Differentiate(operation, a, b, y);
  return {slopes.first != 0 ? bar / slopes.divisor * slopes.first : 0,
          slopes.second != 0 ? bar / slopes.divisor * slopes.second : 0};
}

// That of `Care.WATCHFUL`, which mpiad/transform/special/kinks.py and singularities.py define.
// `is_one_operand` says that `a` and `b` are the same variable.
inline Shares Watchful(Operation operation, double bar, double a, double b, double y,
                       bool is_one_operand) {
  const bool is_square = operation == kSquare || (operation == kMultiply && is_one_operand);
  if (is_square && a == 0 && std::isnan(bar)) return {0, 0};
  if (bar != 0 && IsKink(operation, a, b)) return {NAN, NAN};
  const Slopes slopes = Differentiate(operation, a, b, y);
  const bool selects = operation == kMaximum || operation == kMinimum;
  const bool is_cleared = operation == kDivide && std::isnan(bar);
  const bool has_first = slopes.first != 0 || !selects;
  const bool has_second = slopes.second != 0 || !(selects || is_cleared || is_one_operand);
  return {has_first ? bar / slopes.divisor * slopes.first : 0,
          has_second ? bar / slopes.divisor * slopes.second : 0};
}

}  // namespace mpiad::scalars
