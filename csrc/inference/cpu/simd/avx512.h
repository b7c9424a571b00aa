#pragma once

#include <immintrin.h>

namespace fi {

constexpr int kRegisters = 32;

FI_INLINE __mmask16 lane_mask(int n) { return __mmask16((1u << n) - 1); }

FI_INLINE vf widen(const fp16*, __m256i v) { return _mm512_cvtph_ps(v); }
FI_INLINE vf widen(const bf16*, __m256i v) { return (vf)((vu)_mm512_cvtepu16_epi32(v) << 16); }
FI_INLINE __m256i narrow(const fp16*, vf v) { return _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT); }
FI_INLINE __m256i narrow(const bf16*, vf v) { return _mm512_cvtepi32_epi16((__m512i)bf16_bits(v)); }

template <class T>
FI_INLINE vf load(const T* p) { return widen(p, load_bits<__m256i>(p)); }
template <class T>
FI_INLINE void store(T* p, vf v) { store_bits(p, narrow(p, v)); }

template <class T>
FI_INLINE vf load(const T* p, int n) {
  if (__builtin_constant_p(n) && n == kLanes) return load(p);
  if constexpr (sizeof(T) == 4) return _mm512_maskz_loadu_ps(lane_mask(n), p);
  else return widen(p, _mm256_maskz_loadu_epi16(lane_mask(n), p));
}
template <class T>
FI_INLINE void store(T* p, vf v, int n) {
  if (__builtin_constant_p(n) && n == kLanes) store(p, v);
  else if constexpr (sizeof(T) == 4) _mm512_mask_storeu_ps(p, lane_mask(n), v);
  else _mm256_mask_storeu_epi16(p, lane_mask(n), narrow(p, v));
}

FI_INLINE vf load(const int8_t* p) { return to_floats((vi)_mm512_cvtepi8_epi32(load_bits<__m128i>(p))); }
FI_INLINE vf load(const int8_t* p, int n) {
  if (__builtin_constant_p(n) && n == kLanes) return load(p);
  return to_floats((vi)_mm512_cvtepi8_epi32(_mm_maskz_loadu_epi8(lane_mask(n), p)));
}

FI_INLINE void stream(void* p, vf v) { _mm512_stream_ps(static_cast<float*>(p), (__m512)v); }
FI_INLINE void finish_streams() { _mm_sfence(); }

FI_INLINE void store_bytes(void* p, vi v) { store_bits(p, _mm512_cvtepi32_epi8((__m512i)v)); }

FI_INLINE vf vmax(vf a, vf b) { return _mm512_max_ps(a, b); }
FI_INLINE vf vmin(vf a, vf b) { return _mm512_min_ps(a, b); }

template <int D>
FI_INLINE vf swap_lanes(vf v) {
  if constexpr (D <= 2) return _mm512_permute_ps(v, D == 1 ? 0xb1 : 0x4e);
  else return _mm512_shuffle_f32x4(v, v, D == 4 ? 0xb1 : 0x4e);
}

FI_INLINE vi dot4(vi sum, vi u8, vi s8) {
#if defined(__AVX512VNNI__)
  return (vi)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)u8, (__m512i)s8);
#else
  return sum + (vi)_mm512_madd_epi16(_mm512_maddubs_epi16((__m512i)u8, (__m512i)s8), _mm512_set1_epi16(1));
#endif
}

FI_INLINE vi dot2(vi sum, vi a, vi b) {
#if defined(__AVX512VNNI__)
  return (vi)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b);
#else
  vi products;  // As in avx2.h.
  asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "vm"(b));
  return sum;
#endif
}

FI_INLINE vi dot8(vi sum, vi a, vi x, vi b, vi y) {
#if defined(__AVX512VNNI__)
  return dot4(dot4(sum, a, x), b, y);
#else
  const __m512i first = _mm512_maddubs_epi16((__m512i)a, (__m512i)x);
  return dot2(sum, (vi)_mm512_add_epi16(first, _mm512_maddubs_epi16((__m512i)b, (__m512i)y)), splat(0x10001));
#endif
}

FI_INLINE vi dot16(const vi (&u5)[4], const int32_t* lanes) {
#if defined(__AVX512VNNI__)
  const vi first = dot8(vi{}, u5[0], splat(lanes[0]), u5[1], splat(lanes[1]));
  return dot8(first, u5[2], splat(lanes[2]), u5[3], splat(lanes[3]));
#else
  __m512i sums{};
  _Pragma("GCC unroll 4") for (int i = 0; i < 4; ++i) {
    sums = _mm512_add_epi16(sums, _mm512_maddubs_epi16((__m512i)u5[i], (__m512i)splat(lanes[i])));
    asm("" : "+v"(sums));  // Keeps g++ from adding them as a tree, which takes more registers.
  }
  return (vi)_mm512_madd_epi16(sums, _mm512_set1_epi16(1));
#endif
}

FI_INLINE vi repeat_table(const void* p) { return (vi)_mm512_broadcast_i32x4(load_bits<__m128i>(p)); }
FI_INLINE vi look_up(vi table, vi v) { return (vi)_mm512_shuffle_epi8((__m512i)table, (__m512i)v); }

#if defined(__AVX512BF16__)
// 32 numbers rounded to bf16, those of `low` first.
FI_INLINE vi join_bf16(vf low, vf high) { return (vi)_mm512_cvtne2ps_pbh(high, low); }

FI_INLINE vf dot2(vf sum, vi a, vi b) { return _mm512_dpbf16_ps(sum, (__m512bh)a, (__m512bh)b); }
#endif

}  // namespace fi
