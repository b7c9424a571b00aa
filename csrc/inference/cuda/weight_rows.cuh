// How a lane fetches its pack of a row of weights, in each format.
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

// Stands for int4 weights, which come 16 to a pack, as int8's do.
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

  // A permutation looks up four nibbles among 8 bytes, so two do, and a third picks by each nibble's top bit.
  FI_DEVICE float operator[](int i) const {
    const uint32_t nibbles = words[i / 8] >> i % 4 / 2 * 16, low_bits = nibbles & 0x7777;
    const uint32_t lower = __byte_perm(kFourLevels<0>, kFourLevels<4>, low_bits);
    const uint32_t upper = __byte_perm(kFourLevels<8>, kFourLevels<12>, low_bits);
    const Pack<int8_t, 4> levels{{__byte_perm(lower, upper, 0x3210 | (nibbles & 0x8888) >> 1)}};
    return levels[i % 2 * 2 + i / 4 % 2] * scale;
  }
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

}  // namespace fi
