// From the rows of an array tape to the steps of its two sweeps.
//
// The first buffers are the caller's: the constants, which begin with a zero, then the inputs,
// which are only read, and the outputs. The others are placed here. One that the backward sweep
// reads is either *kept*, and each later write to it is undone on the way back, or else the views
// that are read are *saved*. The choice that moves fewer elements is taken. All else is in
// *scratch* memory, which is used again as soon as possible, and so stays in the processor's cache.
// A cotangent has the layout of its buffer.

#include <algorithm>
#include <cstring>
#include <memory>
#include <new>
#include <vector>

#include "array_appending.h"
#include "array_rows.h"
#include "array_steps.h"
#include "interrupts.h"

namespace mpiad::arrays {
namespace {

// A vector that is indexed by signed numbers.
template <class T>
struct List : std::vector<T> {
  explicit List(Index count = 0) : std::vector<T>(static_cast<std::size_t>(count)) {}
  T& operator[](Index n) { return this->data()[n]; }
  const T& operator[](Index n) const { return this->data()[n]; }
  Index Count() const { return static_cast<Index>(this->size()); }
};

// What is known of one row. The first three have a bit for each view.
struct Facts {
  const Index* words;
  int moving = 0;  // Whether its buffer can have a derivative, just before the row.
  int pulled = 0;  // Whether it gets a share of the result's cotangent.
  int read = 0;    // Whether the backward sweep reads it.
  bool is_reached = false;
  Index saved[kMostViews] = {-1, -1, -1, -1};  // Where a copy is, in the kept memory.
};

struct Buffer {
  Index size = 0, first_row = -1, last_row = -1;
  Index first_read = -1;  // The first row whose shares read it.
  Index cost_of_saving = 0, cost_of_undoing = 0;
  Index marks = -1;  // Where they start, if it has the slots of a flat tape.
  bool is_moving = false, is_reached = false, is_kept = false;
  Index base = -1, offset = 0, bar_base = -1, bar_offset = 0;
};

// Hands out scratch memory. The piece that came back last goes out first.
class Scratch {
 public:
  Index Take(Index size) {
    std::vector<Index>& spare = Spare(size);
    if (spare.empty()) {
      // The odd line keeps long pieces out of each other's cache sets.
      const Index rounded = Index{1} << Rank(size), start = top_;
      top_ += size <= kLine ? kLine : rounded + kLine;
      return start;
    }
    const Index start = spare.back();
    spare.pop_back();
    return start;
  }
  void Give(Index start, Index size) { Spare(size).push_back(start); }
  Index Size() const { return top_; }

 private:
  static int Rank(Index size) {
    return 64 - __builtin_clzll(static_cast<unsigned long long>(std::max(size, kLine) - 1));
  }
  std::vector<Index>& Spare(Index size) { return spare_[Rank(size)]; }

  std::vector<Index> spare_[64];
  Index top_ = 0;
};

// mpiad/execute/arrays/tape.py has the same fields.
struct Request {
  const Index *rows, *sizes;
  const std::int32_t* table;
  const Index* calls;
  std::uint8_t* flags;  // For each of the caller's buffers, whether it is active or seeded.
  Index words, buffers, inputs, outputs, is_watchful;
  // The answers, in doubles. An input's flag then says whether the backward sweep needs it.
  Index kept, scratch;
};

struct Plan {
  std::vector<Index> forward, backward;
  std::vector<Index> again;  // It makes the writes again that the backward sweep undoes.
  List<std::uint8_t> marks;
  const std::int32_t* table;
  const Index* calls;
};

class Planner {
 public:
  Planner(Request& request, Plan& plan)
      : request_(request),
        plan_(plan),
        callers_(1 + request.inputs + request.outputs),
        buffers_(request.buffers),
        forward_(plan.forward),
        backward_(plan.backward),
        again_(plan.again) {
    for (Index n = 0; n < request.buffers; ++n) buffers_[n].size = request.sizes[n];
    for (Index n = 0; n < callers_; ++n) {
      Buffer& buffer = buffers_[n];
      (n <= request.inputs ? buffer.is_moving : buffer.is_reached) = request.flags[n];
      buffer.base = kCallers + n;
      buffer.bar_base = kCallers + callers_ + n;
    }
  }

