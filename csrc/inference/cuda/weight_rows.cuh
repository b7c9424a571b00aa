// How a lane fetches its pack of a row of weights, in each format, and widens it for the tensor cores.
#pragma once

#include "cuda/pack.cuh"
#include "params/linear.h"

namespace fi {

template <class W>
struct WeightRow {
  const uint4* packs;

  FI_DEVICE WeightRow(const void* matrix, int64_t row, int width)
      : packs(static_cast<const uint4*>(matrix) + row * (width / kPerPack<W>)) {}

  FI_DEVICE Pack<W> fetch(int pack) const {
    const uint4 v = load_once(packs + pack);
    return {{v.x, v.y, v.z, v.w}};
  }
};

// The tag type of int4 weights, which come 16 to a pack, like int8 weights.
struct Nibble {
  uint8_t bits;
};

constexpr uint32_t four_levels(int first) {
  uint32_t bytes = 0;
  for (int i = 0; i < 4; ++i) bytes |= uint32_t(uint8_t(kInt4Levels[first + i])) << 8 * i;
  return bytes;
}
template <int kFirst>
constexpr uint32_t kFourLevels = four_levels(kFirst);

template <>
struct Pack<Nibble> {
  uint32_t words[2];
  int8_t scale;

  // Returns the levels of weight i and three others, as bytes: those of 0, 4, 1 and 5, or of 2, 6, 3 and 7, in each 8.
  // One __byte_perm looks up four nibbles among 8 bytes, so two cover the 16 levels, and a third picks between them by
  // each nibble's top bit.
  FI_DEVICE uint32_t levels_around(int i) const {
    const uint32_t nibbles = words[i / 8] >> i % 4 / 2 * 16, low_bits = nibbles & 0x7777;
    const uint32_t lower = __byte_perm(kFourLevels<0>, kFourLevels<4>, low_bits);
    const uint32_t upper = __byte_perm(kFourLevels<8>, kFourLevels<12>, low_bits);
    return __byte_perm(lower, upper, 0x3210 | (nibbles & 0x8888) >> 1);
  }

  FI_DEVICE float operator[](int i) const { return Pack<int8_t, 4>{{levels_around(i)}}[i % 2 * 2 + i / 4 % 2] * scale; }
};

template <>
struct WeightRow<Nibble> {
  int header;
  const uint2* packs;

  FI_DEVICE WeightRow(const void* matrix, int64_t row, int width)
      : header(int(group_bytes(width / int(kBlock)))),
        packs(static_cast<const uint2*>(matrix) + row * ((header + width / 2) / 8) + header / 8) {}

  FI_DEVICE Pack<Nibble> fetch(int pack) const {
    const uint2 v = load_once(packs + pack);
    return {{v.x, v.y}, reinterpret_cast<const int8_t*>(packs)[pack / int(kBlock / kPerPack<Nibble>) - header]};
  }
};

// The dtype that the tensor cores multiply. fp16 holds every int8 value exactly, and int4 values to a thousandth of
// their quantization error.
template <class W>
using Operand = std::conditional_t<sizeof(W) == 1, fp16, W>;

// Converts two signed bytes of a word to fp16. Each is put, plus 128, in the mantissa of 1024, since the conversion
// instruction is slow.
FI_DEVICE __half2 two_bytes(uint32_t word, int first, int second) {
  const uint32_t bits = __byte_perm(word ^ 0x80808080u, 0x64u, 0x4040 | first | second << 8);
  return __hsub2(__half2_raw{uint16_t(bits), uint16_t(bits >> 16)}, __half2_raw{0x6480, 0x6480});
}

FI_DEVICE uint32_t word_of(__half2_raw pair) { return pair.x | uint32_t(pair.y) << 16; }

// Returns weights 2i and 2i + 1 of a pack, as two operands in one word.
template <class W>
FI_DEVICE uint32_t operands(const Pack<W>& pack, int i) { return pack.words[i]; }

FI_DEVICE uint32_t operands(const Pack<int8_t>& pack, int i) {
  return word_of(two_bytes(pack.words[i / 2], i % 2 * 2, i % 2 * 2 + 1));
}

FI_DEVICE uint32_t operands(const Pack<Nibble>& pack, int i) {
  const __half2 levels = two_bytes(pack.levels_around(2 * i), i / 2 % 2, i / 2 % 2 + 2);
  return word_of(__hmul2(levels, two_bytes(uint8_t(pack.scale), 0, 0)));
}

}  // namespace fi
