#include "cuda_memory.h"

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <mutex>
#include <string>
#include <vector>

#include "binding.h"

namespace mpiad {
namespace {

// Larger copies go in parts, so that the pinned memory does not grow with the messages.
constexpr std::size_t kBlockBytes = 4 << 20;

using Result = int;

class Driver {
 public:
  static const Driver& Get() {
    static const Driver driver;
    return driver;
  }

 private:
  static void* Open() {
    if (void* const library = dlopen("libcuda.so.1", RTLD_NOW)) return library;
    throw Error(std::string("NVIDIA's driver cannot be loaded: ") + dlerror());
  }

  void* Find(const char* symbol) const {
    if (void* const function = dlsym(library_, symbol)) return function;
    throw Error(std::string("NVIDIA's driver has no ") + symbol + ". Install a newer one.");
  }

  void* const library_ = Open();

 public:
#define MPIAD_MEMBER(symbol, ...) \
  Result (*const symbol)(__VA_ARGS__) = reinterpret_cast<Result (*)(__VA_ARGS__)>(Find(#symbol));
  MPIAD_FOR_EACH_DRIVER_FUNCTION(MPIAD_MEMBER)
#undef MPIAD_MEMBER
};

void Check(Result result) {
  if (result == 0) return;
  const char* text = nullptr;
  Driver::Get().cuGetErrorString(result, &text);
  throw Error("CUDA reports: " + (text ? text : "error " + std::to_string(result)));
}

// Pinning is slow, so blocks are kept for good. There are as many as calls have ever run at once.
class BlockPool {
 public:
  static BlockPool& Get() {
    static BlockPool* const pool = new BlockPool;
    return *pool;
  }

  char* Take() {
    const std::lock_guard lock(mutex_);
    void* block = nullptr;
    if (idle_.empty()) {
      Check(Driver::Get().cuMemHostAlloc(&block, kBlockBytes, kPortable));
    } else {
      block = idle_.back();
      idle_.pop_back();
    }
    return static_cast<char*>(block);
  }

  void Return(char* block) {
    const std::lock_guard lock(mutex_);
    idle_.push_back(block);
  }

 private:
  std::mutex mutex_;
  std::vector<char*> idle_;
};

DevicePointer Address(Span span, std::size_t offset = 0) {
  return reinterpret_cast<DevicePointer>(span.data) + offset;
}

std::atomic<bool> is_lending{false};

}  // namespace

void CudaMemory::SetLending(bool lends) { is_lending = lends; }

CudaMemory::~CudaMemory() {
  if (!has_entered_) return;
  // After a failure, copies may still be under way. A block that they might yet touch is given up.
  if (block_ && (reserved_ == 0 || Driver::Get().cuStreamSynchronize(stream_) == 0))
    BlockPool::Get().Return(block_);
  CUctx_st* context = nullptr;
  Driver::Get().cuCtxPopCurrent_v2(&context);
}

void CudaMemory::Read(void* host, Span source) {
  for (std::size_t done = 0; done < source.bytes; done += kBlockBytes) {
    const std::size_t bytes = std::min(kBlockBytes, source.bytes - done);
    char* const pinned = Reserve(bytes);
    Check(Driver::Get().cuMemcpyDtoHAsync_v2(pinned, Address(source, done), bytes, stream_));
    Synchronize();
    std::memcpy(static_cast<char*>(host) + done, pinned, bytes);
  }
}

void CudaMemory::Sample(char* host, Span source, std::size_t step) {
  const std::size_t count = (source.bytes + step - 1) / step;
  char* const pinned = Reserve(count);
  for (std::size_t n = 0; n < count; ++n) {
    Check(Driver::Get().cuMemcpyDtoHAsync_v2(pinned + n, Address(source, n * step), 1, stream_));
  }
  Synchronize();
  std::memcpy(host, pinned, count);
}

void CudaMemory::Write(Span target, const void* host) {
  for (std::size_t done = 0; done < target.bytes; done += kBlockBytes) {
    const std::size_t bytes = std::min(kBlockBytes, target.bytes - done);
    char* const pinned = Reserve(bytes);
    std::memcpy(pinned, static_cast<const char*>(host) + done, bytes);
    Check(Driver::Get().cuMemcpyHtoDAsync_v2(Address(target, done), pinned, bytes, stream_));
  }
}

void CudaMemory::Copy(Span target, Span source) {
  if (target.bytes == 0 || target.data == source.data) return;
  Enter();
  Check(
      Driver::Get().cuMemcpyDtoDAsync_v2(Address(target), Address(source), target.bytes, stream_));
}

// MPI knows nothing of the stream, so the kernels that use these buffers must have ended.
bool CudaMemory::CanLend() {
  if (!is_lending) return false;
  Synchronize();
  return true;
}

void CudaMemory::Finish() {
  if (reserved_) Synchronize();
}

// XLA's threads need not have the stream's context as their current one.
void CudaMemory::Enter() {
  if (has_entered_) return;
  CUctx_st* context = nullptr;
  Check(Driver::Get().cuStreamGetCtx(stream_, &context));
  Check(Driver::Get().cuCtxPushCurrent_v2(context));
  has_entered_ = true;
}

char* CudaMemory::Reserve(std::size_t bytes) {
  Enter();
  if (!block_) block_ = BlockPool::Get().Take();
  if (reserved_ + bytes > kBlockBytes) Synchronize();
  reserved_ += bytes;
  return block_ + reserved_ - bytes;
}

void CudaMemory::Synchronize() {
  Enter();
  Check(Driver::Get().cuStreamSynchronize(stream_));
  reserved_ = 0;
}

}  // namespace mpiad