  void Make() {
    FindWhatMoves();
    FindWhatIsRead();
    ChooseWhatIsKept();
    Keep(1);  // The first word says whether the writes have been undone.
    for (Index n = 0; n < facts_.Count(); ++n) Forward(n);
    request_.scratch = scratch_.Size();
    scratch_ = {};
    for (Index n = facts_.Count() - 1; n >= 0; --n) Backward(n);
    for (const Facts& facts : facts_) Swap(again_, facts);
    request_.scratch = std::max(request_.scratch, scratch_.Size());
    for (Index n = 1; n <= request_.inputs; ++n) request_.flags[n] = buffers_[n].first_read >= 0;
  }

 private:
  void FindWhatMoves() {
    for (const Index *at = request_.rows, *end = at + request_.words; at != end;) {
      const Parsed row(at);
      Facts facts{at};
      for (int k = 0; k < row.count; ++k) {
        Buffer& buffer = buffers_[row.views[k].base];
        if (buffer.first_row < 0) buffer.first_row = facts_.Count();
        buffer.last_row = facts_.Count();
        facts.moving |= buffer.is_moving << k;
      }
      Buffer& result = buffers_[row.views[0].base];
      result.is_moving |=
          row.IsMessage() ? row.operation == Row::kWait : facts.moving && !row.Compares();
      if (row.operation == Row::kFlatTape) {
        result.marks = plan_.marks.Count();
        plan_.marks.insert(plan_.marks.end(), static_cast<std::size_t>(result.size), 0);
      }
      facts_.push_back(facts);
      at += row.Words();
    }
  }

  void FindWhatIsRead() {
    for (Index n = facts_.Count() - 1; n >= 0; --n) {
      Facts& facts = facts_[n];
      const Parsed row(facts.words);
      facts.is_reached = buffers_[row.views[0].base].is_reached && facts.moving && !row.Compares();
      if (row.IsMessage()) {  // Its adjoint always runs, and reads the request.
        facts.read = row.operation == Row::kPost ? 1 : 2;
        facts.pulled = row.operation == Row::kPost ? facts.moving & 2 : 0;
      } else if (facts.is_reached) {
        facts.read = row.operation == Row::kFlatTape;
        facts.pulled = facts.moving & ~1;
      }
      for (int k = 1; k < row.count; ++k) {
        if (!(facts.pulled >> k & 1)) continue;
        buffers_[row.views[k].base].is_reached = true;
        facts.read |= row.Reads(k);
      }
      for (int k = 0; k < row.count; ++k) {
        if (!(facts.read >> k & 1)) continue;
        Buffer& buffer = buffers_[row.views[k].base];
        buffer.first_read = n;
        buffer.cost_of_saving += row.Distinct(row.views[k]) + kLine;
      }
    }
  }

  // Whether row `n` writes to a buffer that the shares of an earlier row read.
  bool OverwritesWhatIsRead(const Parsed& row, Index n) const {
    const Index first_read = buffers_[row.views[0].base].first_read;
    return row.Overwrites() && first_read >= 0 && n > first_read;
  }

  void ChooseWhatIsKept() {
    for (Index n = 0; n < facts_.Count(); ++n) {
      const Parsed row(facts_[n].words);
      Buffer& result = buffers_[row.views[0].base];
      if (!OverwritesWhatIsRead(row, n)) continue;
      result.cost_of_undoing += 3 * (row.Passes() + kLine);
      // Its positions may repeat, and then a swap would not undo it.
      if (row.operation == Row::kAddAt) result.cost_of_undoing += result.cost_of_saving;
    }
    for (Index n = 0; n < buffers_.Count(); ++n) {
      Buffer& buffer = buffers_[n];
      const bool is_cheaper = buffer.size + buffer.cost_of_undoing <= buffer.cost_of_saving;
      buffer.is_kept = n < callers_ || is_cheaper;
    }
  }

