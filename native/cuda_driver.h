// The part of NVIDIA's driver that mpiad calls, declared here so that building needs no toolkit.
//
// tests/runtime/cuda_driver.cc holds these declarations against cuda.h.
#pragma once

#include <cstddef>

struct CUctx_st;
struct CUstream_st;

namespace mpiad {

using DevicePointer = unsigned long long;

// Pinned for every context, and not just the current one.
constexpr unsigned kPortable = 1;

// Applies `FUNCTION(symbol, parameters...)` to each of the driver's functions.
// They return a `Result`: zero, or the code of an error.
#define MPIAD_FOR_EACH_DRIVER_FUNCTION(FUNCTION)                                               \
  FUNCTION(cuGetErrorString, Result, const char**)                                             \
  FUNCTION(cuStreamGetCtx, CUstream_st*, CUctx_st**)                                           \
  FUNCTION(cuCtxPushCurrent_v2, CUctx_st*)                                                     \
  FUNCTION(cuCtxPopCurrent_v2, CUctx_st**)                                                     \
  FUNCTION(cuMemHostAlloc, void**, std::size_t, unsigned)                                      \
  FUNCTION(cuMemcpyDtoHAsync_v2, void*, mpiad::DevicePointer, std::size_t, CUstream_st*)       \
  FUNCTION(cuMemcpyHtoDAsync_v2, mpiad::DevicePointer, const void*, std::size_t, CUstream_st*) \
  FUNCTION(cuMemcpyDtoDAsync_v2, mpiad::DevicePointer, mpiad::DevicePointer, std::size_t,      \
           CUstream_st*)                                                                       \
  FUNCTION(cuStreamSynchronize, CUstream_st*)

}  // namespace mpiad
