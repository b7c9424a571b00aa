// Vectors of floats for every instruction set. They are the compiler's vector types, so arithmetic, comparisons and
// `mask ? a : b` work on them; simd/ holds only what needs an intrinsic.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>
#include <type_traits>

#define FI_INLINE inline __attribute__((always_inline))
#define FI_UNROLL _Pragma("GCC unroll 32")

namespace fi {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

// Whether dot4 subtracts 128 from each unsigned byte before it multiplies. dot8 never does.
#if defined(FI_NEON)
constexpr bool kDot4Centres = true;
#else
constexpr bool kDot4Centres = false;
#endif

using vf = float __attribute__((vector_size(4 * kLanes)));
using vi = int32_t __attribute__((vector_size(4 * kLanes)));
using vu = uint32_t __attribute__((vector_size(4 * kLanes)));

struct fp16 { uint16_t bits; };
struct bf16 { uint16_t bits; };

constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <class V>
FI_INLINE V load_bits(const void* p) {
  V v;
  std::memcpy(&v, p, sizeof v);
  return v;
}
template <class V>
FI_INLINE void store_bits(void* p, V v) { std::memcpy(p, &v, sizeof v); }

FI_INLINE vf splat(float x) { return x - vf{}; }  // Subtracting zero keeps -0, so the compiler drops it.
FI_INLINE vi splat(int32_t x) { return x + vi{}; }
FI_INLINE vi iota() {
  alignas(64) static constexpr int32_t kCounting[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load_bits<vi>(kCounting);
}
FI_INLINE vf to_floats(vi v) { return __builtin_convertvector(v, vf); }
FI_INLINE vf load(const float* p) { return load_bits<vf>(p); }
FI_INLINE void store(float* p, vf v) { store_bits(p, v); }

// Rounds to the nearest even bf16, in the low half of each lane.
FI_INLINE vu bf16_bits(vf v) {
  const vu bits = (vu)v;
  return v == v ? (bits + 0x7fff + ((bits >> 16) & 1)) >> 16 : vu{} + 0x7fc0;
}

}  // namespace fi

// Each header below defines, with loads and stores at any alignment:
//   load(p), store(p, v) for fp16 and bf16, and load(p) for int8;  store_bytes(p, vi);
//   load(p, n), store(p, v, n) of the first n <= kLanes values, the other lanes loading as zero;
//   vmax(a, b), vmin(a, b), which give b if either is NaN;
//   swap_lanes<D>(v), lane i from lane i ^ D;  dot4(sum, u8, s8), sums of four byte products;  kRegisters;
//   dot8(sum, a, x, b, y), two dot4s, for a and b below 128 (s8, x and y must each have all lanes equal);
//   dot16(u5, lanes), the sum of the dot4s of four u5, which are below 32, each with one of `lanes` in all its lanes;
//   from AVX2 on, dot2(sum, s16, s16), sums of two 16-bit products;
//   repeat_table(p), 16 bytes in the form that look_up(table, v) wants, which replaces each byte of v by its entry.
// stream(p, v) is a non-temporal store, at an aligned p only; other threads see it after finish_streams().
#if defined(__AVX512F__)
#include "cpu/simd/avx512.h"
#elif defined(__AVX2__)
#include "cpu/simd/avx2.h"
#elif defined(FI_NEON)
#include "cpu/simd/neon.h"
#else
#include "cpu/simd/portable.h"
#endif

namespace fi {

template <class T>
FI_INLINE float to_float(T x) { return load(&x, 1)[0]; }
FI_INLINE float to_float(float x) { return x; }

template <class T>
FI_INLINE T from_float(float x) {
  T rounded;
  store(&rounded, splat(x), 1);
  return rounded;
}

// Keeps v in its register at this point of the program. Otherwise g++ reorders a tile's sums until they spill.
template <class V>
FI_INLINE void pin(V& v) {
#if defined(__x86_64__)
  asm volatile("" : "+v"(v));
#elif defined(__aarch64__)
  asm volatile("" : "+w"(v));
#endif
}

// Returns the first n lanes of v, and `fill` in the others.
FI_INLINE vf first(vf v, int n, float fill) { return iota() < n ? v : splat(fill); }

FI_INLINE vf vabs(vf v) { return (vf)((vu)v & 0x7fffffff); }

template <int D = kLanes / 2, class Combine>
FI_INLINE float reduce(vf v, Combine combine) {
  if constexpr (D == 0) return v[0];
  else return reduce<D / 2>(combine(v, swap_lanes<D>(v)), combine);
}
FI_INLINE float reduce_add(vf v) { return reduce(v, [](vf a, vf b) { return a + b; }); }
FI_INLINE float reduce_max(vf v) { return reduce(v, [](vf a, vf b) { return vmax(a, b); }); }

// Calls body(i, n) for each vector of [0, count), with n the constant kLanes for all but a short last one.
template <class Body>
FI_INLINE void for_vectors(int64_t count, Body body) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) body(i, kLanes);
  if (i < count) body(i, int(count - i));
}

