// Operations across the lanes of several vectors, each built from log2(kLanes) exchanges.
#pragma once

#include "cpu/simd.h"

namespace fi {

// Prefetches `count` elements into L2.
template <class T>
FI_INLINE void prefetch(const T* begin, int64_t count) {
  _Pragma("GCC unroll 4") for (int64_t i = 0; i < count; i += 64 / sizeof(T)) __builtin_prefetch(begin + i, 0, 2);
  asm volatile("");  // Otherwise g++ sees no effect in a function that only prefetches, and drops its calls.
}

// Prefetches `count` elements, and takes their lines from any other core that has read them, as a store would have to.
template <class T>
FI_INLINE void prefetch_for_writing(T* begin, int64_t count) {
  for (int64_t i = 0; i < count * int64_t(sizeof(T)); i += 64) {
#if defined(__x86_64__)
    asm volatile("prefetchw %a0" : : "p"(reinterpret_cast<char*>(begin) + i));  // At worst a no-op, on any x86-64.
#else
    __builtin_prefetch(reinterpret_cast<char*>(begin) + i, 1);
    asm volatile("");
#endif
  }
}

// sum += a * b, in place: of the three forms of FMA, g++ often picks one that costs a move.
FI_INLINE void multiply_add(vf& sum, vf a, vf b) {
#if defined(__AVX2__)
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
#elif defined(FI_NEON)
  asm volatile("fmla %0.4s, %1.4s, %2.4s" : "+w"(sum) : "w"(a), "w"(b));
#else
  sum += a * b;
#endif
}

// `multiply_add` for an `a` whose lanes are all equal. NEON multiplies by one lane, and so saves the broadcast.
FI_INLINE void multiply_add_splat(vf& sum, vf a, vf b) {
#if defined(FI_NEON)
  asm volatile("fmla %0.4s, %2.4s, %1.s[0]" : "+w"(sum) : "w"(a[0]), "w"(b));
#else
  multiply_add(sum, a, b);
#endif
}

template <int D>
FI_INLINE vf pick_lanes(vf clear, vf set) { return (iota() & D) != 0 ? set : clear; }

template <int D = kLanes / 2>
FI_INLINE void transpose(vf (&v)[kLanes]) {
  FI_UNROLL for (int i = 0; i < kLanes; ++i) {
    if (i & D) continue;
    const vf a = v[i], b = v[i + D];
    v[i] = pick_lanes<D>(a, swap_lanes<D>(b));
    v[i + D] = pick_lanes<D>(swap_lanes<D>(a), b);
  }
  if constexpr (D > 1) transpose<D / 2>(v);
}

// Lane i of the result combines the lanes of v[i].
template <int D = kLanes / 2, class Combine>
FI_INLINE vf reduce_each(vf (&v)[kLanes], Combine combine) {
  FI_UNROLL for (int i = 0; i < D; ++i)
    v[i] = combine(pick_lanes<D>(v[i], v[i + D]), swap_lanes<D>(pick_lanes<D>(v[i + D], v[i])));
  if constexpr (D > 1) return reduce_each<D / 2>(v, combine);
  else return v[0];
}
FI_INLINE vf sum_each(vf (&v)[kLanes]) { return reduce_each(v, [](vf a, vf b) { return a + b; }); }
FI_INLINE vf max_each(vf (&v)[kLanes]) { return reduce_each(v, [](vf a, vf b) { return vmax(a, b); }); }

// Multiplies each 2 * D of N * kLanes values by Sylvester's Hadamard matrix, whose entries are 1 and -1.
template <int N, int D = N * kLanes / 2>
FI_INLINE void hadamard(vf (&v)[N]) {
  FI_UNROLL for (int i = 0; i < N; ++i) {
    if constexpr (D < kLanes) {
      v[i] = v[i] * pick_lanes<D>(splat(1.0f), splat(-1.0f)) + swap_lanes<D>(v[i]);
    } else if (!(i & D / kLanes)) {
      const vf a = v[i], b = v[i + D / kLanes];
      v[i] = a + b;
      v[i + D / kLanes] = a - b;
    }
  }
  if constexpr (D > 1) hadamard<N, D / 2>(v);
}

}  // namespace fi