  Index Keep(Index size) {
    if (size > kLine) request_.kept = (request_.kept + kLine - 1) / kLine * kLine;
    return (request_.kept += size) - size;
  }

  View Value(const View& view) const {
    const Buffer& buffer = buffers_[view.base];
    return {buffer.base, buffer.offset + view.offset, view.positions, view.strides};
  }

  // The copy of a row's view, in the kept memory.
  static View Saved(const Parsed& row, const Facts& facts, int k) {
    Index size;
    View copy = row.Dense(row.views[k], &size);
    copy.base = kKept;
    copy.offset = facts.saved[k];
    return copy;
  }

  void Save(const Parsed& row, Facts& facts, int k) {
    facts.saved[k] = Keep(row.Distinct(row.views[k]));
    forward_.Copy(false, row, Saved(row, facts, k), Value(row.views[k]));
  }

  // Whether a step over the row visits each element of the view's buffer just once.
  bool Covers(const Parsed& row, const View& view) const {
    const Index size = buffers_[view.base].size;
    return view.positions < 0 && row.Passes() == size && row.Distinct(view) == size;
  }

  void Forward(Index n) {
    Facts& facts = facts_[n];
    const Parsed row(facts.words);
    Buffer& result = buffers_[row.views[0].base];
    if (result.base < 0) {
      result.base = result.is_kept ? kKept : kScratch;
      result.offset = result.is_kept ? Keep(result.size) : scratch_.Take(result.size);
    }
    if (result.is_kept && OverwritesWhatIsRead(row, n)) Save(row, facts, 0);
    Compute(row, result);
    for (int k = 0; k < row.count; ++k) {
      if (facts.read >> k & 1 && !buffers_[row.views[k].base].is_kept) Save(row, facts, k);
    }
    for (int k = 0; k < row.count; ++k) {
      Buffer& buffer = buffers_[row.views[k].base];
      if (buffer.last_row != n || buffer.base != kScratch) continue;
      scratch_.Give(buffer.offset, buffer.size);
      buffer.last_row = -1;
    }
  }

  void Compute(const Parsed& row, const Buffer& result) {
    const View y = Value(row.views[0]), b = Value(row.views[row.count - 1]);
    const View a = row.count > 1 ? Value(row.views[1]) : y;
    switch (row.operation) {
      case Row::kWhere:
        return forward_.Add({Kernel::kWhere, row.operation, false, false, 0, 0}, row,
                            {y, a, Value(row.views[2]), b});
      case Row::kSum:
      case Row::kContract: {
        const bool adds = !Covers(row, row.views[0]);
        if (adds) forward_.Clear(result.base, result.offset, result.size);
        return forward_.Map(row.count > 2 ? Row::kMultiply : Row::kGiven, adds, row, y, a, b);
      }
      case Row::kMirror:
      case Row::kWrite:
      case Row::kPick:
      case Row::kPut:
      case Row::kAddAt:
        return forward_.Copy(row.operation == Row::kAddAt, row, y, a);
      case Row::kFlatTape:
        forward_.Add({Kernel::kFlat, row.operation, false, false, 0, 0}, row, {y});
        return forward_.Words({y.positions});
      case Row::kPost:
        return forward_.Message(a, y, y.positions);
      case Row::kWait:
        return forward_.Message(y, a, y.positions);
      default:
        forward_.Map(row.operation, false, row, y, a, b);
    }
  }

  View Bar(const View& view) const {
    const Buffer& buffer = buffers_[view.base];
    return {buffer.bar_base, buffer.bar_offset + view.offset, view.positions, view.strides};
  }

