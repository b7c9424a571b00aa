// CUDA C++ on the CPU, for the tests. Each thread is a fiber; blocks run one after another, and each warp runs alone
// up to its next barrier, which is the order that exposes a missing one. This is included before each kernel source.
#pragma once

#define __host__
#define __device__
#define __global__
#define __forceinline__ inline
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <vector_types.h>

#include <cmath>
#include <cstdint>
#include <cstring>
#include <functional>

#undef __shared__
#undef __launch_bounds__
#define __shared__ static
#define __launch_bounds__(...)
#define __syncthreads() ::fi::barrier(__FILE__, __LINE__)
#define __expf expf

extern uint3 threadIdx, blockIdx;
extern dim3 blockDim, gridDim;

namespace fi {

void emulate(void* kernel, const std::function<void()>& thread, dim3 grid, int threads, size_t shared);
void barrier(const char* file, int line);
uint64_t shuffle(uint64_t value, int lane);
void multiply(float (&c)[4], const uint32_t (&a)[4], const uint32_t (&b)[2], bool in_bf16);
void load_matrices(uint32_t (&m)[4], const void* row, bool transposed);

// The twins of cuda/platform.cuh.
void await_inputs();
float4* dynamic_shared();
inline uint4 load_once(const uint4* from) { return *from; }
inline uint2 load_once(const uint2* from) { return *from; }
template <class T>
uint32_t load_streaming(const T* from) { return *from; }
template <class T>
T* opaque(T* pointer) { return pointer; }
inline void prefetch(const void* address) { (void)*static_cast<const volatile char*>(address); }

template <class T>
void mma(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
  multiply(c, a, {b0, b1}, std::is_same_v<T, __nv_bfloat16>);
}

template <bool kTransposed>
void load_matrices(uint32_t (&m)[4], const void* row) { load_matrices(m, row, kTransposed); }

template <class To, class From>
To same_bits(From from) {
  To to{};
  std::memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
  return to;
}

}  // namespace fi

template <class T>
T __shfl_sync(unsigned, T value, int lane) {
  return fi::same_bits<T>(fi::shuffle(fi::same_bits<uint64_t>(value), lane));
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) { return __shfl_sync(mask, value, threadIdx.x ^ distance); }

inline float __uint_as_float(unsigned bits) { return fi::same_bits<float>(bits); }
inline unsigned __float_as_uint(float value) { return fi::same_bits<unsigned>(value); }
inline int __clz(int value) { return value ? __builtin_clz(value) : 32; }
inline int __clzll(long long value) { return value ? __builtin_clzll(value) : 64; }
template <class T>
T __ldcg(const T* from) { return *from; }
inline void __stwb(uint4* to, uint4 value) { *to = value; }
inline void __stwb(uint2* to, uint2 value) { *to = value; }
inline void __threadfence() {}
inline void __syncwarp() {}  // The kernels use it only to order their loads.

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const auto byte = [&](int i) { return unsigned((uint64_t(high) << 32 | low) >> 8 * (selector >> 4 * i & 7) & 255); };
  return byte(0) | byte(1) << 8 | byte(2) << 16 | byte(3) << 24;
}

// A double holds the product of two halves exactly, so the sum is in effect rounded once, as on a GPU.
inline __half2 __hfma2(__half2 a, __half2 b, __half2 c) {
  const auto one = [](float a, float b, float c) { return __double2half(double(a) * b + c); };
  return {one(a.x, b.x, c.x), one(a.y, b.y, c.y)};
}

template <class T>
T atomicAdd(T* to, T value) { return (*to += value) - value; }

inline unsigned atomicInc(unsigned* to, unsigned limit) {
  const unsigned old = *to;
  *to = old >= limit ? 0 : old + 1;
  return old;
}
