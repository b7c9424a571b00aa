// Everything that only nvcc can compile: inline PTX, dynamic shared memory and the launch itself. The tests run every
// other file unchanged on the CPU, with emulated versions of these functions (tests/cuda/emulator.h).
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

#define FI_DEVICE __device__ __forceinline__

namespace fi {

using fp16 = __half;
using bf16 = __nv_bfloat16;

constexpr int kStaticShared = 1024;  // No kernel with dynamic shared memory declares more bytes than this.

struct Context {
  uintptr_t stream;
  int multiprocessors;
  int shared_limit;  // The maximum shared memory of one block, in bytes.
  int architecture;  // What the loaded code was compiled for, such as 75. The GPU may be newer.
  bool can_overlap;  // The loaded code waits in `await_inputs`, so a kernel may start before the last one ends.
  int launches;

  // Whether `mma` takes operands of this type.
  template <class T>
  bool has_mma() const { return architecture >= (std::is_same_v<T, bf16> ? 80 : 75); }
};

Context open_context(uintptr_t stream);

#if defined(__CUDACC__)

void check(cudaError_t status, const char* what);

// Waits for the previous kernel (programmatic dependent launch). Every thread calls this before it touches what an
// earlier kernel writes or reads, and before it returns. Weights and the step may be read sooner: no kernel writes
// them, and a replay's first kernel never starts early.
FI_DEVICE void await_inputs() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Loads without allocating in L1, for weights, which are read once and would evict the activations. The load is not
// marked read-only, since ptxas then moves it past `await_inputs` and `__syncwarp`, to just before its use.
FI_DEVICE uint4 load_once(const uint4* from) {
  uint4 v;
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(v.x), "=r"(v.y), "=r"(v.z), "=r"(v.w)
               : "l"(__cvta_generic_to_global(from)));
  return v;
}

FI_DEVICE uint2 load_once(const uint2* from) {
  uint2 v;
  asm volatile("ld.global.L1::no_allocate.v2.u32 {%0, %1}, [%2];"
               : "=r"(v.x), "=r"(v.y)
               : "l"(__cvta_generic_to_global(from)));
  return v;
}

// Loads a word or half a word of weights whose cache line the next few loads need too. It is the first to leave L1.
template <class T>
FI_DEVICE uint32_t load_streaming(const T* from) {
  uint32_t v;
  if constexpr (sizeof(T) == 4)
    asm volatile("ld.global.L1::evict_first.u32 %0, [%1];" : "=r"(v) : "l"(__cvta_generic_to_global(from)));
  else
    asm volatile("ld.global.L1::evict_first.u16 %0, [%1];" : "=r"(v) : "l"(__cvta_generic_to_global(from)));
  return v;
}

// Returns `pointer`, and hides how it was computed. The compiler would otherwise redo those sums at each use.
template <class T>
FI_DEVICE T* opaque(T* pointer) {
  asm("" : "+l"(pointer));
  return pointer;
}

FI_DEVICE void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}

FI_DEVICE float4* dynamic_shared() {
  extern __shared__ float4 memory[];
  return memory;
}

// c += a b on the tensor cores, for a 16 x 16 `a` and a 16 x 8 `b`, spread over a whole warp. With g = lane / 4 and
// t = 2 * (lane % 4), a word holds two neighbours along the sum: a's at (g, t), (g + 8, t), (g, t + 8), (g + 8, t + 8),
// and b's at (t, g), (t + 8, g). c has (g, t), (g, t + 1), (g + 8, t), (g + 8, t + 1).
template <class T>
FI_DEVICE void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#define FI_SUMS "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
#if __CUDA_ARCH__ >= 800
#define FI_MMA(types)                                                                                          \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." types ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, " \
      "{%0, %1, %2, %3};"                                                                                      \
      : FI_SUMS                                                                                                \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, bf16>) FI_MMA("bf16.bf16");
  else FI_MMA("f16.f16");
#elif __CUDA_ARCH__ >= 750
#define FI_MMA(a0, a1, b)                                                                                    \
  asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};" \
      : FI_SUMS                                                                                              \
      : "r"(a0), "r"(a1), "r"(b))
  if constexpr (std::is_same_v<T, bf16>) __trap();
  FI_MMA(a[0], a[1], b0);
  FI_MMA(a[2], a[3], b1);
#else
  __trap();
#endif
#undef FI_MMA
#undef FI_SUMS
}

// Loads four 8 x 8 matrices of 16-bit numbers from shared memory, for `mma`. Lane 8i + r passes the address of row r of
// matrix i, aligned to 16 bytes. Each lane gets the two numbers at (g, t) of each matrix, or of its transpose.
template <bool kTransposed>
FI_DEVICE void load_matrices(uint32_t (&m)[4], const void* row) {
#if __CUDA_ARCH__ >= 750
#define FI_LOAD(how)                                                                     \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" how ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(m[0]), "=r"(m[1]), "=r"(m[2]), "=r"(m[3])                          \
               : "r"(uint32_t(__cvta_generic_to_shared(row)))                            \
               : "memory")
  if constexpr (kTransposed) FI_LOAD(".trans");
  else FI_LOAD("");
#undef FI_LOAD
#else
  __trap();
#endif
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

// The emulator's version of the launch.
template <class... Args>
void start(void (*kernel)(Args...), dim3 grid, int threads, size_t shared, const Context&, Args... args) {
  emulate(reinterpret_cast<void*>(kernel), [&] { kernel(args...); }, grid, threads, shared);
}

#endif

}  // namespace fi
