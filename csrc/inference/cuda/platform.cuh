// All that only nvcc can compile: inline PTX, dynamic shared memory and the launch itself. The tests run every other
// file unchanged on the CPU, with twins of these functions (tests/cuda/emulator.h).
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstddef>
#include <cstdint>

#define FI_DEVICE __device__ __forceinline__

namespace fi {

constexpr int kStaticShared = 1024;  // No kernel declares more bytes of shared memory than this.

struct Context {
  uintptr_t stream;
  int multiprocessors;
  int shared_limit;  // Bytes that one block may have.
  bool can_overlap;  // The loaded code waits in `await_inputs`, so a kernel may start before the last one ends.
  int launches;
};

Context open_context(uintptr_t stream);

#if defined(__CUDACC__)

void check(cudaError_t status, const char* what);

// Every thread calls this before it touches what an earlier kernel writes or reads, and before it returns. Weights
// and the step may be read sooner: no kernel writes them, and a replay's first kernel never starts early.
FI_DEVICE void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// For weights, which are read once and would push the activations out of the first-level cache.
FI_DEVICE uint4 load_once(const uint4* from) {
  uint4 v;
  asm volatile("ld.global.nc.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(__cvta_generic_to_global(from)));
  return v;
}

FI_DEVICE uint2 load_once(const uint2* from) {
  uint2 v;
  asm volatile("ld.global.nc.L1::no_allocate.v2.u32 {%0, %1}, [%2];"
               : "=r"(v.x), "=r"(v.y)
               : "l"(__cvta_generic_to_global(from)));
  return v;
}

FI_DEVICE void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

FI_DEVICE float4* dynamic_shared() {
  extern __shared__ float4 memory[];
  return memory;
}

template <class... Args>
void start(void (*kernel)(Args...), dim3 grid, int threads, size_t shared, const Context& context, Args... args) {
  // Above 48 KB, static memory included, a kernel must opt in. The value is always the same, so threads cannot race.
  const int limit = context.shared_limit - kStaticShared;
  if (shared > 48 * 1024 - kStaticShared)
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit), "Reserving shared memory");
  cudaLaunchAttribute early{};
  early.id = cudaLaunchAttributeProgrammaticStreamSerialization;
  early.val.programmaticStreamSerializationAllowed = 1;
  cudaLaunchConfig_t config{};
  config.gridDim = grid;
  config.blockDim = dim3(threads);
  config.dynamicSmemBytes = shared;
  config.stream = reinterpret_cast<cudaStream_t>(context.stream);
  config.attrs = &early;
  config.numAttrs = context.can_overlap && context.launches > 0;
  check(cudaLaunchKernelEx(&config, kernel, args...), "The launch");
}

#else

// The emulator's twin.
template <class... Args>
void start(void (*kernel)(Args...), dim3 grid, int threads, size_t shared, const Context&, Args... args) {
  emulate([&] { kernel(args...); }, grid, threads, shared);
}

#endif

}  // namespace fi