// Calls body(first, size) for groups that cover [begin, end): of N for as long as they fit, and then smaller ones.
// `size` is a std::integral_constant.
template <int N, class Body>
FI_INLINE void for_groups(int begin, int end, Body body) {
  for (; begin + N <= end; begin += N) body(begin, std::integral_constant<int, N>{});
  if constexpr (N > 1) for_groups<(N > 4 ? 4 : N / 2)>(begin, end, body);
}

// Adding this to a float below 2^22 rounds it to an integer, which the low bits of the sum then hold.
constexpr float kRounder = 12582912.0f;

FI_INLINE vi nearest_integers(vf v) { return (vi)((vu)(v + kRounder) - (vu)splat(kRounder)); }

// The larger of two magnitudes, or NaN if either is: as integers, NaNs lie above infinity.
FI_INLINE vf larger_magnitude(vf a, vf b) { return (vf)((vi)a > (vi)b ? (vi)a : (vi)b); }

// Returns the largest magnitude of the `count` values from get(i, n). Unlike a plain maximum, it returns NaN if any
// value is not finite.
template <class Get>
FI_INLINE float largest_magnitude(int64_t count, Get get) {
  vf largest{};
  for_vectors(count, [&](int64_t i, int n) { largest = larger_magnitude(largest, vabs(get(i, n))); });
  const float found = reduce(largest, [](vf a, vf b) { return larger_magnitude(a, b); });
  return found + found * 0;
}

// e^x within 2 units in the last place, for x up to 88. Exactly 0 below -87, and NaN for NaN.
FI_INLINE vf vexp(vf x) {
  const vf shifted = x * 1.44269504f + kRounder;
  const vf n = shifted - kRounder;
  const vf r = (x - n * 0.693359375f) + n * 2.12194440e-4f;  // ln 2 in two parts, the first exact in the product.
  vf p = r * 1.38368e-3f + 8.37482e-3f;
  p = p * r + 4.1668225e-2f;
  p = p * r + 1.6666420e-1f;
  p = p * r + 4.9999992e-1f;
  p = p * r + 1.0f;
  p = p * r + 1.0f;
  return x < -87.0f ? vf{} : p * (vf)(((vu)shifted + 127) << 23);
}

FI_INLINE vf sigmoid(vf x) { return 1.0f / (1.0f + vexp(vmin(splat(87.0f), -x))); }

constexpr float kLog2E = 1.44269504f;

// Evaluates a polynomial, whose coefficients begin with the highest power's, at N vectors. Each step waits for the one
// before, and a processor looks too few instructions ahead to overlap whole evaluations, so they are interleaved here.
template <int N, int K>
FI_INLINE void polynomial(vf (&result)[N], const vf (&x)[N], const float (&coefficients)[K]) {
  FI_UNROLL for (vf& p : result) p = splat(coefficients[0]);
  FI_UNROLL for (int k = 1; k < K; ++k) {
    FI_UNROLL for (int i = 0; i < N; ++i) {
      vf step = result[i] * x[i] + coefficients[k];
      pin(step), result[i] = step;
    }
  }
}

// Replaces x by 2^x within 2e-7, for x up to 127, and by exactly 0 below -126. It has half the multiplications of vexp,
// for callers that can fold kLog2E into a factor of their own.
template <bool kMayUnderflow = true, int N>
FI_INLINE void vexp2(vf (&x)[N]) {
  vf shifted[N], r[N], p[N];
  FI_UNROLL for (int i = 0; i < N; ++i)
    shifted[i] = x[i] + (kRounder + 127), r[i] = x[i] - (shifted[i] - (kRounder + 127));
  polynomial(p, r, {1.32647285e-3f, 9.67151299e-3f, 5.55073358e-2f, 2.40222424e-1f, 6.93147004e-1f, 1.0f});
  FI_UNROLL for (int i = 0; i < N; ++i) {
    const vf power = p[i] * (vf)((vu)shifted[i] << 23);
    x[i] = !kMayUnderflow ? power : x[i] < -126.0f ? vf{} : power;
  }
}
FI_INLINE vf vexp2(vf x) {
  vf one[] = {x};
  return vexp2(one), one[0];
}

// cap * tanh(x / cap). Near 0 the exponential form suffers from cancellation, so a Taylor series is used there.
FI_INLINE vf soft_capped(vf x, float cap) {
  const vf u = x * (1 / cap), square = u * u;
  vf series = square * (-1382.0f / 155925) + 62.0f / 2835;
  series = series * square - 17.0f / 315;
  series = series * square + 2.0f / 15;
  series = series * square - 1.0f / 3;
  const vf far = 1.0f - 2.0f / (vexp2(vmin(splat(100.0f), u * (2 * kLog2E))) + 1.0f);
  return square < 0.14f ? x + x * square * series : far * cap;
}

}  // namespace fi
