#pragma once

#include <immintrin.h>

namespace fi {

constexpr int kRegisters = 16;

FI_INLINE __m128i low_half(vi v) { return _mm256_castsi256_si128((__m256i)v); }
FI_INLINE __m128i high_half(vi v) { return _mm256_extracti128_si256((__m256i)v, 1); }

FI_INLINE vf load(const fp16* p) { return _mm256_cvtph_ps(load_bits<__m128i>(p)); }
FI_INLINE vf load(const bf16* p) { return (vf)((vu)_mm256_cvtepu16_epi32(load_bits<__m128i>(p)) << 16); }
FI_INLINE vf load(const int8_t* p) { return to_floats((vi)_mm256_cvtepi8_epi32(_mm_loadu_si64(p))); }
FI_INLINE void store(fp16* p, vf v) { store_bits(p, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT)); }
FI_INLINE void store(bf16* p, vf v) {
  const vi bits = (vi)bf16_bits(v);
  store_bits(p, _mm_packus_epi32(low_half(bits), high_half(bits)));
}

// The generic forms in partial.h call memcpy, and a call anywhere in a loop spills all its vectors to the stack.
FI_INLINE vf load(const float* p, int n) { return n == kLanes ? load(p) : _mm256_maskload_ps(p, (__m256i)(iota() < n)); }
FI_INLINE void store(float* p, vf v, int n) {
  if (n == kLanes) store(p, v);
  else _mm256_maskstore_ps(p, (__m256i)(iota() < n), v);
}

FI_INLINE void stream(void* p, vf v) { _mm256_stream_ps(static_cast<float*>(p), (__m256)v); }
FI_INLINE void finish_streams() { _mm_sfence(); }

FI_INLINE void store_bytes(void* p, vi v) {
  const __m128i shorts = _mm_packs_epi32(low_half(v), high_half(v));
  store_bits(p, _mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
}

FI_INLINE vf vmax(vf a, vf b) { return _mm256_max_ps(a, b); }
FI_INLINE vf vmin(vf a, vf b) { return _mm256_min_ps(a, b); }

template <int D>
FI_INLINE vf swap_lanes(vf v) {
  if constexpr (D <= 2) return _mm256_permute_ps(v, D == 1 ? 0xb1 : 0x4e);
  else return _mm256_permute2f128_ps(v, v, 1);
}

FI_INLINE vi dot4(vi sum, vi u8, vi s8) {
#if defined(__AVXVNNI__)
  return (vi)_mm256_dpbusd_avx_epi32((__m256i)sum, (__m256i)u8, (__m256i)s8);
#else
  return sum + (vi)_mm256_madd_epi16(_mm256_maddubs_epi16((__m256i)u8, (__m256i)s8), _mm256_set1_epi16(1));
#endif
}

FI_INLINE vi dot2(vi sum, vi a, vi b) {
#if defined(__AVXVNNI__)
  return (vi)_mm256_dpwssd_avx_epi32((__m256i)sum, (__m256i)a, (__m256i)b);
#else
  vi products;  // With intrinsics, g++ schedules the multiplications far ahead of the additions, and spills.
  asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+x"(sum), "=&x"(products) : "x"(a), "xm"(b));
  return sum;
#endif
}

FI_INLINE vi dot8(vi sum, vi a, vi x, vi b, vi y) {
#if defined(__AVXVNNI__)
  return dot4(dot4(sum, a, x), b, y);
#else
  const __m256i first = _mm256_maddubs_epi16((__m256i)a, (__m256i)x);
  return dot2(sum, (vi)_mm256_add_epi16(first, _mm256_maddubs_epi16((__m256i)b, (__m256i)y)), splat(0x10001));
#endif
}

FI_INLINE vi dot16(const vi (&u5)[4], const int32_t* lanes) {
#if defined(__AVXVNNI__)
  const vi first = dot8(vi{}, u5[0], splat(lanes[0]), u5[1], splat(lanes[1]));
  return dot8(first, u5[2], splat(lanes[2]), u5[3], splat(lanes[3]));
#else
  __m256i sums{};
  _Pragma("GCC unroll 4") for (int i = 0; i < 4; ++i) {
    sums = _mm256_add_epi16(sums, _mm256_maddubs_epi16((__m256i)u5[i], (__m256i)splat(lanes[i])));
    asm("" : "+v"(sums));  // Keeps g++ from adding them as a tree, which takes more registers.
  }
  return (vi)_mm256_madd_epi16(sums, _mm256_set1_epi16(1));
#endif
}

FI_INLINE vi repeat_table(const void* p) { return (vi)_mm256_broadcastsi128_si256(load_bits<__m128i>(p)); }
FI_INLINE vi look_up(vi table, vi v) { return (vi)_mm256_shuffle_epi8((__m256i)table, (__m256i)v); }

}  // namespace fi

#include "cpu/simd/partial.h"
