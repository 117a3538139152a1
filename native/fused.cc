// One loop over arrays that does many elementwise operations.
// mpiad/execute/interpreter/fused/assembly.py writes it.
//
// The elements are taken a tile at a time, and each step runs over the whole tile. So intermediate
// results stay in the first-level cache, and the cost of choosing a step is spread over many
// elements. Every operation rounds as NumPy's does: none is contracted with another.

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

#include "abi.h"

namespace {

using namespace mpiad::loops;

using Index = std::int64_t;

constexpr int kAxes = 6, kRow = kAxes - 2, kColumn = kAxes - 1;
constexpr Index kLine = 8;    // Doubles in a cache line.
constexpr Index kNarrow = 8;  // Rows shorter than this are moved a column at a time.

// NumPy takes any byte but zero for true.
struct Flag {
  std::uint8_t byte;
  explicit operator double() const { return byte != 0; }
};

// A strided part of an array. All is counted in elements.
struct Window {
  Index array;
  Type type;
  Index size, offset, strides[kAxes];
};

// `first` to `third` are registers. A step that touches memory has a window,
// and may have a second window that holds positions in the first.
struct Step {
  Operation operation;
  Index result, first, second, third, window, positions;
};

// In memory, this header is followed by its windows and its steps.
// The first `invariant` steps give the same results for every tile.
struct Program {
  Index lengths[kAxes], tile_rows, tile_columns, registers, windows, steps, invariant;
};

const Window* WindowsOf(const Program& program) {
  return reinterpret_cast<const Window*>(&program + 1);
}
const Step* StepsOf(const Program& program) {
  return reinterpret_cast<const Step*>(WindowsOf(program) + program.windows);
}

class Loop {
 public:
  Loop(const Program& program, char* const* arrays)
      : program_(program),
        windows_(WindowsOf(program)),
        steps_(StepsOf(program)),
        arrays_(arrays),
        // An odd number of lines keeps the registers out of each other's cache sets.
        pitch_(((program.tile_rows * program.tile_columns + kLine - 1) / kLine | 1) * kLine) {
    thread_local std::vector<double> memory;
    thread_local std::vector<const double*> values;
    thread_local std::vector<Index> offsets;
    memory_ = Reserve(memory, (program.registers + 1) * pitch_);
    memory_ += kLine - static_cast<Index>(reinterpret_cast<std::uintptr_t>(memory_) /
                                          sizeof(double) % kLine);
    values_ = Reserve(values, program.registers + 1);
    offsets_ = Reserve(offsets, program.windows);
  }

  // False if a position lies outside its array.
  bool Run() {
    const Index* lengths = program_.lengths;
    Index planes = 1, first = 0;
    for (int axis = 0; axis < kRow; ++axis) planes *= lengths[axis];
    for (Index plane = 0; plane < planes; ++plane) {
      Enter(plane);
      for (row_ = 0; row_ < lengths[kRow]; row_ += program_.tile_rows) {
        rows_ = std::min(program_.tile_rows, lengths[kRow] - row_);
        for (column_ = 0; column_ < lengths[kColumn]; column_ += program_.tile_columns) {
          columns_ = std::min(program_.tile_columns, lengths[kColumn] - column_);
          count_ = rows_ * columns_;
          for (Index number = first; number < program_.steps; ++number) Take(steps_[number]);
          first = program_.invariant;
        }
      }
    }
    return is_inside_;
  }

 private:
  template <class T>
  static T* Reserve(std::vector<T>& vector, Index count) {
    if (vector.size() < static_cast<std::size_t>(count))
      vector.resize(static_cast<std::size_t>(count));
    return vector.data();
  }

  void Enter(Index plane) {
    for (Index n = 0; n < program_.windows; ++n) offsets_[n] = windows_[n].offset;
    for (int axis = kRow - 1; axis >= 0 && plane; plane /= program_.lengths[axis--]) {
      const Index place = plane % program_.lengths[axis];
      for (Index n = 0; n < program_.windows; ++n) offsets_[n] += place * windows_[n].strides[axis];
    }
  }

