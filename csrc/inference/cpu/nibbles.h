// The weight formats that are stored four bits at a time (weights/quantized.py). A line has 8 inputs for each output:
// the first four in the low nibbles of its lane, and the others in the high ones. Activations are encoded as for Int8.
#pragma once

#include "cpu/formats.h"

namespace fi {

constexpr int32_t kNibbleMask = 0x0f0f0f0f;

FI_INLINE vi low_nibbles(vi v, vi mask = splat(kNibbleMask)) { return v & mask; }
#if defined(FI_NEON)
FI_INLINE vi high_nibbles(vi v, vi = vi{}) { return (vi)((uint8x16_t)v >> 4); }  // x86 has no shift of bytes.
#else
FI_INLINE vi high_nibbles(vi v, vi mask = splat(kNibbleMask)) { return (vi)((vu)v >> 4) & mask; }
#endif

// Format::bytes(at, plane, w) unpacks one vector of a line into two vectors of unsigned bytes.
template <class Format>
struct Nibbles : Int8 {
  static constexpr bool kUnpacks = true;
  static constexpr int kLines = kBlock / 8;

  template <int R, int V>
  static FI_INLINE void add_line(vi (&sums)[R][V], const char* weights, const Block* rows, int line, int64_t plane) {
    FI_UNROLL for (int v = 0; v < V; ++v) {
      if constexpr (R > 1) asm volatile("" ::: "memory");  // No registers are left to keep the activations in.
      vi w[2];
      Format::bytes(weights + v * sizeof(vi), plane, w);
      FI_UNROLL for (int r = 0; r < R; ++r) {
        const vi x[2] = {splat(rows[r].lanes[2 * line]), splat(rows[r].lanes[2 * line + 1])};
        if constexpr (Format::kSevenBits) sums[r][v] = dot8(sums[r][v], w[0], x[0], w[1], x[1]);
        else sums[r][v] = dot4(dot4(sums[r][v], w[0], x[0]), w[1], x[1]);
        pin(sums[r][v]);
      }
    }
  }

  // Unpacks `count` blocks of a panel, from `block` on, into a panel of Format::Wide, which many rows then share.
  static void widen(const char* panel, int64_t blocks, int64_t block, int64_t count, char* out) {
    const int64_t plane = blocks * kLines * kLineBytes;
    if constexpr (Format::kGrouped) {
      std::memcpy(out, panel + block * kPanel, group_bytes(count) * kPanel);
      panel += group_bytes(blocks) * kPanel, out += group_bytes(count) * kPanel;
    }
    const char* line = panel + block * kLines * kLineBytes;
    for (const char* end = line + count * kLines * kLineBytes; line < end; line += kLineBytes, out += 2 * kLineBytes) {
      FI_UNROLL for (int at = 0; at < kLineBytes; at += sizeof(vi)) {
        vi w[2];
        Format::bytes(line + at, plane, w);
        store_bits(out + at, w[0]), store_bits(out + kLineBytes + at, w[1]);
      }
    }
  }
};

struct WideInt4 : Int8 {
  static constexpr bool kGrouped = true;

  // The levels are stored with an offset of +64, which becomes -64 if dot4 subtracts 128 from them.
  static FI_INLINE int32_t start(const Block& block) { return block.start / (kDot4Centres ? -2 : 2); }
};

struct Int4 : Nibbles<Int4> {
  using Wide = WideInt4;
  static constexpr bool kGrouped = true, kSevenBits = true;

  static FI_INLINE int32_t start(const Block& block) { return block.start / 2; }  // The levels have an offset of +64.
  static FI_INLINE void bytes(const char* at, int64_t, vi (&w)[2]) {
    const vi stored = load_bits<vi>(at), levels = (repeat_table(kInt4Levels) ^ 0x40404040) & 0x7f7f7f7f;
    w[0] = look_up(levels, low_nibbles(stored)), w[1] = look_up(levels, high_nibbles(stored));
  }
};

// int8, with the high nibbles of a panel in one plane and the low ones in the next.
struct SplitInt8 : Nibbles<SplitInt8> {
  using Wide = Int8;
  static constexpr int kPlanes = 2, kPlanesRead = 2;
  static constexpr bool kSevenBits = false;

  static FI_INLINE void bytes(const char* at, int64_t plane, vi (&w)[2]) {
    const vu high = load_bits<vu>(at), low = load_bits<vu>(at + plane);
    w[0] = (vi)((high << 4 & 0xf0f0f0f0) | (low & 0x0f0f0f0f));
    w[1] = (vi)((high & 0xf0f0f0f0) | (low >> 4 & 0x0f0f0f0f));
  }
};

// Reads only SplitInt8's first plane, as if every low nibble were 7.5.
struct HighNibbles : Nibbles<HighNibbles> {
  static constexpr int kPlanes = 2;
  static constexpr bool kSevenBits = true;

  static FI_INLINE int32_t start(const Block& block) { return block.start / 128 * 241 / 32; }  // (128 - 7.5) / 16
  static FI_INLINE float scale(const Block& block) { return 16 * block.scale; }
  static FI_INLINE void bytes(const char* at, int64_t, vi (&w)[2]) {
    w[0] = low_nibbles(load_bits<vi>(at)), w[1] = high_nibbles(load_bits<vi>(at));
  }
};

}  // namespace fi
