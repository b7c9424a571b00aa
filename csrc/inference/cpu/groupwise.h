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
  static FI_INLINE void encode(FloatBlock* x, int count, Block* out) {
    constexpr int kVectors = kScaleInputs / kLanes, kBlocks = kLanes / kScales;
    for (int first = 0; first < count; first += kBlocks, out += kBlocks) {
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
        int8_t* codes = reinterpret_cast<int8_t*>(out + std::min(s / kScales, blocks - 1));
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
          out[b].scales[s] = scales[b * kScales + s], out[b].sums[s] = sums[b * kScales + s];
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
        Run w;
        unpack_terms(w, block, line, run);
        for (int part = 0; part < kRunScales; ++part) unpack_codes(w.codes[part], block, line * kLineRuns + run, part);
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

  // Multiplies all rows by a run of the kAtOnce vectors of outputs from `first` on. Each sum is scaled two steps after
  // it was begun, since in plain order the processor could not look far enough ahead. Weights are unpacked at their
  // first use, and the compiler is kept from reordering the steps, so that the registers suffice.
  template <int R, int V>
  static FI_INLINE void add_run(vf (&totals)[R][V], int first, const char* block, const Block* rows, int line,
                                int run) {
    constexpr int kLag = 2, kSums = R * kRunScales;
    const int first_scale = line * kScales / kLines + run;
    const auto lanes = [&](int v) { return block + (first + v) * sizeof(vi); };
    Run w[kAtOnce<R>];
    vi sums[kSums][kAtOnce<R>];
    vf partial[kAtOnce<R>];
    FI_UNROLL for (int i = 0; i < kSums + kLag; ++i) {
      if (const int j = i - kLag, row = j / kRunScales; j >= 0) {
        FI_UNROLL for (int v = 0; v < kAtOnce<R>; ++v) {
          if (j == kRunScales - 1) {
            unpack_terms<(R > 2 || kRegisters < 32)>(w[v], lanes(v), line, run);
            // The offset also takes the zero off the codes.
            if constexpr (kFormat.has_offsets) multiply_add(w[v].offset, w[v].scale, splat(-kUncancelledZero));
          }
          add_sum(totals[row][first + v], partial[v], sums[j][v], w[v], rows[row], first_scale, j % kRunScales);
        }
        if constexpr (R > 1 || kRegisters < 32) asm volatile("" ::: "memory");
      }
      if (const int part = i % kRunScales; i < kSums) {
        FI_UNROLL for (int v = 0; v < kAtOnce<R>; ++v) {
          if (i == part) unpack_codes<(R > 2)>(w[v].codes[part], lanes(v), line * kLineRuns + run, part);
          sums[i][v] = dot(w[v].codes[part], rows[i / kRunScales].lanes + 4 * (first_scale + part));
          pin(sums[i][v]);
        }
        if constexpr (R > 1 || kRegisters < 32) asm volatile("" ::: "memory");
      }
    }
  }

  // Returns a constant. With kReload it is loaded at each use, where g++ would give it a register for the whole tile.
  // The load costs little only if several rows share it.
  template <uint32_t kValue, bool kReload>
  static FI_INLINE vi constant() {
    static const vi value = vi{} + int32_t(kValue);
    if constexpr (kReload) return *static_cast<const volatile vi*>(&value);
    else return splat(int32_t(kValue));
  }

  // Unpacks the 16 codes that are one `part` of a `run`. `block` points at the outputs' lanes in a block's first word.
  template <bool kReload = false>
  static FI_INLINE void unpack_codes(vi (&codes)[4], const char* block, int run, int part) {
    constexpr int kHighBits = kFormat.bits - 4;
    const char* words = block + run * kFormat.run_words() * kWordBytes;
    const auto word = [&](int index) { return load_bits<vi>(words + index * kWordBytes); };
    if constexpr (kFormat.bits == 8) {
      FI_UNROLL for (int i = 0; i < 4; ++i) codes[i] = word(4 * part + i);
      return;
    }
    const vi mask = constant<kNibbleMask, kReload>();
    FI_UNROLL for (int i = 0; i < 4; ++i) {
      const vi nibbles = word(2 * part + i / 2);
      codes[i] = i % 2 ? high_nibbles(nibbles, mask) : low_nibbles(nibbles, mask);
    }
    if constexpr (kFormat.table != kNoTable) {
      const uint8_t* levels = kTable.levels;
      asm volatile("" : "+r"(levels));  // Reloads the table, like a `constant`.
      FI_UNROLL for (vi& code : codes) code = look_up(repeat_table(levels), code);
    }
    if constexpr (kHighBits == 1 || kHighBits == 2) {
      const vu high = (vu)word(kFormat.run_words() - 1);
      const vi high_mask = constant<0x10101010 * ((1 << kHighBits) - 1), kReload>();
      FI_UNROLL for (int i = 0; i < 4; ++i) {
        const int shift = 4 - (4 * part + i) * kHighBits;
        codes[i] |= (vi)(shift >= 0 ? high << shift : high >> -shift) & high_mask;
      }
    }
  }

  // Reads a run's fp16 scale and offset. A load puts one in the upper half of each lane, and the shift and mask then
  // make it an fp32 number that is 2^112 times too small.
  template <bool kReload = false>
  static FI_INLINE void unpack_terms(Run& w, const char* block, int line, int run) {
    const vi mask = constant<0x8fffe000, kReload>(), factor = constant<(127 + 112) << 23, kReload>();
    const auto half = [&](int index) {
      const vi bits = load_bits<vi>(block + (kFormat.code_words() + index / 2) * kWordBytes + index % 2 * 2 - 2);
      return (vf)(bits >> 3 & mask) * (vf)factor;
    };
    const int group = line * kFormat.block_groups() / kLines + run;
    w.scale = half(group);
    w.offset = kFormat.has_offsets ? half(kFormat.block_groups() + group) : vf{};
  }

  static constexpr struct Table {
    uint8_t levels[16] = {};
    constexpr Table() {
      for (int code = 0; code < 16; ++code) levels[code] = uint8_t(table_level(kFormat.table, code) + kZero);
    }
  } kTable{};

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
    else if (kFormat.has_offsets) partial = products * scale, pin(partial);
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