  void Take(const Step& step) {
    constexpr double kNan = std::numeric_limits<double>::quiet_NaN();
    using D = double;
    switch (step.operation) {
      case kLoad:
        return Load(step);
      case kGather:
        return Gather(step);
      case kConstant:
        return static_cast<void>(std::fill_n(Result(step), count_, static_cast<D>(step.positions)));
      case kStore:
        return Store(step);
      case kIncrease:
        return Accumulate(step, [](D total, D x) { return total + x; });
      case kDecrease:
        return Accumulate(step, [](D total, D x) { return total - x; });
      case kScatter:
        return Scatter(step);
      case kAdd:
        return Map(step, [](D a, D b, D) { return a + b; });
      case kSubtract:
        return Map(step, [](D a, D b, D) { return a - b; });
      case kMultiply:
        return Map(step, [](D a, D b, D) { return a * b; });
      case kDivide:
        return Map(step, [](D a, D b, D) { return a / b; });
      case kMaximum:
        return Map(step, [](D a, D b, D) { return (a > b) | (a != a) ? a : b; });
      case kMinimum:
        return Map(step, [](D a, D b, D) { return (a < b) | (a != a) ? a : b; });
      case kNegative:
        return Map(step, [](D a, D, D) { return -a; });
      case kAbsolute:
        return Map(step, [](D a, D, D) { return std::fabs(a); });
      case kSqrt:
        return Map(step, [](D a, D, D) { return std::sqrt(a); });
      case kSingle:
        return Map(step, [](D a, D, D) { return static_cast<D>(static_cast<float>(a)); });
      case kLess:
        return Map(step, [](D a, D b, D) { return a < b ? 1.0 : 0.0; });
      case kLessEqual:
        return Map(step, [](D a, D b, D) { return a <= b ? 1.0 : 0.0; });
      case kEqual:
        return Map(step, [](D a, D b, D) { return a == b ? 1.0 : 0.0; });
      case kNotEqual:
        return Map(step, [](D a, D b, D) { return a != b ? 1.0 : 0.0; });
      case kWhere:
        return Map(step, [](D condition, D a, D b) { return condition != 0 ? a : b; });
      case kAddProduct:
        return Map(step, [](D total, D a, D b) { return total + a * b; });
      case kSubtractProduct:
        return Map(step, [](D total, D a, D b) { return total - a * b; });
      // The rest are parts of slopes, and mpiad/execute/interpreter/slopes.py has their reasons.
      case kSigned:
        return Map(step, [](D bar, D a, D) { return a >= 0 ? bar : -bar; });
      case kShare:
        return Map(step, [](D bar, D a, D b) { return a < b ? 0 : bar * (a > b ? 1 : 0.5); });
      case kAlarmed:
        return Map(step, [](D bar, D a, D b) { return (a == b) & (bar != 0) ? kNan : bar; });
      case kCleared:
        return Map(step, [](D bar, D a, D) { return (a == 0) & (bar != bar) ? 0 : bar; });
      case kGuarded:
        return Map(step, [](D part, D bar, D) { return (bar == 0) & (part != part) ? 0 : part; });
    }
  }

  double* Result(const Step& step) {
    double* own = memory_ + step.result * pitch_;
    values_[step.result] = own;
    return own;
  }

  // The result may be in the register of an operand.
  // A step with fewer than three operands repeats its first.
  template <class Function>
  void Map(const Step& step, Function function) {
    const double *a = values_[step.first], *b = values_[step.second], *c = values_[step.third];
    double* result = Result(step);
    const Index count = count_;
#pragma omp simd
    for (Index n = 0; n < count; ++n) result[n] = function(a[n], b[n], c[n]);
  }

