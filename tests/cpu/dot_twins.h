// Included first, this makes the kernels take their VNNI and BF16 paths on any AVX-512 processor, with each of their
// instructions replaced by its definition.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>

__attribute__((noinline)) inline __m512i twin_dpbusd(__m512i sum, __m512i a, __m512i b) {
  int32_t lanes[16];
  uint8_t u8[64];
  int8_t s8[64];
  std::memcpy(lanes, &sum, 64), std::memcpy(u8, &a, 64), std::memcpy(s8, &b, 64);
  for (int i = 0; i < 64; ++i) lanes[i / 4] += u8[i] * s8[i];
  return _mm512_loadu_si512(lanes);
}

inline __m512i twin_dpwssd(__m512i sum, __m512i a, __m512i b) { return _mm512_add_epi32(sum, _mm512_madd_epi16(a, b)); }

inline __m512 twin_dpbf16(__m512 sum, __m512i a, __m512i b) {
  const auto odd = [](__m512i v) { return (__m512)_mm512_slli_epi32(_mm512_srli_epi32(v, 16), 16); };
  const auto even = [](__m512i v) { return (__m512)_mm512_slli_epi32(v, 16); };
  return _mm512_fmadd_ps(even(a), even(b), _mm512_fmadd_ps(odd(a), odd(b), sum));
}

inline __m512i twin_cvtne2ps(__m512 high, __m512 low) {
  uint32_t bits[32];
  uint16_t rounded[32];
  std::memcpy(bits, &low, 64), std::memcpy(bits + 16, &high, 64);
  for (int i = 0; i < 32; ++i) {
    const bool is_nan = (bits[i] & 0x7fffffff) > 0x7f800000;
    rounded[i] = is_nan ? bits[i] >> 16 | 0x40 : (bits[i] + 0x7fff + (bits[i] >> 16 & 1)) >> 16;
  }
  return _mm512_loadu_si512(rounded);
}

#define __AVX512VNNI__ 1
#define __AVX512BF16__ 1
#define _mm512_dpbusd_epi32(sum, a, b) twin_dpbusd(sum, a, b)
#define _mm512_dpwssd_epi32(sum, a, b) twin_dpwssd(sum, a, b)
#define _mm512_cvtne2ps_pbh(high, low) twin_cvtne2ps(high, low)
#define _mm512_dpbf16_ps(sum, a, b) twin_dpbf16(sum, (__m512i)(a), (__m512i)(b))
