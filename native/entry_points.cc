// The symbols that XLA calls: every handler, once for each platform.

#include "cuda_memory.h"
#include "handlers.h"

namespace mpiad {
namespace {

using Body = void (*)(const Frame&);

template <Body body>
ffi::Error OnHost(ffi::RemainingArgs args, ffi::RemainingRets rets, ffi::Dictionary attrs) {
  HostMemory memory;
  return Run(body, memory, args, rets, attrs);
}

template <Body body>
ffi::Error OnCuda(CUstream_st* stream, ffi::RemainingArgs args, ffi::RemainingRets rets,
                  ffi::Dictionary attrs) {
  CudaMemory memory(stream);
  return Run(body, memory, args, rets, attrs);
}

// Its result is its operand's memory. See mpiad/transform/optimise/fences.py.
ffi::Error Fence(ffi::RemainingArgs, ffi::RemainingRets, ffi::Dictionary) {
  return ffi::Error::Success();
}

}  // namespace
}  // namespace mpiad

#define MPIAD_ENTRY_POINT(symbol, function, binding)                                           \
  extern "C" __attribute__((visibility("default"))) XLA_FFI_Error* symbol(XLA_FFI_CallFrame*); \
  XLA_FFI_DEFINE_HANDLER_SYMBOL(symbol, function, binding.RemainingArgs().RemainingRets().Attrs());

#define MPIAD_ENTRY_POINTS(primitive, body)                                      \
  MPIAD_ENTRY_POINT(primitive##_cpu, mpiad::OnHost<body>, xla::ffi::Ffi::Bind()) \
  MPIAD_ENTRY_POINT(primitive##_cuda, mpiad::OnCuda<body>,                       \
                    xla::ffi::Ffi::Bind().Ctx<xla::ffi::PlatformStream<CUstream_st*>>())

MPIAD_FOR_EACH_HANDLER(MPIAD_ENTRY_POINTS)
MPIAD_ENTRY_POINT(mpiad_fence, mpiad::Fence, xla::ffi::Ffi::Bind())
