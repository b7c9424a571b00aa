// How a lane fetches its pack of a row of weights, in each format, and widens it for the tensor cores.
#pragma once

#include <cstring>

#include "cuda/pack.cuh"
#include "params/linear.h"

namespace fi {

// The packs that a lane has in flight for each row. Four packs of 16 bytes make 32 KB a block, and larger packs would
// not fit in the registers.
template <class W>
constexpr int kDepth = sizeof(Pack<W>) > 16 ? 2 : 4;

// What the tag type W leaves open about a format, which is nothing unless it is groupwise. The host fills it in and
// passes it to the kernel, whose instructions then read it from constant memory.
template <class W>
struct RowFormat {
  explicit RowFormat(int64_t) {}

  FI_DEVICE const Pack<W>& unpack(const Pack<W>& pack) const { return pack; }
};

template <class W>
struct WeightRow {
  const uint4* packs;

  FI_DEVICE WeightRow(const void* matrix, int64_t row, int width, const RowFormat<W>&)
      : packs(static_cast<const uint4*>(matrix) + row * (width / kPerPack<W>)) {}

  FI_DEVICE const void* address(int pack) const { return packs + pack; }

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

// Looks up the low four nibbles in a table of 16 bytes. One __byte_perm looks them up among 8 bytes, so two cover the
// table, and a third picks between them by each nibble's top bit.
FI_DEVICE uint32_t look_up(uint32_t nibbles, const uint32_t (&table)[4]) {
  const uint32_t low_bits = nibbles & 0x7777;
  const uint32_t lower = __byte_perm(table[0], table[1], low_bits), upper = __byte_perm(table[2], table[3], low_bits);
  return __byte_perm(lower, upper, 0x3210 | (nibbles & 0x8888) >> 1);
}

template <>
struct Pack<Nibble> {
  uint32_t words[2];
  int8_t scale;

  // Returns the levels of weight i and three others, as bytes: those of 0, 4, 1 and 5, or of 2, 6, 3 and 7, in each 8.
  FI_DEVICE uint32_t levels_around(int i) const {
    return look_up(words[i / 8] >> i % 4 / 2 * 16, {kFourLevels<0>, kFourLevels<4>, kFourLevels<8>, kFourLevels<12>});
  }

  FI_DEVICE float operator[](int i) const { return Pack<int8_t, 4>{{levels_around(i)}}[i % 2 * 2 + i / 4 % 2] * scale; }
};

template <>
struct WeightRow<Nibble> {
  int header;
  const uint2* packs;

  FI_DEVICE WeightRow(const void* matrix, int64_t row, int width, const RowFormat<Nibble>&)
      : header(int(group_bytes(width / int(kBlock)))),
        packs(static_cast<const uint2*>(matrix) + row * ((header + width / 2) / 8) + header / 8) {}

  FI_DEVICE const void* address(int pack) const { return packs + pack; }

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

// The groupwise formats (params/groupwise.h) have a tag type for each way to turn codes into levels. The size of a
// group, the offsets, the table and the number of high bits are in the RowFormat.
enum CodeKind {
  kNibbleCodes,  // 4 bits.
  kTableCodes,   // 4 bits that index a table. These formats have no offsets.
  kWideCodes,    // 5, 6 or 8 bits.
};

template <CodeKind kKind>
struct Groupwise {
  uint8_t bits;
};

constexpr int kBlockPacks = kBlock / kPerPack<uint8_t>;

template <class W>
constexpr bool kGroupwise = false;
template <CodeKind kKind>
constexpr bool kGroupwise<Groupwise<kKind>> = true;

// Calls `run` with a value of the variant's tag type.
template <class Run>
void with_groupwise_tag(int64_t variant, Run run) {
  const GroupwiseFormat format = groupwise_format(variant);
  if (format.bits > 4) run(Groupwise<kWideCodes>{});
  else if (format.table != kNoTable) run(Groupwise<kTableCodes>{});
  else run(Groupwise<kNibbleCodes>{});
}

// 16 weights, which always lie in one group, exactly as they were loaded: any arithmetic would wait for the loads.
template <CodeKind kKind>
struct Pack<Groupwise<kKind>> {
  // With 5 or 6 bits: two words of nibbles, the run's word of high bits, and `first_high_bit`.
  uint32_t words[kKind == kWideCodes ? 4 : 2];
  uint32_t scale, offset;  // The bits of fp16 values.
};

FI_DEVICE __half2 pair_of(uint32_t word) {
  __half2_raw pair;
  memcpy(&pair, &word, sizeof word);
  return pair;
}

// A groupwise pack with an unsigned byte for each weight, which is its level plus `zero`.
template <CodeKind kKind>
struct Levels {
  static constexpr bool kLookedUp = kKind == kTableCodes;
  // A nibble becomes the float 128 + code in one instruction. Its excess over the level is subtracted from whole sums.
  static constexpr float kExcess = kKind == kNibbleCodes ? 128 + 8 : 0;

  uint32_t words[4], scale, offset, zero;

  // `look_up` leaves each 8 weights in the order 0, 4, 1, 5, 2, 6, 3, 7.
  FI_DEVICE uint32_t word(int i) const { return words[kLookedUp ? i / 8 * 2 + i % 4 / 2 : i / 4]; }
  FI_DEVICE static constexpr int byte(int i) { return kLookedUp ? i % 2 * 2 + i / 4 % 2 : i % 4; }

