// A stand-in for libcuda.so.1 and for XLA's GPU backend, as unforgiving as their contracts allow.
//
// Nothing on the stream happens before a synchronise, not even the "kernels" that make a call's
// operands. Unless MPI is to reach device memory, its addresses fault on the host.

#include <cuda.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <type_traits>
#include <utility>
#include <vector>

#include "../../native/cuda_driver.h"
#include "xla/ffi/api/c_api.h"

using Result = CUresult;
#define AS_IN_CUDA_H(symbol, ...) \
  static_assert(std::is_same_v<decltype(&symbol), CUresult (*)(__VA_ARGS__)>);
MPIAD_FOR_EACH_DRIVER_FUNCTION(AS_IN_CUDA_H)
static_assert(sizeof(CUresult) == sizeof(int) && CUDA_SUCCESS == 0 &&
              mpiad::kPortable == CU_MEMHOSTALLOC_PORTABLE);

extern "C" {
bool mpi_reaches_device = false;
bool copies_fail = false;
long bytes_to_host = 0, pinned_blocks = 0, contexts_pushed = 0, calls[32] = {};
}

namespace {

constexpr CUdeviceptr kUnmapped = CUdeviceptr{1} << 54;
constexpr char kJunk = 0x5a;

struct Copy {
  void* to;
  const void* from;
  size_t bytes;
};

const CUstream kStream = reinterpret_cast<CUstream>(0x51);
const CUcontext kContext = reinterpret_cast<CUcontext>(0xc0);
std::vector<Copy> stream;
std::vector<std::pair<char*, size_t>> pinned;
std::vector<XLA_FFI_Handler*> handlers;

void* Host(CUdeviceptr address) { return reinterpret_cast<void*>(address & ~kUnmapped); }

bool IsPinned(const void* data, size_t bytes) {
  for (const auto& [block, size] : pinned) {
    if (data >= block && static_cast<const char*>(data) + bytes <= block + size) return true;
  }
  return false;
}

CUresult Enqueue(Copy copy, CUstream on, bool is_valid) {
  if (!contexts_pushed) return CUDA_ERROR_INVALID_CONTEXT;
  if (on != kStream || !is_valid || copies_fail) return CUDA_ERROR_INVALID_VALUE;
  stream.push_back(copy);
  return CUDA_SUCCESS;
}

void Drain() {
  for (const Copy& copy : stream) std::memcpy(copy.to, copy.from, copy.bytes);
  stream.clear();
}

size_t Bytes(const XLA_FFI_Buffer& buffer) {
  static const std::map<XLA_FFI_DataType, size_t> sizes = {
      {XLA_FFI_DataType_TOKEN, 0}, {XLA_FFI_DataType_PRED, 1}, {XLA_FFI_DataType_U8, 1},
      {XLA_FFI_DataType_S32, 4},   {XLA_FFI_DataType_F32, 4},  {XLA_FFI_DataType_S64, 8},
      {XLA_FFI_DataType_F64, 8},
  };
  size_t bytes = sizes.at(buffer.dtype);
  for (int64_t axis = 0; axis < buffer.rank; ++axis) bytes *= buffer.dims[axis];
  return bytes;
}

// Runs a CUDA handler for XLA's CPU backend, on copies of the buffers.
XLA_FFI_Error* OnDevice(size_t number, XLA_FFI_CallFrame* given) {
  XLA_FFI_Api api = *given->api;
  api.XLA_FFI_Stream_Get = [](XLA_FFI_Stream_Get_Args* args) -> XLA_FFI_Error* {
    args->stream = kStream;
    return nullptr;
  };
  XLA_FFI_CallFrame frame = *given;
  frame.api = &api;
  if (frame.extension_start)
    return handlers[number](&frame);  // XLA asks for the handler's version.
  ++calls[number];

  std::map<void*, std::vector<char>>
      device;  // By the host's address, so that aliases stay aliases.
  std::vector<XLA_FFI_Buffer> buffers;
  std::vector<void*> pointers;
  std::vector<Copy> results;
  buffers.reserve(frame.args.size + frame.rets.size);
  for (int64_t n = 0; n < frame.args.size + frame.rets.size; ++n) {
    const bool is_operand = n < frame.args.size;
    void* const original = is_operand ? frame.args.args[n] : frame.rets.rets[n - frame.args.size];
    XLA_FFI_Buffer& buffer = buffers.emplace_back(*static_cast<XLA_FFI_Buffer*>(original));
    pointers.push_back(&buffer);
    if (const size_t bytes = Bytes(buffer)) {
      char* const data = device.try_emplace(buffer.data, bytes, kJunk).first->second.data();
      if (is_operand) stream.push_back({data, buffer.data, bytes});
      if (!is_operand) results.push_back({buffer.data, data, bytes});
      buffer.data = reinterpret_cast<void*>(reinterpret_cast<CUdeviceptr>(data) |
                                            (mpi_reaches_device ? 0 : kUnmapped));
    }
  }
  frame.args.args = pointers.data();
  frame.rets.rets = pointers.data() + frame.args.size;
  XLA_FFI_Error* const error = handlers[number](&frame);

  // A call on another stream could take the pinned memory now.
  for (const Copy& copy : stream) {
    if (IsPinned(copy.from, copy.bytes))
      std::memset(const_cast<void*>(copy.from), kJunk, copy.bytes);
  }
  stream.insert(stream.end(), results.begin(), results.end());
  Drain();
  return error;
}

template <size_t... numbers>
XLA_FFI_Handler* EntryPoint(size_t number, std::index_sequence<numbers...>) {
  XLA_FFI_Handler* const all[] = {
      [](XLA_FFI_CallFrame* frame) { return OnDevice(numbers, frame); }...};
  return all[number];
}

}  // namespace

extern "C" {

// The nth handler that is wrapped is counted in `calls[n]`.
XLA_FFI_Handler* wrap(XLA_FFI_Handler* handler) {
  handlers.push_back(handler);
  return EntryPoint(handlers.size() - 1,
                    std::make_index_sequence<std::extent_v<decltype(calls)>>());
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_INVALID_VALUE ? "invalid argument" : "invalid context";
  return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream on, CUcontext* context) {
  *context = kContext;
  return on == kStream ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  ++contexts_pushed;
  return context == kContext ? CUDA_SUCCESS : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  --contexts_pushed;
  *context = kContext;
  return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void** block, size_t bytes, unsigned) {
  if (!contexts_pushed) return CUDA_ERROR_INVALID_CONTEXT;
  ++pinned_blocks;
  *block = pinned.emplace_back(static_cast<char*>(std::calloc(bytes, 1)), bytes).first;
  return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoHAsync(void* to, CUdeviceptr from, size_t bytes, CUstream on) {
  bytes_to_host += bytes;
  return Enqueue({to, Host(from), bytes}, on, IsPinned(to, bytes));
}

CUresult cuMemcpyHtoDAsync(CUdeviceptr to, const void* from, size_t bytes, CUstream on) {
  return Enqueue({Host(to), from, bytes}, on, IsPinned(from, bytes));
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr to, CUdeviceptr from, size_t bytes, CUstream on) {
  return Enqueue({Host(to), Host(from), bytes}, on, true);
}

CUresult cuStreamSynchronize(CUstream on) {
  if (on != kStream) return CUDA_ERROR_INVALID_VALUE;
  Drain();
  return CUDA_SUCCESS;
}

}  // extern "C"
