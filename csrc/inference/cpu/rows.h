// Helpers for the row-wise kernels: norm, softmax and mask.
#pragma once

#include "cpu/simd.h"
#include "cpu/team.h"
#include "params/element.h"

namespace fi {

// Long rows are summed in blocks of this many values, so that the rounding error does not grow with their length.
constexpr int64_t kSumBlock = 2048;
// Loops take two vectors of floats at a time, which make one vector of a 16-bit type.
constexpr int64_t kPair = 2 * kLanes;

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

// Whether to write contiguous rows with non-temporal stores, which bypass the cache. For an output too large for the
// cache, they save reading its old contents. Every row must then be whole cache lines.
template <class T>
bool bypasses_cache(const T* out, int64_t rows, int64_t width) {
  constexpr int64_t kCacheBytes = 32 << 20;
  const int64_t row_bytes = width * sizeof(T);
  return rows * row_bytes >= kCacheBytes && (uintptr_t(out) | row_bytes) % 64 == 0;
}

template <bool kStreams, class V>
FI_INLINE void write_bits(void* p, V v) { kStreams ? stream(p, (vf)v) : store_bits(p, v); }

template <class T>
FI_INLINE void prefetch_pair(const T* p) {
  for (size_t i = 0; i < kPair; i += 64 / sizeof(T)) __builtin_prefetch(p + i);
}

// Rounds two vectors into one of a 16-bit type. They came from arithmetic, so any NaN is quiet and survives truncation.
template <class T>
FI_INLINE vi round_pair(vf first, vf second) {
  if constexpr (std::is_same_v<T, bf16>) {  // Rounding, not memory, would limit bf16.
#if defined(__AVX512BF16__)
    return join_bf16(first, second);
#elif defined(__AVX512F__)
    const auto rounded = [](vf v) {
      const __mmask16 odd = _mm512_test_epi32_mask((__m512i)v, (__m512i)splat(0x10000));
      const __m512i half = _mm512_mask_blend_epi32(odd, (__m512i)splat(0x7fff), (__m512i)splat(0x8000));
      return _mm512_mask_add_epi32((__m512i)v, _mm512_cmp_ps_mask(v, v, _CMP_ORD_Q), (__m512i)v, half);
    };
    const vi high_halves = iota() * 0x40004 + 0x30001;
    return (vi)_mm512_permutex2var_epi16(rounded(first), (__m512i)high_halves, rounded(second));
#elif defined(__AVX2__)
    using Halves = uint16_t __attribute__((vector_size(sizeof(vf))));
    constexpr uint8_t kLowHalvesFirst[16] = {0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15};
    const __m256i split = (__m256i)repeat_table(kLowHalvesFirst);
    const __m256i a = _mm256_shuffle_epi8((__m256i)first, split), b = _mm256_shuffle_epi8((__m256i)second, split);
    const __m256i low = _mm256_unpacklo_epi64(a, b), high = _mm256_unpackhi_epi64(a, b);
    // The carry of low + 0x7fff + (high & 1). The saturation and the maximum keep a NaN of all ones from wrapping.
    const __m256i carry = _mm256_srli_epi16(_mm256_avg_epu16(low, (__m256i)(((Halves)high & 1) | 0x7ffe)), 15);
    return (vi)_mm256_permute4x64_epi64(_mm256_max_epi16(_mm256_adds_epu16(high, carry), high), 0xd8);
#endif
  }
#if defined(__AVX512F__)
  return (vi)_mm512_inserti64x4(_mm512_castsi256_si512(narrow((T*)nullptr, first)), narrow((T*)nullptr, second), 1);
#elif defined(__AVX2__)
  return (vi)_mm256_set_m128i(_mm256_cvtps_ph(second, 0), _mm256_cvtps_ph(first, 0));
#else
  T pair[kPair];
  store(pair, first), store(pair + kLanes, second);
  return load_bits<vi>(pair);
#endif
}

template <bool kStreams = false, class T>
FI_INLINE void store_pair(T* p, vf first, vf second) {
  if constexpr (sizeof(T) == 4) write_bits<kStreams>(p, first), write_bits<kStreams>(p + kLanes, second);
  else write_bits<kStreams>(p, round_pair<T>(first, second));
}

// Writes result(i) for each vector of [0, count). `result` must compute a whole vector even for a short tail.
template <bool kStreams = false, class T, class Result>
FI_INLINE void write_row(T* out, int64_t count, Result result) {
  int64_t i = 0;
  for (; i + kPair <= count; i += kPair) store_pair<kStreams>(out + i, result(i), result(i + kLanes));
  for (; i < count; i += kLanes) store(out + i, result(i), int(std::min<int64_t>(kLanes, count - i)));
}

// Fills `count` elements with `value`, which is converted once, outside the loop.
template <bool kStreams = false, class T>
FI_INLINE void fill(T* p, int64_t count, float value) {
  constexpr int64_t kCount = sizeof(vf) / sizeof(T);
  const T rounded = from_float<T>(value);
  if (count < kCount) return void(std::fill_n(p, count, rounded));
  const vu bits = vu{} + (sizeof(T) == 4 ? load_bits<uint32_t>(&value) : load_bits<uint16_t>(&rounded) * 0x10001u);
  for (int64_t i = 0; i < count - kCount; i += kCount) write_bits<kStreams>(p + i, bits);
  write_bits<kStreams>(p + count - kCount, bits);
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
