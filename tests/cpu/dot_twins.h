// Included first, this makes the kernels take their VNNI and BF16 paths on any AVX-512 processor, with each of the
// two instructions replaced by its definition.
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

inline __m512 twin_dpbf16(__m512 sum, __m512i a, __m512i b) {
  const auto odd = [](__m512i v) { return (__m512)_mm512_slli_epi32(_mm512_srli_epi32(v, 16), 16); };
  const auto even = [](__m512i v) { return (__m512)_mm512_slli_epi32(v, 16); };
  return _mm512_fmadd_ps(even(a), even(b), _mm512_fmadd_ps(odd(a), odd(b), sum));
}

#define __AVX512VNNI__ 1
#define __AVX512BF16__ 1
#define _mm512_dpbusd_epi32(sum, a, b) twin_dpbusd(sum, a, b)
#define _mm512_dpbf16_ps(sum, a, b) twin_dpbf16(sum, (__m512i)(a), (__m512i)(b))
