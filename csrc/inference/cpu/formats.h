// How each weight format is multiplied. A panel holds 32 outputs (see weights/layout.py), and is read a line at a time:
// one 32-bit lane, or in fp16 one half, for each output. A format gives:
//   Block, encode()   64 activations in the form that the GEMM broadcasts from, up to kLanes Blocks a call;
//   kLines, kLineBytes   the number and size of the weight lines that one Block is multiplied by;
//   Sum, add_line()   the accumulator, and the product of one line with R rows;
//   start(), scale()   if Sum is an integer: the initial value of a Block's sums, and their scale.
#pragma once

#include <algorithm>

#include "cpu/lanes.h"
#include "params/linear.h"

namespace fi {

constexpr int kPanel = 32;
constexpr int kBlockVectors = kBlock / kLanes;
using FloatBlock = vf[kBlockVectors];

struct BaseFormat {
  using Wide = void;                       // If not void, the format that this one is unpacked to for many rows.
  static constexpr bool kGrouped = false;  // If true, a panel begins with lines of scales, four blocks' in each lane.
  static constexpr int kPlanes = 1, kPlanesRead = 1;  // A panel has all the lines of one plane, then those of the next.
  static constexpr bool kTotalsInMemory = false;      // If true, the registers do not limit a tile's size.
  static constexpr bool kUnpacks = false;             // If true, a line takes several instructions to unpack.
  static constexpr bool kReorders = false;            // If true, the params' `order` is followed.
};

template <class F>
constexpr int64_t kBlockBytes = F::kLines * F::kLineBytes;
template <class F>
constexpr int64_t header_bytes(int64_t blocks) { return F::kGrouped ? group_bytes(blocks) * kPanel : 0; }
template <class F>
constexpr int64_t panel_bytes(int64_t blocks) { return header_bytes<F>(blocks) + blocks * F::kPlanes * kBlockBytes<F>; }

struct FloatActivations : BaseFormat {
  using Sum = vf;
  struct Block { float x[kBlock]; };

  static FI_INLINE void encode(FloatBlock* x, int count, Block* out) {
    for (int b = 0; b < count; ++b)
      FI_UNROLL for (int i = 0; i < kBlockVectors; ++i) store(out[b].x + i * kLanes, x[b][i]);
  }

  template <int R, int V>
  static FI_INLINE void add_input(vf (&sums)[R][V], const vf (&weights)[V], const Block* rows, int input) {
    FI_UNROLL for (int r = 0; r < R; ++r) {
      const vf x = splat(rows[r].x[input]);
      FI_UNROLL for (int v = 0; v < V; ++v) multiply_add_splat(sums[r][v], x, weights[v]);
    }
  }
};

template <class W>
struct FloatWeights : FloatActivations {
  static constexpr int kLines = kBlock, kLineBytes = kPanel * sizeof(W);

  template <int R, int V>
  static FI_INLINE void add_line(vf (&sums)[R][V], const char* weights, const Block* rows, int line, int64_t) {
    vf w[V];
    FI_UNROLL for (int v = 0; v < V; ++v) w[v] = load(reinterpret_cast<const W*>(weights) + v * kLanes);
    add_input(sums, w, rows, line);
  }
};

// bf16 weights, widened exactly, against fp32 activations.
struct WideBf16 : FloatActivations {
  static constexpr int kLines = kBlock / 2, kLineBytes = kPanel * 4;

  template <int R, int V>
  static FI_INLINE void add_line(vf (&sums)[R][V], const char* weights, const Block* rows, int line, int64_t) {
    vf w[V];
    FI_UNROLL for (int v = 0; v < V; ++v) w[v] = (vf)(load_bits<vu>(weights + v * sizeof(vu)) << 16);
    add_input(sums, w, rows, 2 * line);
    FI_UNROLL for (int v = 0; v < V; ++v) w[v] = (vf)(load_bits<vu>(weights + v * sizeof(vu)) & 0xffff0000);
    add_input(sums, w, rows, 2 * line + 1);
  }
};

// The base of formats in which one instruction multiplies a lane of several weights by a lane of several activations.
template <class Format>
struct DotProduct : BaseFormat {
  static constexpr int kLineBytes = kPanel * 4;

