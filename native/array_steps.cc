#include "array_steps.h"

#include <algorithm>
#include <cstring>
#include <string>

#include "formulas.h"
#include "interrupts.h"
#include "packed.h"
#include "scalars.h"

namespace mpiad::arrays {
namespace {

constexpr Index kTile = 256;
constexpr Index kShort = 4;  // Fewer elements are not worth a vector loop.

// mpiad/runtime/requests.py packs it. A `PackedCollective` follows if the function takes one.
struct PreparedCall {
  Function function;
  Index sign;  // For the request. It is zero for a post that makes one.
  Packed packed;
};

[[gnu::noinline]] bool Exchange(const Index* words, const Surroundings& surroundings, void* data,
                                double* request) {
  const auto* call = reinterpret_cast<const PreparedCall*>(words);
  Packed packed = call->packed;
  // A wait would miss a Ctrl-C that came before it, at which its peer may have left.
  if (Interrupts() != surroundings.interrupts) {
    Runtime::Get().KeepError(std::string(packed.site) + ": interrupted.");
    return false;
  }
  packed.tape = surroundings.tape;
  packed.request = call->sign ? call->sign * static_cast<Index>(*request) : 0;
  packed.data = &data;
  const int result = [&] {
    switch (call->function) {
      case Function::kIsend:
        return mpiad_isend(&packed);
      case Function::kIrecv:
        return mpiad_irecv(&packed);
      case Function::kIcollective:
        return mpiad_icollective(&packed, reinterpret_cast<const PackedCollective*>(call + 1),
                                 nullptr);
      case Function::kWaitSend:
        return mpiad_wait_send(&packed);
      case Function::kWaitRecv:
        std::memset(data, 0, packed.bytes);  // For what a short message does not reach.
        return mpiad_wait_recv(&packed);
      case Function::kWaitCollective:
        return mpiad_wait_collective(&packed);
    }
    return -1;
  }();
  if (!call->sign) *request = result;
  return result >= 0;
}

// One operand of an inner loop.
struct Line {
  double* first;
  Index stride;
  double& operator[](Index n) const { return first[n * stride]; }
};

template <class Term>
double Sum(Index count, Term term) {
  constexpr Index kLanes = 16;
  double sum = 0;
  Index n = 0;
  if (count >= kLanes) {
    double lanes[kLanes] = {};
    for (; n + kLanes <= count; n += kLanes) {
#pragma omp simd
      for (Index lane = 0; lane < kLanes; ++lane) lanes[lane] += term(n + lane);
    }
    for (Index k = 0; k < 4; ++k) lanes[k] += lanes[k + 4] + (lanes[k + 8] + lanes[k + 12]);
    sum = (lanes[0] + lanes[2]) + (lanes[1] + lanes[3]);
  }
  for (; n < count; ++n) sum += term(n);
  return sum;
}

template <bool kAdds, class Term>
void Fill(Index count, double* target, Term term) {
#pragma omp simd
  for (Index n = 0; n < count; ++n) target[n] = kAdds ? target[n] + term(n) : term(n);
}

// The inner loop of a function of two operands, with vector loops for the usual strides.
template <bool kAdds, class Function>
void Combine(Index count, Line target, Line a, Line b, Function f) {
  const double *x = a.first, *y = b.first;
  const auto dense = [=](Index n) { return f(x[n], y[n]); };
  const auto strided = [=](Index n) { return f(a[n], b[n]); };
  if (count >= kShort && target.stride == 1 && ((a.stride | b.stride) & ~1) == 0) {
    const double u = *x, v = *y;
    if (a.stride && b.stride) return Fill<kAdds>(count, target.first, dense);
    if (a.stride) return Fill<kAdds>(count, target.first, [=](Index n) { return f(x[n], v); });
    if (b.stride) return Fill<kAdds>(count, target.first, [=](Index n) { return f(u, y[n]); });
    return Fill<kAdds>(count, target.first, [=](Index) { return f(u, v); });
  }
  if constexpr (kAdds) {
    if (target.stride == 0) {
      target[0] += a.stride == 1 && b.stride == 1 ? Sum(count, dense) : Sum(count, strided);
      return;
    }
  }
  for (Index n = 0; n < count; ++n) target[n] = kAdds ? target[n] + strided(n) : strided(n);
}

// The operations that have loops of their own. Their operation is a constant in `use`.
template <class Use>
void WithOperation(Row row, Use use) {
  using namespace scalars;
  switch (row) {
    case Row::kDivide:
      return use([] { return kDivide; });
    case Row::kSquare:
      return use([] { return kSquare; });
    case Row::kSqrt:
      return use([] { return kSqrt; });
    case Row::kAbsolute:
      return use([] { return kAbsolute; });
    case Row::kMaximum:
      return use([] { return kMaximum; });
    case Row::kMinimum:
      return use([] { return kMinimum; });
    default:
      return use([row] { return static_cast<Operation>(row); });
  }
}

class Step {
 public:
  Step(const Index* words, const Surroundings& surroundings)
      : lengths_(words + 1), surroundings_(surroundings) {
    std::memcpy(&head_, words, sizeof(Head));
    end_ = Operand(head_.operands);
  }

