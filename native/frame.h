// A custom call's operands, results and attributes, as mpiad/runtime/lowering.py lays them out.
//
// Operands and results are those of the primitives in mpiad/rules/, less the operands that only
// give a shape. The ordering token follows each list.
#pragma once

#include <cstdint>
#include <cstring>
#include <string_view>
#include <vector>

#include "runtime.h"
#include "xla/ffi/api/ffi.h"

namespace mpiad {

namespace ffi = xla::ffi;

inline std::size_t Size(std::int64_t field) { return static_cast<std::size_t>(field); }

// XLA's checked access to a buffer takes longer than all else that is done with a small one.
struct Arguments : ffi::RemainingArgs {
  XLA_FFI_Buffer* operator[](std::size_t n) const {
    return static_cast<XLA_FFI_Buffer*>(args()->args[offset() + n]);
  }
};

struct Returns : ffi::RemainingRets {
  XLA_FFI_Buffer* operator[](std::size_t n) const {
    return static_cast<XLA_FFI_Buffer*>(rets()->rets[offset() + n]);
  }
};

// One invocation of a custom call, or one step of a fused one.
class Frame {
 public:
  // The attribute `steps` has the fields of each step, and `operands` an entry for each operand.
  Frame(Memory& device, ffi::RemainingArgs args, ffi::RemainingRets rets, ffi::Dictionary attrs)
      : memory(device), args_{args}, rets_{rets}, attrs_(attrs) {
    Enter(0);
  }

  Span Operand(std::size_t n) const { return SpanOf(Buffer(args_, Entry(n) - kPassed)); }
  Span Result(std::size_t n) const { return SpanOf(ResultBuffer(n)); }
  std::string_view Text(const char* name) const {
    return Checked(attrs_.get<std::string_view>(name));
  }

  std::int32_t Integer(std::size_t index) const {
    const std::int64_t entry = Entry(index);
    std::int32_t value = Int(entry);
    if (entry >= kPassed)
      memory.Read(&value, {Buffer(args_, entry - kPassed).untyped_data(), sizeof value});
    return value;
  }

  void SetInteger(std::size_t index, std::int32_t value) const {
    memory.Write({ResultBuffer(index).untyped_data(), sizeof value}, &value);
  }

  std::vector<Span> Operands(std::size_t first) const {
    std::vector<Span> spans;
    for (std::size_t index = first; index < operands_.size(); ++index)
      spans.push_back(Operand(index));
    return spans;
  }

  // All but the token.
  std::vector<Span> Results() const {
    std::vector<Span> spans;
    for (std::size_t index = 0; index + 1 < rets_.size(); ++index) spans.push_back(Result(index));
    return spans;
  }

  Collective::Counts Counts(const char* name) const {
    Collective::Counts counts;
    for (const std::int64_t count : Numbers(name)) counts.Add(Size(count));
    return counts;
  }

  std::size_t Steps() const { return steps_.size() / kFields; }

  Frame Step(std::size_t number) const {
    Frame step = *this;
    step.Enter(number);
    return step;
  }

  std::string_view Site() const {
    return sites_.substr(Size(fields.site_start), Size(fields.site_length));
  }
  Call GetCall() const {
    return {Site(), Int(fields.comm), Int(fields.datatype), Integer(0), fields.adjoint != 0};
  }

  Memory& memory;
  Fields fields;

 private:
  static constexpr std::size_t kFields = sizeof(Fields) / sizeof(std::int64_t);

  void Enter(std::size_t step) {
    if (step >= Steps()) throw Error("malformed custom call: it has no such step.");
    std::memcpy(&fields, steps_.begin() + step * kFields, sizeof fields);
  }

  ffi::Span<const std::int64_t> Numbers(const char* name) const {
    return Checked(attrs_.get<ffi::Span<const std::int64_t>>(name));
  }

  std::int64_t Entry(std::size_t n) const {
    if (Size(fields.operand) + n >= operands_.size())
      throw Error("malformed custom call: it has too few operands.");
    return operands_[Size(fields.operand) + n];
  }

  ffi::AnyBuffer ResultBuffer(std::size_t n) const {
    return Buffer(rets_, fields.result + std::int64_t(n));
  }

  template <class Buffers>
  static ffi::AnyBuffer Buffer(const Buffers& buffers, std::int64_t place) {
    if (Size(place) >= buffers.size()) throw Error("malformed custom call: it has no such buffer.");
    return ffi::AnyBuffer(buffers[Size(place)]);
  }

  static Span SpanOf(ffi::AnyBuffer buffer) { return {buffer.untyped_data(), buffer.size_bytes()}; }

  template <class T>
  static T Checked(ffi::ErrorOr<T> value) {
    if (value.has_error()) throw Error("malformed custom call: " + value.error().message());
    return *value;
  }

  Arguments args_;
  Returns rets_;
  ffi::Dictionary attrs_;
  ffi::Span<const std::int64_t> steps_ = Numbers("steps"), operands_ = Numbers("operands");
  std::string_view sites_ = Text("sites");
};

}  // namespace mpiad
