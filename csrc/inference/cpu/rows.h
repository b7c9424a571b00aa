// Helpers for the row-wise kernels: norm, softmax and mask.
#pragma once

#include "cpu/simd.h"
#include "cpu/team.h"
#include "params/element.h"

namespace fi {

// Long rows are summed in blocks of this many values, so that the rounding error does not grow with their length.
constexpr int64_t kSumBlock = 2048;

// Walks the rows of [any, size1, size2, ...] with no division after the first.
struct RowIndex {
  int64_t size1, size2, i0, i1, i2;

  RowIndex(int64_t row, int64_t size1, int64_t size2)
      : size1(size1), size2(size2), i0(row / size2 / size1), i1(row / size2 % size1), i2(row % size2) {}

  void advance() {
    if (++i2 < size2) return;
    i2 = 0;
    if (++i1 == size1) i1 = 0, ++i0;
  }

  int64_t offset(int64_t stride0, int64_t stride1, int64_t stride2) const {
    return i0 * stride0 + i1 * stride1 + i2 * stride2;
  }
};

// Returns the keys that a query sees under the causal mask and the sliding window. An empty range is {0, 0}.
inline Range visible_key_range(int64_t query, int64_t queries, int64_t keys, bool causal, int64_t window) {
  const int64_t after = query + keys - queries + 1;
  return {window ? std::max<int64_t>(after - window, 0) : 0, causal ? std::max<int64_t>(after, 0) : keys};
}

// Zero-extends one byte into each 16-bit or 32-bit lane. Without intrinsics, g++ 12 widens them one by one.
template <class Vector>
FI_INLINE Vector widen_bytes(const uint8_t* p) {
  constexpr bool kShorts = sizeof(Vector{}[0]) == 2;
#if defined(__AVX512F__)
  if constexpr (kShorts) return (Vector)_mm512_cvtepu8_epi16(load_bits<__m256i>(p));
  else return (Vector)_mm512_cvtepu8_epi32(load_bits<__m128i>(p));
#elif defined(__AVX2__)
  if constexpr (kShorts) return (Vector)_mm256_cvtepu8_epi16(load_bits<__m128i>(p));
  else return (Vector)_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load_bits<int64_t>(p)));
#else
  using EightBytes = uint8_t __attribute__((vector_size(8)));
  if constexpr (kShorts) return __builtin_convertvector(load_bits<EightBytes>(p), Vector);
  else return Vector{p[0], p[1], p[2], p[3]};
#endif
}

// Loads n bytes as a mask: all ones in the lanes whose byte is not zero.
FI_INLINE vi load_flags(const uint8_t* p, int n) {
  if (n == kLanes) return widen_bytes<vi>(p) != 0;
  uint8_t part[kLanes] = {};
  std::memcpy(part, p, n);
  return widen_bytes<vi>(part) != 0;
}

// Stores two vectors that came from arithmetic, so that any NaN in them is quiet and survives truncation.
template <class T>
FI_INLINE void store_pair(T* p, vf first, vf second) {
#if defined(__AVX512F__)
  if constexpr (std::is_same_v<T, bf16>) {  // Rounding, not memory, limits bf16; this takes 11 operations, not 16.
    const auto rounded = [](vf v) {
      const __mmask16 odd = _mm512_test_epi32_mask((__m512i)v, (__m512i)splat(0x10000));
      const __m512i half = _mm512_mask_blend_epi32(odd, (__m512i)splat(0x7fff), (__m512i)splat(0x8000));
      return _mm512_mask_add_epi32((__m512i)v, _mm512_cmp_ps_mask(v, v, _CMP_ORD_Q), (__m512i)v, half);
    };
    const vi high_halves = iota() * 0x40004 + 0x30001;
    return store_bits(p, _mm512_permutex2var_epi16(rounded(first), (__m512i)high_halves, rounded(second)));
  }
#endif
  store(p, first);
  store(p + kLanes, second);
}

// Like store_pair, with non-temporal stores that bypass the cache. `p` is aligned to a vector.
template <class T>
FI_INLINE void stream_pair(T* p, vf first, vf second) {
  T pair[2 * kLanes];
  store_pair(pair, first, second);
  for (size_t i = 0; i < 2 * kLanes; i += sizeof(vf) / sizeof(T)) stream(p + i, load_bits<vf>(pair + i));
}

// Writes result(i) for each vector of [0, count). `result` must compute a whole vector even for a short tail.
template <class T, class Result>
FI_INLINE void write_row(T* out, int64_t count, Result result) {
  int64_t i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) store_pair(out + i, result(i), result(i + kLanes));
  for (; i < count; i += kLanes) store(out + i, result(i), int(std::min<int64_t>(kLanes, count - i)));
}

// Fills `count` elements with `value`, which is converted once, outside the loop.
template <class T>
inline void fill(T* p, int64_t count, float value) {
  constexpr int64_t kCount = sizeof(vf) / sizeof(T);
  T pattern[kCount];
  for (int i = 0; i < kCount; i += kLanes) store(pattern + i, splat(value));
  if (count < kCount) {
    for (int64_t i = 0; i < count; ++i) p[i] = pattern[0];
    return;
  }
  const vf bits = load_bits<vf>(pattern);
  for (int64_t i = 0; i < count - kCount; i += kCount) store_bits(p + i, bits);
  store_bits(p + count - kCount, bits);
}

// Converts to floats the elements [offset, offset + count) of an operand whose dtype is known only at run time.
inline void to_float_row(float* out, const void* from, int64_t type, int64_t offset, int64_t count) {
  const auto convert = [&](const auto* row) {
    for_vectors(count, [&](int64_t i, int n) { store(out + i, load(row + i, n), n); });
  };
  if (type == kFp32) std::memcpy(out, static_cast<const float*>(from) + offset, count * sizeof(float));
  else if (type == kFp16) convert(static_cast<const fp16*>(from) + offset);
  else convert(static_cast<const bf16*>(from) + offset);
}

}  // namespace fi