  template <class T>
  T* Corner(Index window) const {
    const Window& w = windows_[window];
    const Index offset = offsets_[window] + row_ * w.strides[kRow] + column_ * w.strides[kColumn];
    return reinterpret_cast<T*>(arrays_[w.array]) + offset;
  }

  bool IsDense(const Window& w) const {
    return w.strides[kColumn] == 1 && (rows_ == 1 || w.strides[kRow] == columns_);
  }

  // Calls `visit(element, n)` for the window's element at each place `n` of the tile.
  template <class T, class Visit>
  void Each(Index window, Visit visit) const {
    T* corner = Corner<T>(window);
    const Window& w = windows_[window];
    const Index down = w.strides[kRow], across = w.strides[kColumn];
    const Index rows = IsDense(w) ? 1 : rows_, columns = IsDense(w) ? count_ : columns_;
    if (columns == 2 && down == 1 && across == 0) {
      for (Index i = 0; i < rows; ++i) visit(corner[i], 2 * i), visit(corner[i], 2 * i + 1);
      return;
    }
    if (columns < kNarrow) {
      for (Index j = 0; j < columns; ++j) {
        for (Index i = 0; i < rows; ++i) visit(corner[i * down + j * across], i * columns + j);
      }
      return;
    }
    for (Index i = 0; i < rows; ++i) {
      T* row = corner + i * down;
      if (across == 1) {
#pragma omp simd
        for (Index j = 0; j < columns; ++j) visit(row[j], i * columns + j);
      } else if (across == 2) {  // One of two interleaved fields, or a part of complex numbers.
#pragma omp simd
        for (Index j = 0; j < columns; ++j) visit(row[2 * j], i * columns + j);
      } else {
        for (Index j = 0; j < columns; ++j) visit(row[j * across], i * columns + j);
      }
    }
  }

  template <class T>
  void LoadFrom(const Step& step) {
    double* result = Result(step);
    const Window& w = windows_[step.window];
    if (w.strides[kColumn] == 0 && columns_ >= kNarrow) {
      const T* corner = Corner<T>(step.window);
      for (Index i = 0; i < rows_; ++i) {
        std::fill_n(result + i * columns_, columns_,
                    static_cast<double>(corner[i * w.strides[kRow]]));
      }
    } else {
      Each<T>(step.window,
              [result](T element, Index n) { result[n] = static_cast<double>(element); });
    }
  }

  void Load(const Step& step) {
    switch (windows_[step.window].type) {
      case kDouble:
        if (!IsDense(windows_[step.window])) return LoadFrom<double>(step);
        values_[step.result] = Corner<double>(step.window);
        return;
      case kFloat:
        return LoadFrom<float>(step);
      case kInt64:
        return LoadFrom<std::int64_t>(step);
      case kInt32:
        return LoadFrom<std::int32_t>(step);
      case kBool:
        return LoadFrom<Flag>(step);
    }
  }

  template <class T>
  void StoreAs(const Step& step) {
    const double* x = values_[step.first];
    Each<T>(step.window, [x](T& element, Index n) { element = static_cast<T>(x[n]); });
  }

  void Store(const Step& step) {
    const Type type = windows_[step.window].type;
    type == kDouble  ? StoreAs<double>(step)
    : type == kFloat ? StoreAs<float>(step)
                     : StoreAs<std::uint8_t>(step);
  }

  static double Sum(const double* x, Index count) {
    constexpr Index kLanes = 16;
    double lanes[kLanes] = {}, sum = 0;
    Index n = 0;
    if (count >= kLanes) {
      for (; n + kLanes <= count; n += kLanes) {
#pragma omp simd
        for (Index lane = 0; lane < kLanes; ++lane) lanes[lane] += x[n + lane];
      }
      for (Index k = 0; k < 4; ++k)
        sum += (lanes[k] + lanes[k + 4]) + (lanes[k + 8] + lanes[k + 12]);
    }
    for (; n < count; ++n) sum += x[n];
    return sum;
  }