  // Returns the level of weight i, plus kExcess.
  FI_DEVICE float operator[](int i) const {
    constexpr uint32_t k128 = 0x43000000, kTwoTo23 = 0x4b000000;  // Bytes 2 and 0 of these floats count in ones.
    if constexpr (kKind == kNibbleCodes) return __uint_as_float(__byte_perm(word(i), k128, 0x7044 | byte(i) << 8));
    else return __uint_as_float(__byte_perm(word(i), kTwoTo23, 0x7440 | byte(i))) - __uint_as_float(kTwoTo23 | zero);
  }

  // Returns the sum of weight i times x[i], given the sums of (*this)[i] * x[i] and of x[i].
  FI_DEVICE float apply_group(float level_sum, float x_sum) const {
    if constexpr (kExcess != 0) level_sum -= kExcess * x_sum;
    const float scaled = __low2float(pair_of(scale)) * level_sum;
    return kLookedUp ? scaled : scaled + __low2float(pair_of(offset)) * x_sum;
  }
};

// Returns weights 2i and 2i + 1 as fp16. The levels are exact, as in `two_bytes`, so each weight is rounded once.
template <CodeKind kKind>
FI_DEVICE uint32_t operands(const Levels<kKind>& w, int i) {
  const uint32_t bits = __byte_perm(w.word(2 * i), 0x64u, 0x4040 | w.byte(2 * i) | w.byte(2 * i + 1) << 8);
  const __half2 levels = __hsub2(pair_of(bits), pair_of((0x6400 | w.zero) * 0x10001));
  return word_of(__hfma2(levels, __low2half2(pair_of(w.scale)), __low2half2(pair_of(w.offset))));
}

template <CodeKind kKind>
struct RowFormat<Groupwise<kKind>> {
  int bits, block_words;
  int group_shift;   // Pack number j of a block is in its group j >> group_shift.
  int offset_after;  // A group's offset is this many halves after its scale, or 0 if there is none.
  uint32_t table[4] = {};

  explicit RowFormat(int64_t variant) {
    const GroupwiseFormat format = groupwise_format(variant);
    bits = format.bits, block_words = format.block_words(), group_shift = format.group / 32;
    offset_after = format.has_offsets ? format.block_groups() : 0;
    for (int code = 0; kKind == kTableCodes && code < 16; ++code)
      table[code / 4] |= uint32_t(table_level(format.table, code) + 128) << code % 4 * 8;
  }

  FI_DEVICE int code_bits() const { return kKind == kWideCodes ? bits : 4; }

  FI_DEVICE Levels<kKind> unpack(const Pack<Groupwise<kKind>>& pack) const {
    Levels<kKind> levels{{}, pack.scale, pack.offset, kKind == kTableCodes ? 128u : 1u << (code_bits() - 1)};
    FI_UNROLL
    for (int i = 0; i < 4; ++i) {
      uint32_t& word = levels.words[i];
      if constexpr (kKind == kTableCodes) word = look_up(pack.words[i / 2] >> i % 2 * 16, table);
      else word = pack.words[i / 2] >> i % 2 * 4 & 0x0f0f0f0f;
      if constexpr (kKind == kWideCodes) {
        const uint32_t high_bits = pack.words[2] >> (bits == 8 ? 0 : pack.words[3]) >> i * (bits - 4) << 4;
        word = bits == 8 ? pack.words[i] : word | (high_bits & (bits == 5 ? 0x10101010 : 0x30303030));
      }
    }
    return levels;
  }
};

// Rows are aligned only to words, so a pack takes several loads, which mostly hit the same cache lines. A lane takes
// the pack at the same `place` of every block, so that each load's address is one multiply-add.
template <CodeKind kKind>
struct WeightRow<Groupwise<kKind>> {
  const RowFormat<Groupwise<kKind>>& format;
  const uint32_t *codes, *third_word;
  const uint16_t *scale, *offset;
  uint32_t first_high_bit;  // Where the pack's high bits begin in each byte of their word.

  FI_DEVICE WeightRow(const void* matrix, int64_t row, int width, const RowFormat<Groupwise<kKind>>& format,
                      unsigned place = threadIdx.x % kBlockPacks)
      : format(format) {
    const int bits = format.code_bits();
    const unsigned row_words = width / int(kBlock) * format.block_words;
    const uint32_t* start = static_cast<const uint32_t*>(matrix) + size_t(unsigned(row)) * row_words;
    // With 5 bits, two packs share a run, and its word of high bits follows both.
    first_high_bit = bits == 5 ? place % 2 * 4 : 0;
    codes = opaque(start + place * bits / 2);
    third_word = opaque(codes + (bits == 5 && place % 2 == 0 ? 4 : 2));
    scale = opaque(reinterpret_cast<const uint16_t*>(start + 2 * bits) + (place >> format.group_shift));
    offset = opaque(scale + format.offset_after);
  }

  template <class T>
  FI_DEVICE const T* in_block_of(int pack, const T* in_first_block) const {
    return in_first_block + size_t(unsigned(pack) / kBlockPacks * format.block_words) * (4 / sizeof(T));
  }

  FI_DEVICE const void* address(int pack) const { return in_block_of(pack, codes); }

  FI_DEVICE Pack<Groupwise<kKind>> fetch(int pack) const {
    const auto get = [&](const auto* from, int index = 0) { return load_streaming(in_block_of(pack, from) + index); };
    Pack<Groupwise<kKind>> loaded{{get(codes), get(codes, 1)}, get(scale), 0};
    if constexpr (kKind == kWideCodes)
      loaded.words[2] = get(third_word), loaded.words[3] = format.bits == 8 ? get(codes, 3) : first_high_bit;
    if (kKind != kTableCodes && format.offset_after) loaded.offset = get(offset);
    return loaded;
  }
};

}  // namespace fi
