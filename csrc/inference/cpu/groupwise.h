// The traits of the groupwise formats (params/groupwise.h). A line is half a block: 32 inputs of each output.
//
// These weights cannot be rotated, so nothing spreads the activations' outliers. Each 16 activations therefore get a
// scale of their own. Integer sums then last only a few instructions, so the registers hold a line's unpacked weights
// instead, and the rows' totals pass by them in L1.
#pragma once

#include <algorithm>
#include <utility>

#include "cpu/nibbles.h"

namespace fi {

template <int kVariant>
struct Groupwise : BaseFormat {
  static constexpr GroupwiseFormat kFormat = groupwise_format(kVariant);
  static constexpr bool kTotalsInMemory = true, kReorders = true;
  static constexpr int kLines = 2, kWordBytes = kPanel * 4, kLineBytes = kFormat.block_words() * kWordBytes / kLines;
  static constexpr int kScaleInputs = 16, kScales = kBlock / kScaleInputs;
  // The dot products take a level plus kZero, which is an unsigned number of kBits.
  static constexpr int kBits = kFormat.table == kIq4Table ? 8 : kFormat.table == kFp4Table ? 5 : kFormat.bits;
  static constexpr int kZero = 1 << (kBits - 1);
  static constexpr float kUncancelledZero = kBits == 8 && kDot4Centres ? 0 : kZero;
  static constexpr int kLineGroups = kFormat.group == kScaleInputs ? 2 : 1;

  using Sum = vf;
  struct Block {
    int32_t lanes[kBlock / 4];
    float scales[kScales];
    // The sum of the rounded activations of each group of weights in a line, at the index of its first scale. For a
    // format without offsets it is multiplied by -kUncancelledZero.
    float sums[kScales];
  };

  // kLanes scales share their reductions and their division.
  static FI_INLINE void encode(FloatBlock* x, int count, Block* out, int stride) {
    constexpr int kVectors = kScaleInputs / kLanes, kBlocks = kLanes / kScales;
    for (int first = 0; first < count; first += kBlocks, out += kBlocks * stride) {
      const int blocks = std::min(kBlocks, count - first);
      const auto values = [&](int scale, int i) {
        return x[first + std::min(scale / kScales, blocks - 1)][scale % kScales * kVectors + i];
      };
      vf each[kLanes];
      FI_UNROLL for (int s = 0; s < kLanes; ++s) {
        each[s] = vf{};
        FI_UNROLL for (int i = 0; i < kVectors; ++i) each[s] = vmax(each[s], int8_bound<kBits == 8>(values(s, i)));
      }
      const vf bounds = max_each(each), factors = bounds > 1e-30f ? 127.0f / bounds : vf{};
      FI_UNROLL for (int s = 0; s < kLanes; ++s) {
        int8_t* codes = reinterpret_cast<int8_t*>(out + std::min(s / kScales, blocks - 1) * stride);
        each[s] = vf{};
        FI_UNROLL for (int i = 0; i < kVectors; ++i) {
          vf scaled = values(s, i) * factors[s];
          pin(scaled);
          store_bytes(codes + s % kScales * kScaleInputs + i * kLanes, nearest_integers(scaled));
          each[s] += scaled + kRounder - kRounder;
        }
      }
      const vf scales = bounds * (1.0f / 127);
      vf sums = sum_each(each) * scales;  // A NaN or an infinity reaches the result through these.
      if constexpr (kLineGroups == 1) sums += swap_lanes<1>(sums);
      if constexpr (!kFormat.has_offsets) sums *= -kUncancelledZero;
      for (int b = 0; b < blocks; ++b)
        FI_UNROLL for (int s = 0; s < kScales; ++s)
          out[b * stride].scales[s] = scales[b * kScales + s], out[b * stride].sums[s] = sums[b * kScales + s];
    }
  }

  template <int R, int V>
  static FI_INLINE void add_line(vf (&totals)[R][V], const char* weights, const Block* rows, int line, int64_t) {
    constexpr int kAtOnce = kRegisters / 16;  // Vectors of outputs whose weights fit the registers.
    const char* block = weights - line * kLineBytes;
    _Pragma("GCC unroll 1") for (int first = 0; first < V; first += kAtOnce) {
      Line w[kAtOnce];
      FI_UNROLL for (int v = 0; v < kAtOnce; ++v) {
        w[v] = unpack(block + (first + v) * sizeof(vi), line);
        if constexpr (kFormat.has_offsets)  // The offset also takes the zero off the codes.
          FI_UNROLL for (int g = 0; g < kLineGroups; ++g)
            multiply_add(w[v].offsets[g], w[v].scales[g], splat(-kUncancelledZero));
      }
      // Each sum is scaled kLag sums after it was begun. In plain order the processor could not look far enough ahead.
      constexpr int kLag = R > 1 ? 2 : 0;
      vi sums[2 * R][kAtOnce];
      vf partial[kAtOnce];
      FI_UNROLL for (int i = 0; i < 2 * R + kLag; ++i) {
        FI_UNROLL for (int v = 0; v < kAtOnce; ++v) {
          if (i < 2 * R) sums[i][v] = dot(w[v].codes[i % 2], rows[i / 2].lanes + 8 * line + i % 2 * 4);
          if (R > 1 && i < 2 * R) pin(sums[i][v]);
          if (const int j = i - kLag; j >= 0)
            add_sum(totals[j / 2][first + v], partial[v], sums[j][v], w[v], rows[j / 2], line, j % 2);
        }
        if constexpr (R > 1) asm volatile("" ::: "memory");
      }
    }
  }