  // A stride of zero makes this a sum along that axis.
  template <class Combine>
  void Accumulate(const Step& step, Combine combine) {
    const double* x = values_[step.first];
    const Window& w = windows_[step.window];
    double* corner = Corner<double>(step.window);
    if (w.strides[kColumn] == 0 && (rows_ == 1 || w.strides[kRow] == 0)) {
      *corner = combine(*corner, Sum(x, count_));
    } else if (w.strides[kColumn] == 0 && columns_ >= kNarrow) {
      for (Index i = 0; i < rows_; ++i) {
        double& total = corner[i * w.strides[kRow]];
        total = combine(total, Sum(x + i * columns_, columns_));
      }
    } else {
      Each<double>(step.window,
                   [x, combine](double& total, Index n) { total = combine(total, x[n]); });
    }
  }

  // As `Each`, for the elements at the step's positions.
  // The positions are dense, and count from the end if negative.
  template <class Visit>
  void EachAt(const Step& step, Visit visit) {
    const Index *positions = Corner<Index>(step.positions), size = windows_[step.window].size,
                count = count_;
    double* array = reinterpret_cast<double*>(arrays_[windows_[step.window].array]);
    Index signs = 0;  // It is negative if any position is, or lies beyond the end.
#pragma omp simd reduction(| : signs)
    for (Index n = 0; n < count; ++n) signs |= positions[n] | (size - 1 - positions[n]);
    if (signs >= 0) {
#pragma GCC unroll 8
      for (Index n = 0; n < count; ++n) visit(array[positions[n]], n);
      return;
    }
    for (Index n = 0; n < count; ++n) {
      if (const Index at = positions[n]; at >= -size && at < size) {
        visit(array[at < 0 ? at + size : at], n);
      } else {
        is_inside_ = false;
      }
    }
  }

  void Gather(const Step& step) {
    EachAt(step, [result = Result(step)](double element, Index n) { result[n] = element; });
  }

  void Scatter(const Step& step) {
    EachAt(step, [x = values_[step.first]](double& total, Index n) { total += x[n]; });
  }

  const Program& program_;
  const Window* windows_;
  const Step* steps_;
  char* const* arrays_;
  Index pitch_;
  double* memory_;
  const double**
      values_;      // Where each register's tile is: in its own memory, or still in an array.
  Index* offsets_;  // Of each window in this plane.
  Index row_ = 0, column_ = 0, rows_ = 0, columns_ = 0, count_ = 0;
  bool is_inside_ = true;
};

[[gnu::flatten]] bool Run(const Program& program, char* const* arrays) {
  return Loop(program, arrays).Run();
}

#if defined(__x86_64__)
[[gnu::flatten, gnu::target("avx2")]] bool RunWide(const Program& program, char* const* arrays) {
  return Loop(program, arrays).Run();
}

[[gnu::flatten, gnu::target("avx512dq")]] bool RunWidest(const Program& program,
                                                         char* const* arrays) {
  return Loop(program, arrays).Run();
}

// Or takes roots. Other loops wait for memory, and the widest vectors make them slower.
bool Divides(const Program& program) {
  const Step* steps = StepsOf(program);
  return std::any_of(steps, steps + program.steps, [](const Step& step) {
    return step.operation == kDivide || step.operation == kSqrt;
  });
}
#endif

}  // namespace

// Each of the `count` holders has the address of an array's elements, `field` bytes from its own.
extern "C" __attribute__((visibility("default"))) int mpiad_fused(const void* words,
                                                                  char* const* holders, int count,
                                                                  int field) {
  const auto* program = static_cast<const Program*>(words);
  thread_local std::vector<char*> arrays;
  arrays.clear();
  for (int n = 0; n < count; ++n)
    arrays.push_back(*reinterpret_cast<char* const*>(holders[n] + field));
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx512dq") && Divides(*program))
    return RunWidest(*program, arrays.data());
  if (__builtin_cpu_supports("avx2")) return RunWide(*program, arrays.data());
#endif
  return Run(*program, arrays.data());
}