  // Gives a view's buffer a cotangent if it has none yet. False if the row's step need not add.
  bool Prepare(const Parsed& row, const View& view) {
    Buffer& buffer = buffers_[view.base];
    if (buffer.bar_base >= 0) return true;
    buffer.bar_base = kScratch;
    buffer.bar_offset = scratch_.Take(buffer.size);
    if (Covers(row, view)) return false;
    backward_.Clear(kScratch, buffer.bar_offset, buffer.size);
    return true;
  }

  void Backward(Index n) {
    const Facts& facts = facts_[n];
    const Parsed row(facts.words);
    Buffer& result = buffers_[row.views[0].base];
    Swap(backward_, facts);
    if (row.IsMessage()) {
      Adjoint(row);
    } else if (facts.is_reached) {
      // The first operand comes last, since it may take over the cotangent's memory.
      for (int k = row.count - 1; k > 0; --k) {
        if (facts.pulled >> k & 1 && !(k == 1 && HandOver(row, n))) Pull(row, facts, k);
      }
      const View bar = Bar(row.views[0]);
      const bool replaces = row.operation == Row::kWrite || row.operation == Row::kPut;
      if (replaces && facts.moving & 1) backward_.Copy(false, row, bar, Steps::kZero);
      if (row.operation == Row::kFlatTape) {
        const Kernel kernel = request_.is_watchful ? Kernel::kFlatWatchful : Kernel::kFlatPinned;
        backward_.Add({kernel, row.operation, false, false, 0, 0}, row, {bar, Value(row.views[0])});
        backward_.Words({bar.positions, result.marks});
      }
    }
    if (result.first_row == n && result.bar_base == kScratch)
      scratch_.Give(result.bar_offset, result.size);
  }

  // If the row is a write that is undone, exchanges what it has written with what was there.
  void Swap(Steps& steps, const Facts& facts) {
    if (facts.saved[0] < 0) return;
    const Parsed row(facts.words);
    if (!row.Overwrites()) return;
    const View part = Value(row.views[0]), other = Saved(row, facts, 0);
    const View spare = {kScratch, scratch_.Take(row.Passes()), -1, other.strides};
    steps.Copy(false, row, spare, part);
    steps.Copy(false, row, part, other);
    steps.Copy(false, row, other, spare);
    scratch_.Give(spare.offset, row.Passes());
  }

  // The adjoint of a wait posts the cotangent of its data. That of a post waits for it.
  void Adjoint(const Parsed& row) {
    const bool is_post = row.operation == Row::kPost;
    const View &data = row.views[is_post], request = Value(row.views[!is_post]);
    const Index call = row.views[1].positions;
    Buffer& buffer = buffers_[data.base];
    if (buffer.bar_base < 0) {
      buffer.bar_base = kScratch;
      buffer.bar_offset = scratch_.Take(buffer.size);
      if (!is_post) backward_.Clear(kScratch, buffer.bar_offset, buffer.size);
    }
    backward_.Message(Bar(data), request, call);
  }

  // Lets the first operand of a sum have the result's cotangent as its own, if that can be.
  bool HandOver(const Parsed& row, Index n) {
    const View &y = row.views[0], &a = row.views[1];
    Buffer &result = buffers_[y.base], &operand = buffers_[a.base];
    const bool passes = row.operation == Row::kAdd || row.operation == Row::kSubtract;
    const bool is_alike = Covers(row, y) && Covers(row, a) && a.strides == y.strides;
    if (!passes || !is_alike || result.first_row != n || operand.bar_base >= 0) return false;
    std::swap(operand.bar_base, result.bar_base);
    operand.bar_offset = result.bar_offset;
    return true;
  }

