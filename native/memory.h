// Where XLA's buffers live.
// The runtime reaches them only through this interface, so it serves any device.
#pragma once

#include <cstddef>
#include <cstring>

namespace mpiad {

// An operand or a result of a custom call.
struct Span {
  void* data;
  std::size_t bytes;

  Span From(std::size_t offset) const {
    return {static_cast<char*>(data) + offset, bytes - offset};
  }
  Span First(std::size_t count) const { return {data, count}; }
};

// When a method returns, the host memory that it was given may be read or reused.
class Memory {
 public:
  virtual ~Memory() = default;
  virtual void Read(void* host, Span source) = 0;
  // Reads the first byte and every `step`th after it, which are few.
  virtual void Sample(char* host, Span source, std::size_t step) = 0;
  virtual void Write(Span target, const void* host) = 0;
  virtual void Copy(Span target, Span source) = 0;
  // Whether MPI may be given these addresses until the custom call returns.
  virtual bool CanLend() = 0;
  // Ends a custom call that has succeeded.
  virtual void Finish() {}
};

class HostMemory final : public Memory {
 public:
  void Read(void* host, Span source) override { Move(host, source.data, source.bytes); }
  void Sample(char* host, Span source, std::size_t step) override {
    for (std::size_t at = 0; at < source.bytes; at += step)
      *host++ = static_cast<const char*>(source.data)[at];
  }
  void Write(Span target, const void* host) override { Move(target.data, host, target.bytes); }
  void Copy(Span target, Span source) override { Move(target.data, source.data, target.bytes); }
  bool CanLend() override { return true; }

 private:
  // Empty buffers may be null, which memmove does not allow.
  static void Move(void* to, const void* from, std::size_t bytes) {
    if (bytes && to != from) std::memmove(to, from, bytes);
  }
};

}  // namespace mpiad
