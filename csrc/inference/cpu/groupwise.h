// The traits of the groupwise formats (params/groupwise.h). A line is half a block: 32 inputs of each output.
//
// These weights cannot be rotated, so nothing spreads the activations' outliers. Each 16 activations therefore get a
// scale of their own. Integer sums then last only a few instructions, so the registers hold a run's unpacked weights
// instead, and the rows' totals pass by them in L1.
#pragma once

#include <algorithm>
#include <utility>

#include "cpu/nibbles.h"

namespace fi {

template <int kVariant>
struct Groupwise : BaseFormat {
  static constexpr GroupwiseFormat kFormat = groupwise_format(kVariant);
  static constexpr bool kTotalsInMemory = true, kUnpacks = true, kReorders = true;
  static constexpr int kLines = 2, kWordBytes = kPanel * 4, kLineBytes = kFormat.block_words() * kWordBytes / kLines;
  static constexpr int kScaleInputs = 16, kScales = kBlock / kScaleInputs;
  // The dot products take a level plus kZero, which is an unsigned number of kBits.
  static constexpr int kBits = kFormat.table == kIq4Table ? 8 : kFormat.table == kFp4Table ? 5 : kFormat.bits;
  static constexpr int kZero = 1 << (kBits - 1);
  static constexpr float kUncancelledZero = kBits == 8 && kDot4Centres ? 0 : kZero;
  static constexpr int kRunScales = kFormat.run_inputs() / kScaleInputs, kLineRuns = 2 / kRunScales;

  using Sum = vf;
  struct Block {
    int32_t lanes[kBlock / 4];
    float scales[kScales];
    // The sum of each run's rounded activations, at the index of its first scale. For a format without offsets it is
    // multiplied by -kUncancelledZero.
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
      if constexpr (kRunScales == 2) sums += swap_lanes<1>(sums);
      if constexpr (!kFormat.has_offsets) sums *= -kUncancelledZero;
      for (int b = 0; b < blocks; ++b)
        FI_UNROLL for (int s = 0; s < kScales; ++s)
          out[b * stride].scales[s] = scales[b * kScales + s], out[b * stride].sums[s] = sums[b * kScales + s];
    }
  }

  template <int R, int V>
  static FI_INLINE void add_line(vf (&totals)[R][V], const char* weights, const Block* rows, int line, int64_t) {
    const char* block = weights - line * kLineBytes;
    _Pragma("GCC unroll 1") for (int first = 0; first < V; first += kAtOnce<R>)
      FI_UNROLL for (int run = 0; run < kLineRuns; ++run) add_run(totals, first, block, rows, line, run);
  }

  // Writes the 64 weights of a block that belong to one `lane` of the outputs.
  static void decode(const char* block, int lane, float* out) {
    for (int line = 0; line < kLines; ++line)
      for (int run = 0; run < kLineRuns; ++run) {
        const Run w = unpack(block, line, run);
        for (int i = 0; i < kFormat.run_inputs(); ++i) {
          const int code = w.codes[i / kScaleInputs][i / 4 % 4][lane] >> i % 4 * 8 & 0xff;
          *out++ = w.scale[lane] * float(code - kZero) + w.offset[lane];
        }
      }
  }

 private:
  // Vectors of outputs whose weights fit the registers. A single row uses each weight once, and so keeps none.
  template <int R>
  static constexpr int kAtOnce = R == 1 ? 2 : kRegisters / 16;

  // The weights of one run, for a vector of outputs: scale * (code - kZero) + offset.
  struct Run {
    vi codes[kRunScales][4];
    vf scale, offset;
  };