  // Adds the share of view `k` to its cotangent.
  void Pull(const Parsed& row, const Facts& facts, int k) {
    const bool adds = Prepare(row, row.views[k]);
    const View bar = Bar(row.views[0]), target = Bar(row.views[k]), zero = Steps::kZero;
    // What the share does not read is stood for by the cotangent.
    const auto value = [&](int number) {
      if (!(row.Reads(k) >> number & 1)) return bar;
      return facts.saved[number] < 0 ? Value(row.views[number]) : Saved(row, facts, number);
    };
    Mark(row, row.views[k]);
    const Row operation = row.operation == Row::kContract ? Row::kMultiply : row.operation;
    const bool is_plain = operation == Row::kMultiply || (operation == Row::kDivide && k == 1);
    if (operation == Row::kWhere) {
      backward_.Add({Kernel::kWhere, operation, adds, false, 0, 0}, row,
                    {target, value(1), k == 2 ? bar : zero, k == 2 ? zero : bar});
    } else if (operation == Row::kNegative || operation == Row::kMirror ||
               (operation == Row::kSubtract && k == 2)) {
      backward_.Map(Row::kNegative, adds, row, target, bar, bar);
    } else if (!row.Reads(k)) {
      backward_.Copy(adds, row, target, bar);
    } else if (is_plain && request_.is_watchful) {
      backward_.Map(operation, adds, row, target, bar, value(3 - k));
    } else {
      const Kernel kernel = request_.is_watchful ? Kernel::kWatchful : Kernel::kPinned;
      backward_.Add({kernel, operation, adds, k == 2, 0, 0}, row,
                    {target, bar, value(1), value(row.count - 1), value(0)});
    }
  }

  // Notes that a cotangent reaches these slots of a flat tape. Only picks read such slots.
  void Mark(const Parsed& row, const View& view) {
    const Index start = buffers_[view.base].marks;
    for (Index n = 0; start >= 0 && n < row.lengths[0]; ++n)
      plan_.marks[start + request_.table[view.positions + n]] = true;
  }

  Request& request_;
  Plan& plan_;
  const Index callers_;
  List<Buffer> buffers_;
  List<Facts> facts_;
  Scratch scratch_;
  Steps forward_, backward_, again_;
};

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

// Null if there is not enough memory. The request's table and calls must outlive the plan.
void* mpiad_arrays_plan(void* given) {
  try {
    auto plan = std::make_unique<Plan>();
    auto& request = *static_cast<Request*>(given);
    plan->table = request.table;
    plan->calls = request.calls;
    Planner(request, *plan).Make();
    for (auto* steps : {&plan->forward, &plan->backward, &plan->again}) steps->shrink_to_fit();
    return plan.release();
  } catch (const std::bad_alloc&) {
    return nullptr;
  }
}

void mpiad_arrays_free(void* plan) { delete static_cast<Plan*>(plan); }

// Each of the holders has the address of a base's elements, `field` bytes from its own. They are
// replaced by those addresses. The kept and the scratch memory have a spare line, to be aligned.
// Returns zero if a message has failed.
int mpiad_arrays_run(void* given, int is_backward, int tape, char** holders, int count, int field) {
  for (int n = 0; n < count; ++n) {
    std::memcpy(holders + n, holders[n] + field, sizeof(char*));
    if (n < kCallers) holders[n] += -reinterpret_cast<std::uintptr_t>(holders[n]) % (8 * kLine);
  }
  auto& plan = *static_cast<Plan*>(given);
  const Surroundings surroundings{reinterpret_cast<double* const*>(holders),
                                  plan.table,
                                  plan.marks.data(),
                                  plan.calls,
                                  tape,
                                  Interrupts()};
  // This is one call with the sweep, since Python may be interrupted between any two.
  double& is_undone = *surroundings.bases[kKept];
  if (is_backward && is_undone != 0) Run(plan.again, surroundings);
  is_undone = is_backward;
  return Run(is_backward ? plan.backward : plan.forward, surroundings);
}
}
#pragma GCC visibility pop

}  // namespace mpiad::arrays