  // Writes the 32 weights of a line that belong to one `lane` of the outputs.
  static void decode(const char* block, int line, int lane, float* out) {
    const Line w = unpack(block, line);
    for (int i = 0; i < kBlock / kLines; ++i) {
      const int code = w.codes[i / kScaleInputs][i / 4 % 4][lane] >> i % 4 * 8 & 0xff, g = i / kScaleInputs % kLineGroups;
      out[i] = w.scales[g][lane] * float(code - kZero) + w.offsets[g][lane];
    }
  }

 private:
  // The weights of one line, for a vector of outputs: scale * (code - kZero) + offset.
  struct Line {
    vi codes[2][4];
    vf scales[kLineGroups], offsets[kLineGroups];
  };

  // `block` points at the outputs' lanes in a block's first word.
  static FI_INLINE Line unpack(const char* block, int line) {
    Line w;
    const char* codes = block + line * kFormat.bits * kWordBytes;
    const auto word = [&](int index) { return load_bits<vi>(codes + index * kWordBytes); };
    FI_UNROLL for (int quad = 0; quad < 8; ++quad) {
      vi& code = w.codes[quad / 4][quad % 4];
      constexpr int kRunQuads = kFormat.run_inputs() / 4, kHighBits = kFormat.bits - 4;
      const int run = quad / kRunQuads * kFormat.run_words(), in_run = quad % kRunQuads;
      if constexpr (kFormat.bits == 8) code = word(quad);
      else code = quad % 2 ? high_nibbles(word(run + in_run / 2)) : low_nibbles(word(run + in_run / 2));
      if constexpr (kFormat.table != kNoTable) code = look_up(repeat_table(kTable.levels), code);
      if constexpr (kHighBits == 1 || kHighBits == 2) {
        const vu high = (vu)word(run + kFormat.run_words() - 1);
        const int shift = 4 - in_run * kHighBits;
        code |= (vi)((shift >= 0 ? high << shift : high >> -shift) & (0x10101010 * ((1 << kHighBits) - 1)));
      }
    }
    FI_UNROLL for (int g = 0; g < kLineGroups; ++g) {
      const int group = line * kFormat.block_groups() / 2 + g;
      w.scales[g] = half(block, group);
      w.offsets[g] = kFormat.has_offsets ? half(block, kFormat.block_groups() + group) : vf{};
    }
    return w;
  }

  static constexpr struct Table {
    uint8_t levels[16] = {};
    constexpr Table() {
      for (int code = 0; code < 16; ++code) levels[code] = uint8_t(table_level(kFormat.table, code) + kZero);
    }
  } kTable{};

  // Reads a block's fp16 number `index`. The load puts it in the upper half of each lane, and the shift and mask then
  // make it an fp32 number that is 2^112 times too small.
  static FI_INLINE vf half(const char* block, int index) {
    const vi bits = load_bits<vi>(block + (kFormat.code_words() + index / 2) * kWordBytes + index % 2 * 2 - 2);
    return (vf)((vu)(bits >> 3) & 0x8fffe000) * 0x1p112f;
  }

  static FI_INLINE vi dot(const vi (&codes)[4], const int32_t* lanes) {
    const vi x[4] = {splat(lanes[0]), splat(lanes[1]), splat(lanes[2]), splat(lanes[3])};
    vi sum{};
    if constexpr (kBits <= 5) sum = dot16(codes, x);
    else if constexpr (kBits == 6) sum = dot8(dot8(sum, codes[0], x[0], codes[1], x[1]), codes[2], x[2], codes[3], x[3]);
    else FI_UNROLL for (int i = 0; i < 4; ++i) sum = dot4(sum, codes[i], x[i]), pin(sum);
    return sum;
  }

  // The FMAs are explicit, so that all tiles round alike however they are compiled.
  static FI_INLINE void add_sum(vf& total, vf& partial, vi sum, const Line& w, const Block& x, int line, int half) {
    const int index = 2 * line + half, group = half % kLineGroups;
    const vf products = to_floats(sum), scale = splat(x.scales[index]);
    if (group != half) multiply_add(partial, products, scale);
    else if (kFormat.has_offsets) partial = products * scale;
    else multiply_add(partial = splat(x.sums[index]), products, scale);
    if (kLineGroups == 1 && half == 0) return;
    vf result = total;
    if (kFormat.has_offsets) multiply_add(result, w.offsets[group], splat(x.sums[index]));
    multiply_add(result, partial, w.scales[group]);
    total = result;
  }
};

// Calls `visit` with a Groupwise<variant>.
template <int kVariant = 0, class Visit>
void with_groupwise(int64_t variant, Visit visit) {
  if (variant == kVariant) return visit(Groupwise<kVariant>{});
  if constexpr (kVariant + 1 < kGroupwiseVariants) with_groupwise<kVariant + 1>(variant, visit);
}

}  // namespace fi
