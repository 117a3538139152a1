// XLA's buffers on an NVIDIA GPU, for the length of one custom call.
#pragma once

#include "cuda_driver.h"
#include "memory.h"

namespace mpiad {

// Every copy goes through a block of pinned memory.
// It runs on XLA's stream, behind the kernels that make the operands.
class CudaMemory final : public Memory {
 public:
  // Whether MPI can read and write device memory.
  static void SetLending(bool lends);

  // The driver is not touched until it is needed, so this cannot fail.
  explicit CudaMemory(CUstream_st* stream) : stream_(stream) {}
  CudaMemory(const CudaMemory&) = delete;
  CudaMemory& operator=(const CudaMemory&) = delete;
  ~CudaMemory() override;

  void Read(void* host, Span source) override;
  void Sample(char* host, Span source, std::size_t step) override;
  void Write(Span target, const void* host) override;
  void Copy(Span target, Span source) override;
  bool CanLend() override;
  void Finish() override;

 private:
  void Enter();
  // Part of the block that no copy on the stream uses.
  char* Reserve(std::size_t bytes);
  void Synchronize();

  CUstream_st* const stream_;
  bool has_entered_ = false;
  char* block_ = nullptr;
  std::size_t reserved_ = 0;
};

}  // namespace mpiad
