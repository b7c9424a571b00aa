// Vectorized loads and stores. A pack of adjacent elements moves in one access if it is complete and aligned, and
// otherwise element by element.
#pragma once

#include <type_traits>

#include "cuda/team.cuh"
#include "params/element.h"

namespace fi {

template <class T>
constexpr int kPerPack = 16 / sizeof(T);
template <class T>
using Bits = std::conditional_t<sizeof(T) == 4, uint32_t, std::conditional_t<sizeof(T) == 2, uint16_t, uint8_t>>;

template <class T>
__host__ FI_DEVICE T from_float(float value) {
  if constexpr (std::is_same_v<T, fp16>) return __float2half_rn(value);
  else if constexpr (std::is_same_v<T, bf16>) return __float2bfloat16_rn(value);
  else return value;
}

// Returns the power of two that brings `largest` just below 2^15, so that fp16 neither overflows nor loses small rows.
FI_DEVICE float scale_for_fp16(float largest) {
  return __uint_as_float(uint32_t(most(int(__float_as_uint(largest) >> 23) - 14, 1)) << 23);
}

// Elements stay packed until they are used, so a thread can load several packs before it waits for the first.
// Indices must be known at compile time, or the words would leave the registers.
template <class T, int N = kPerPack<T>>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Pack {
  static constexpr int kPerWord = 4 / sizeof(T);
  uint32_t words[N / kPerWord];

  FI_DEVICE static constexpr int shift(int i) { return i % kPerWord * 8 * sizeof(T); }
  FI_DEVICE Bits<T> bits(int i) const { return Bits<T>(words[i / kPerWord] >> shift(i)); }

  FI_DEVICE float operator[](int i) const {
    const uint32_t word = words[i / kPerWord];
    if constexpr (std::is_same_v<T, fp16>) return __half2float(__ushort_as_half(bits(i)));
    else if constexpr (std::is_same_v<T, bf16>) return __uint_as_float(i % 2 ? word & 0xffff0000u : word << 16);
    // The integer conversion is a slow instruction. Instead, put byte + 128 in the mantissa of 2^23, and subtract.
    else if constexpr (std::is_same_v<T, int8_t>)
      return __uint_as_float(__byte_perm(word ^ 0x80808080u, 0x4b000000u, 0x7440 + i % 4)) - 8388736.0f;
    else if constexpr (std::is_same_v<T, uint8_t>) return bits(i) ? 1.0f : 0.0f;
    else return __uint_as_float(word);
  }

  FI_DEVICE static Pack rounded(const float (&values)[N]) {
    Pack pack;
    FI_UNROLL
    for (int i = 0; i < N / kPerWord; ++i) {
      if constexpr (std::is_same_v<T, fp16>) {
        const __half2_raw pair = __floats2half2_rn(values[2 * i], values[2 * i + 1]);
        pack.words[i] = pair.x | uint32_t(pair.y) << 16;
      } else if constexpr (std::is_same_v<T, bf16>) {
        const __nv_bfloat162_raw pair = __floats2bfloat162_rn(values[2 * i], values[2 * i + 1]);
        pack.words[i] = pair.x | uint32_t(pair.y) << 16;
      } else {
        pack.words[i] = __float_as_uint(values[i]);
      }
    }
    return pack;
  }
};

// Loads the first `count` of N elements, with zeros after them. `count` may be above N, or below zero.
template <int N, class T>
FI_DEVICE Pack<T, N> load(const T* from, int count) {
  using P = Pack<T, N>;
  if (count >= N && reinterpret_cast<uintptr_t>(from) % alignof(P) == 0) return *reinterpret_cast<const P*>(from);
  P pack{};
  if (count > 0) {
    FI_UNROLL
    for (int i = 0; i < N; ++i)
      if (i < count) pack.words[i / P::kPerWord] |= uint32_t(reinterpret_cast<const Bits<T>*>(from)[i]) << P::shift(i);
  }
  return pack;
}

template <class T, int N>
FI_DEVICE void store(T* to, const Pack<T, N>& pack, int count) {
  if (count >= N && reinterpret_cast<uintptr_t>(to) % alignof(Pack<T, N>) == 0) {
    // Given a plain assignment, the compiler shares its last word with the branch below, and splits it into four.
    static_assert(sizeof pack == 16 || sizeof pack == 8);
    const auto& w = pack.words;
    if constexpr (sizeof pack == 16) __stwb(reinterpret_cast<uint4*>(to), uint4{w[0], w[1], w[2], w[3]});
    else __stwb(reinterpret_cast<uint2*>(to), uint2{w[0], w[1]});
  } else if (count > 0) {
    FI_UNROLL
    for (int i = 0; i < N; ++i)
      if (i < count) reinterpret_cast<Bits<T>*>(to)[i] = pack.bits(i);
  }
}

template <class T, int N>
FI_DEVICE void write(T* to, const float (&values)[N], int count) { store(to, Pack<T, N>::rounded(values), count); }

template <class T, int N>
FI_DEVICE void widen(float (&values)[N], const Pack<T, N>& pack) {
  FI_UNROLL
  for (int i = 0; i < N; ++i) values[i] = pack[i];
}

template <class T, int N>
FI_DEVICE void read(float (&values)[N], const T* from, int count) { widen(values, load<N>(from, count)); }

// Like `read`, for a floating-point operand whose dtype is known only at run time.
template <int N>
FI_DEVICE void read_any(float (&values)[N], const void* base, int64_t type, int64_t offset, int count) {
  if (type == kFp32) return read(values, static_cast<const float*>(base) + offset, count);
  const Pack<bf16, N> pack = load<N>(static_cast<const bf16*>(base) + offset, count);
  FI_UNROLL
  for (int i = 0; i < N; ++i) values[i] = type == kBf16 ? pack[i] : __half2float(__ushort_as_half(pack.bits(i)));
}

// Clamps a 64-bit element count to the int that `load` and `store` take.
FI_DEVICE int narrow(int64_t count) { return int(least<int64_t>(most<int64_t>(count, 0), 1 << 30)); }

// The 64-point Hadamard rotation (weights/quantized.py), over 16 lanes of 4 values. The whole warp must call it.
FI_DEVICE void hadamard(float (&v)[4]) {
  const float a = v[0] + v[1], b = v[0] - v[1], c = v[2] + v[3], d = v[2] - v[3];
  v[0] = (a + c) / 8, v[1] = (b + d) / 8, v[2] = (a - c) / 8, v[3] = (b - d) / 8;
  FI_UNROLL
  for (int distance = 1; distance < 16; distance *= 2) {
    FI_UNROLL
    for (int i = 0; i < 4; ++i) v[i] = exchange(v[i], distance) + (threadIdx.x & distance ? -v[i] : v[i]);
  }
}

}  // namespace fi