  // Returns the next step, or null if this one has failed.
  const Index* Take() {
    switch (head_.kernel) {
      case Kernel::kMap:
        Map();
        break;
      case Kernel::kWhere:
        InTiles<3>([](Index count, double* result, const double* const* x) {
          Fill<false>(count, result, [x](Index n) {
            const double chosen = x[1][n], other = x[2][n];
            return x[0][n] != 0 ? chosen : other;
          });
        });
        break;
      case Kernel::kWatchful:
      case Kernel::kPinned:
        Share();
        break;
      case Kernel::kPick:
        Pick();
        break;
      case Kernel::kFlat:
      case Kernel::kFlatWatchful:
      case Kernel::kFlatPinned:
        Flat();
        break;
      case Kernel::kMessage:
        const Index* call = surroundings_.calls + *end_++;
        if (!Exchange(call, surroundings_, FirstLine(0).first, FirstLine(1).first)) return nullptr;
    }
    return end_;
  }

 private:
  const Index* Operand(int number) const {
    return lengths_ + head_.axes + number * (2 + head_.axes);
  }

  Line FirstLine(int number) const {
    const Index* words = Operand(number);
    return {surroundings_.bases[words[0]] + words[1], words[1 + head_.axes]};
  }

  // Calls `visit(count, lines)` for each run of the inner loop.
  template <int kOperands, class Visit>
  void EachLine(Visit visit) const {
    const int inner = head_.axes - 1;
    Line lines[kOperands];
    for (int k = 0; k < kOperands; ++k) lines[k] = FirstLine(k);
    Index places[kAxes] = {};
    for (int axis = 0; axis >= 0;) {
      visit(lengths_[inner], lines);
      for (axis = inner - 1; axis >= 0; --axis) {
        const bool goes_on = ++places[axis] < lengths_[axis];
        const Index steps = goes_on ? 1 : 1 - lengths_[axis];
        for (int k = 0; k < kOperands; ++k) lines[k].first += steps * Operand(k)[2 + axis];
        if (goes_on) break;
        places[axis] = 0;
      }
    }
  }

  template <bool kAdds, class Function>
  void MapBy(Function f) const {
    EachLine<3>([f](Index count, const Line* x) { Combine<kAdds>(count, x[0], x[1], x[2], f); });
  }

  template <class Function>
  void MapOrAdd(Function f) const {
    head_.adds ? MapBy<true>(f) : MapBy<false>(f);
  }

  void Map() const {
    using D = double;
    switch (head_.operation) {
      case Row::kGiven:
        return MapOrAdd([](D a, D) { return a; });
      case Row::kNegative:
        return MapOrAdd([](D a, D) { return -a; });
      case Row::kMultiply:
        return MapOrAdd([](D a, D b) { return a * b; });
      case Row::kDivide:
        return MapOrAdd([](D a, D b) { return a / b; });
      case Row::kAdd:
        return MapBy<false>([](D a, D b) { return a + b; });
      case Row::kSubtract:
        return MapBy<false>([](D a, D b) { return a - b; });
      case Row::kLess:
        return MapBy<false>([](D a, D b) { return a < b ? 1.0 : 0.0; });
      case Row::kLessEqual:
        return MapBy<false>([](D a, D b) { return a <= b ? 1.0 : 0.0; });
      case Row::kEqual:
        return MapBy<false>([](D a, D b) { return a == b ? 1.0 : 0.0; });
      case Row::kNotEqual:
        return MapBy<false>([](D a, D b) { return a != b ? 1.0 : 0.0; });
      default:
        WithOperation(head_.operation, [this](auto operation) {
          MapBy<false>([=](D a, D b) { return scalars::Evaluate(operation(), a, b); });
        });
    }
  }