  template <class Sum, int R, int V, class Block>
  static FI_INLINE void add_line(Sum (&sums)[R][V], const char* weights, const Block* rows, int line, int64_t) {
    vi w[V];
    FI_UNROLL for (int v = 0; v < V; ++v) w[v] = load_bits<vi>(weights + v * sizeof(vi));
    FI_UNROLL for (int r = 0; r < R; ++r) {
      const vi x = splat(rows[r].lanes[line]);
      FI_UNROLL for (int v = 0; v < V; ++v) {
        sums[r][v] = Format::dot(sums[r][v], w[v], x);
        pin(sums[r][v]);
      }
    }
  }
};

#if defined(__AVX512BF16__)
struct DotBf16 : DotProduct<DotBf16> {
  using Sum = vf;
  static constexpr int kLines = kBlock / 2;
  struct Block { int32_t lanes[kLines]; };

  static FI_INLINE void encode(FloatBlock* x, int count, Block* out) {
    for (int b = 0; b < count; ++b)
      FI_UNROLL for (int i = 0; i < kBlockVectors; i += 2)
        store_bits(out[b].lanes + i / 2 * kLanes, join_bf16(x[b][i], x[b][i + 1]));
  }
  static FI_INLINE vf dot(vf sum, vi w, vi x) { return dot2(sum, w, x); }
};
#endif

// Returns, for each activation, the size that must map to at most 127.
template <bool kEightBitWeights>
FI_INLINE vf int8_bound(vf v) {
#if !defined(__AVX512VNNI__) && !defined(__AVXVNNI__) && !defined(FI_NEON)
  // Without VNNI, neighbouring products are added in 16 bits. 255 * 128 fits, so the scale also keeps the sum of two
  // neighbours within 127 before rounding. That costs half a bit, where 7-bit activations would cost one.
  if constexpr (kEightBitWeights) return vmax(vabs(v), vabs(v + swap_lanes<1>(v)));
#endif
  return vabs(v);
}

// Each Block is rotated and has a scale of its own, so an outlier costs precision in one block only.
struct Int8 : DotProduct<Int8> {
  using Sum = vi;
  static constexpr int kLines = kBlock / 4;
  struct Block {
    int32_t lanes[kLines];
    int32_t start;  // Cancels the 128 that makes the weights unsigned.
    float scale;
  };

  // The blocks share their reductions and their division, whose latency would otherwise be most of the cost.
  static FI_INLINE void encode(FloatBlock* x, int count, Block* out) {
    vf per_block[kLanes];
    FI_UNROLL for (vf& v : per_block) v = vf{};
    // Each step of a rotation waits for the one before, so as many blocks as fill half the registers go side by side.
    constexpr int kSideBySide = std::max(kRegisters / 2 / kBlockVectors, 1);
    for_groups<kSideBySide>(0, count, [&](int first, auto size) __attribute__((always_inline)) {
      constexpr int N = size * kBlockVectors;
      vf v[N];
      FI_UNROLL for (int i = 0; i < N; ++i) v[i] = x[first + i / kBlockVectors][i % kBlockVectors];
      hadamard<N, kBlock / 2>(v);
      FI_UNROLL for (int i = 0; i < N; ++i) x[first + i / kBlockVectors][i % kBlockVectors] = v[i];
      FI_UNROLL for (int start = 0; start < N; start += kBlockVectors) {
        vf largest = int8_bound<true>(v[start]);
        FI_UNROLL for (int i = 1; i < kBlockVectors; ++i) largest = vmax(largest, int8_bound<true>(v[start + i]));
        per_block[first + start / kBlockVectors] = largest;
      }
    });
    const vf bounds = max_each(per_block), factors = bounds > 1e-30f ? 127.0f / bounds : vf{};
    for (int b = 0; b < count; ++b) {
      vu total{};
      FI_UNROLL for (int i = 0; i < kBlockVectors; ++i) {
        const vi codes = nearest_integers(x[b][i] * factors[b]);
        store_bytes(reinterpret_cast<int8_t*>(out + b) + i * kLanes, codes);
        total += (vu)codes;
      }
      per_block[b] = to_floats((vi)total);
    }
    const vi starts = __builtin_convertvector(bounds < kInfinity ? sum_each(per_block) * -128.0f : vf{}, vi);
    const vf scales = bounds * (1.0f / (127 * 8));  // 8 makes the rotation orthonormal.
    for (int b = 0; b < count; ++b) out[b].start = starts[b], out[b].scale = scales[b];
  }
  static FI_INLINE vi dot(vi sum, vi w, vi x) { return dot4(sum, w, x); }
  static FI_INLINE int32_t start(const Block& block) { return kDot4Centres ? 0 : block.start; }
  static FI_INLINE float scale(const Block& block) { return block.scale; }
};

}  // namespace fi