  // Multiplies all rows by a run of the kAtOnce vectors of outputs from `first` on.
  template <int R, int V>
  static FI_INLINE void add_run(vf (&totals)[R][V], int first, const char* block, const Block* rows, int line,
                                int run) {
    Run w[kAtOnce<R>];
    FI_UNROLL for (int v = 0; v < kAtOnce<R>; ++v) {
      w[v] = unpack(block + (first + v) * sizeof(vi), line, run);
      // The offset also takes the zero off the codes.
      if constexpr (kFormat.has_offsets) multiply_add(w[v].offset, w[v].scale, splat(-kUncancelledZero));
    }
    // Each sum is scaled kLag sums after it was begun. In plain order the processor could not look far enough ahead.
    constexpr int kLag = R == 1 ? 1 : 2, kSums = R * kRunScales;
    const int first_scale = line * kScales / kLines + run;
    vi sums[kSums][kAtOnce<R>];
    vf partial[kAtOnce<R>];
    FI_UNROLL for (int i = 0; i < kSums + kLag; ++i) {
      FI_UNROLL for (int v = 0; v < kAtOnce<R>; ++v) {
        if (const int part = i % kRunScales; i < kSums) {
          sums[i][v] = dot(w[v].codes[part], rows[i / kRunScales].lanes + 4 * (first_scale + part));
          if constexpr (R > 1) pin(sums[i][v]);
        }
        if (const int j = i - kLag, row = j / kRunScales; j >= 0)
          add_sum(totals[row][first + v], partial[v], sums[j][v], w[v], rows[row], first_scale, j % kRunScales);
      }
      if constexpr (R > 1) asm volatile("" ::: "memory");
    }
  }

  // `block` points at the outputs' lanes in a block's first word.
  static FI_INLINE Run unpack(const char* block, int line, int run) {
    constexpr int kHighBits = kFormat.bits - 4;
    const char* codes = block + (line * kLineRuns + run) * kFormat.run_words() * kWordBytes;
    const auto word = [&](int index) { return load_bits<vi>(codes + index * kWordBytes); };
    Run w;
    FI_UNROLL for (int quad = 0; quad < 4 * kRunScales; ++quad) {
      vi& code = w.codes[quad / 4][quad % 4];
      if constexpr (kFormat.bits == 8) code = word(quad);
      else code = quad % 2 ? high_nibbles(word(quad / 2)) : low_nibbles(word(quad / 2));
      if constexpr (kFormat.table != kNoTable) code = look_up(repeat_table(kTable.levels), code);
      if constexpr (kHighBits == 1 || kHighBits == 2) {
        const vu high = (vu)word(kFormat.run_words() - 1);
        const int shift = 4 - quad * kHighBits;
        code |= (vi)((shift >= 0 ? high << shift : high >> -shift) & (0x10101010 * ((1 << kHighBits) - 1)));
      }
    }
    const int group = line * kFormat.block_groups() / kLines + run;
    w.scale = half(block, group);
    w.offset = kFormat.has_offsets ? half(block, kFormat.block_groups() + group) : vf{};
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

  // Returns the sum of 16 products.
  static FI_INLINE vi dot(const vi (&w)[4], const int32_t* lanes) {
    const auto x = [&](int i) { return splat(lanes[i]); };
    if constexpr (kBits <= 5) return dot16(w, lanes);
    vi sum{};
    FI_UNROLL for (int i = 0; i < 4; i += 2) {
      if constexpr (kBits == 6) sum = dot8(sum, w[i], x(i), w[i + 1], x(i + 1));
      else sum = dot4(sum, w[i], x(i)), pin(sum), sum = dot4(sum, w[i + 1], x(i + 1));
      pin(sum);
    }
    return sum;
  }

  // Scales the sum of one `part` of a run into `partial`, and after the last part adds that to the total. The FMAs are
  // explicit, so that all tiles round alike however they are compiled.
  static FI_INLINE void add_sum(vf& total, vf& partial, vi sum, const Run& w, const Block& x, int first, int part) {
    const vf products = to_floats(sum), scale = splat(x.scales[first + part]);
    if (part > 0) multiply_add(partial, products, scale);
    else if (kFormat.has_offsets) partial = products * scale;
    else multiply_add(partial = splat(x.sums[first]), products, scale);
    if (part + 1 < kRunScales) return;
    vf result = total;
    if (kFormat.has_offsets) multiply_add(result, w.offset, splat(x.sums[first]));
    multiply_add(result, partial, w.scale);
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