  // Runs `compute(count, result, operands)` on dense copies, whatever the strides are.
  template <int kSources, class Compute>
  void InTiles(Compute compute) const {
    const auto same = [](double a, double) { return a; };
    EachLine<1 + kSources>([&](Index length, const Line* lines) {
      alignas(64) double tiles[1 + kSources][kTile];
      for (Index start = 0; start < length; start += kTile) {
        const Index count = std::min(kTile, length - start);
        const double* sources[kSources];
        for (int k = 0; k < kSources; ++k) {
          const Line source{&lines[1 + k][start], lines[1 + k].stride};
          const bool is_dense = source.stride == 1 || count == 1;
          if (!is_dense) Combine<false>(count, {tiles[1 + k], 1}, source, source, same);
          sources[k] = is_dense ? source.first : tiles[1 + k];
        }
        compute(count, tiles[0], sources);
        const Line target{&lines[0][start], lines[0].stride}, result{tiles[0], 1};
        head_.adds ? Combine<true>(count, target, result, result, same)
                   : Combine<false>(count, target, result, result, same);
      }
    });
  }

  void Share() const {
    InTiles<4>([this](Index count, double* result, const double* const* x) {
      const double *bar = x[0], *a = x[1], *b = x[2], *y = x[3];
      const auto fill = [&](auto shares) {
        if (head_.is_of_second)
          return Fill<false>(count, result, [=](Index n) { return shares(n).second; });
        Fill<false>(count, result, [=](Index n) { return shares(n).first; });
      };
      if (head_.kernel == Kernel::kPinned) {
        const auto operation = static_cast<scalars::Operation>(head_.operation);
        return fill([=](Index n) { return scalars::Pinned(operation, bar[n], a[n], b[n], y[n]); });
      }
      WithOperation(head_.operation, [&](auto operation) {
        fill([=](Index n) {
          return scalars::Watchful(operation(), bar[n], a[n], b[n], y[n], false);
        });
      });
    });
  }

  void Pick() {
    const Line target = FirstLine(0), source = FirstLine(1);
    const Index to = *end_++, from = *end_++;
    const std::int32_t* table = surroundings_.table;
    const auto each = [count = lengths_[0], adds = head_.adds](auto element, auto x) {
      if (adds) {
        for (Index n = 0; n < count; ++n) element(n) += x(n);
      } else {
        for (Index n = 0; n < count; ++n) element(n) = x(n);
      }
    };
    const auto at = [table](Line line, Index start) {
      return [=](Index n) -> double& { return line.first[table[start + n]]; };
    };
    const auto along = [](Line line) { return [=](Index n) -> double& { return line[n]; }; };
    if (to >= 0 && from >= 0) return each(at(target, to), at(source, from));
    if (to >= 0) return each(at(target, to), along(source));
    from >= 0 ? each(along(target), at(source, from)) : each(along(target), along(source));
  }

  void Flat() {
    const auto* code = reinterpret_cast<const scalars::Instruction*>(surroundings_.table + *end_++);
    double* target = FirstLine(0).first;
    if (head_.kernel == Kernel::kFlat) return mpiad_scalars_forward(code, lengths_[0], target);
    std::uint8_t* marks = surroundings_.marks + *end_++;
    const double* values = FirstLine(1).first;
    if (head_.kernel == Kernel::kFlatPinned)
      return mpiad_scalars_reverse(code, lengths_[0], values, target);
    mpiad_scalars_reverse_watchfully(code, lengths_[0], values, target, marks);
  }

  Head head_;
  const Index *lengths_, *end_;
  const Surroundings& surroundings_;
};

[[gnu::flatten]] bool RunAll(const std::vector<Index>& steps, const Surroundings& surroundings) {
  for (const Index *at = steps.data(), *end = at + steps.size(); at != end;) {
    if (!(at = Step(at, surroundings).Take())) return false;
  }
  return true;
}

#if defined(__x86_64__)
[[gnu::flatten, gnu::target("avx2")]] bool RunWide(const std::vector<Index>& steps,
                                                   const Surroundings& surroundings) {
  return RunAll(steps, surroundings);
}
#endif

}  // namespace

bool Run(const std::vector<Index>& steps, const Surroundings& surroundings) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2")) return RunWide(steps, surroundings);
#endif
  return RunAll(steps, surroundings);
}

}  // namespace mpiad::arrays
