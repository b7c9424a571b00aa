// The micro-kernel of both GEMV and GEMM: the register-blocked product of a few rows with one panel.
#pragma once

#include <algorithm>
#include <type_traits>
#include <utility>

#include "cpu/formats.h"
#include "cpu/team.h"

namespace fi {

// Integer sums are scaled into floating totals after every block. Totals in memory cost a tenth of the speed.
constexpr bool kTotalsFitRegisters = kRegisters >= 32;

// Three quarters of the registers hold sums and any totals. With few registers, integer formats use only half for them.
template <class F>
constexpr int kMaxTileRows = F::kTotalsInMemory                    ? 12
                             : std::is_same_v<typename F::Sum, vf> ? kRegisters * 3 / 8
                             : kTotalsFitRegisters                 ? 6
                                                                   : 4;

// Rounds a row count up to a tile height. Formats with tall tiles have few heights, to keep the build quick, and only
// with AVX-512's vectors does a tile of three rows not spill.
template <class F>
constexpr int tile_height(int rows) {
  return rows <= (kMaxTileRows<F> <= 6 && kLanes >= 16 ? 6 : 2) ? rows : rows <= 8 ? rows + rows % 2 : 12;
}

// Weights to prefetch into L2 during a tile: `count` cache lines for every kRoundBytes multiplied. If `next` is null,
// nothing has brought the tile's own weights into L2 either, and it streams them from memory.
struct WeightPrefetch {
  const char* next;
  int count;
};
template <class F>
constexpr int kRoundBytes = std::max(512, F::kLineBytes);

template <class F, int R>
constexpr int pass_vectors() {
  int vectors = kPanel / kLanes;
  while (!F::kTotalsInMemory && vectors * R > kRegisters * 3 / 4) vectors /= 2;
  return vectors;
}

// Up to this many rows are one tile that reads each weight once, straight from memory. That needs registers for the
// sums of a whole panel, and is worth leaving the totals in memory.
template <class F>
constexpr int kMaxStreamRows = pass_vectors<F, kMaxTileRows<F>>() * kLanes == kPanel ? std::max(kMaxTileRows<F>, 8) : 2;

// How many panels GEMV reads side by side. The hardware prefetches each stream, and four streams get a tenth more
// bandwidth than one. Unpacking fills the reorder buffer, so there only the tile's own prefetches run ahead.
template <class F, int R>
constexpr int kStreams = F::kUnpacks ? 1 : std::clamp(kRegisters / 2 / (R * kPanel / kLanes), 1, 4);

// How far ahead a tile prefetches its own weights: into L1, which the hardware does too late, or for several streams
// into L2. A single stream's prefetches must cover all of the memory's latency.
constexpr int kNearPrefetchBytes = 1024, kStreamPrefetchBytes = 8192;
template <class F>
constexpr int kTilePrefetchBytes = F::kLineBytes > 512 ? kNearPrefetchBytes * 3 / 2 : kNearPrefetchBytes;

// Returns one block's group scales, for the outputs whose lanes in the panel's first line are at `lanes`.
template <class F>
FI_INLINE vf group_scales(const char* lanes, int64_t block) {
  if constexpr (!F::kGrouped) return splat(1.0f);
  else return to_floats((vi)(load_bits<vu>(lanes + block / 4 * F::kLineBytes) << (24 - block % 4 * 8)) >> 24);
}

// c[S][R][kPanel] (+)= the product of `blocks` blocks with S panels, `panel_stride` bytes apart. `a` is [blocks][R].
template <class F, int R, int S = 1>
__attribute__((noinline)) void multiply_tile(const typename F::Block* a, const char* panel, int64_t blocks, float* c,
                                             bool add, WeightPrefetch ahead, int64_t panel_stride) {
  constexpr int V = pass_vectors<F, R>(), kSums = S * R * V;
  constexpr int kRoundLines = std::max(kRoundBytes<F> / F::kLineBytes / S, 1);
  constexpr int kVectorBytes = kLanes * F::kLineBytes / kPanel;
  constexpr bool kInteger = std::is_same_v<typename F::Sum, vi>;
  const int64_t plane = blocks * kBlockBytes<F>;
  const bool is_single_stream = S == 1 && !ahead.next;
  // The loop below steps over the scales, and its prefetches would leave a gap of their size.
  for (int64_t i = 0; is_single_stream && i < header_bytes<F>(blocks); i += 64)
    __builtin_prefetch(panel + kStreamPrefetchBytes + i);
  for (int column = 0; column < kPanel; column += V * kLanes) {
    const int fetches = int(ceil_div(ahead.count, (kPanel - column) / (V * kLanes)));  // Every pass takes its share.
    ahead.count -= fetches;
    const char *start = panel + column / kLanes * kVectorBytes, *w = start + header_bytes<F>(blocks);
    using Sums = typename F::Sum[S][R][V];
    Sums local;
    Sums& sums = F::kTotalsInMemory ? *reinterpret_cast<Sums*>(c) : local;
    constexpr bool kTotalsInRegisters = kInteger && 2 * kSums <= kRegisters * 3 / 4;
    [[maybe_unused]] vf totals[kSums];
    const auto sum = [&](int i) -> auto& { return sums[i / V / R][i / V % R][i % V]; };
    const auto out = [&](int i) { return c + i / V * kPanel + column + i % V * kLanes; };
    if (F::kTotalsInMemory && !add) std::fill_n(c, S * R * kPanel, 0.0f);
    FI_UNROLL for (int i = 0; i < kSums * !F::kTotalsInMemory; ++i) {
      if constexpr (!kInteger) sum(i) = add ? load(out(i)) : vf{};
      else if constexpr (kTotalsInRegisters) totals[i] = add ? load(out(i)) : vf{};
      else if (!add) store(out(i), vf{});
    }
    const auto* rows = a;
    int64_t near = is_single_stream ? kStreamPrefetchBytes / F::kPlanesRead : kTilePrefetchBytes<F>;
    int64_t plane_left = plane - near;
    for (int64_t block = 0; block < blocks; ++block, rows += R) {
      if constexpr (kInteger) FI_UNROLL for (int i = 0; i < kSums; ++i) sum(i) = splat(F::start(rows[i / V % R]));
      // At the end of a plane, the prefetch skips to the same plane of the next panel.
      if constexpr (F::kPlanes > 1) {
        for (; plane_left <= 0; plane_left += plane) near += plane;
        plane_left -= kBlockBytes<F>;
      }
      _Pragma("GCC unroll 1") for (int line = 0; line < F::kLines; line += kRoundLines) {
        if constexpr (S == 1)
          for (int i = 0; i < fetches; ++i, ahead.next += 64) __builtin_prefetch(ahead.next, 0, 2);
        if constexpr (R > 2) {  // The rows of a tile lie too far apart for the hardware to see a stream.
          constexpr int kRowPrefetches = (R * sizeof *rows * kRoundLines / F::kLines + 63) / 64;
          const char* upcoming = reinterpret_cast<const char*>(rows + R) + line / kRoundLines * kRowPrefetches * 64;
          FI_UNROLL for (int i = 0; i < kRowPrefetches; ++i) __builtin_prefetch(upcoming + i * 64);
        }
        FI_UNROLL for (int i = 0; i < kRoundLines; ++i, w += F::kLineBytes) {
          FI_UNROLL for (int s = 0; s < S; ++s) {
            FI_UNROLL for (int j = 0; j < V * kVectorBytes; j += 64)
              FI_UNROLL for (int k = 0; k < F::kPlanesRead; ++k)
                __builtin_prefetch(w + s * panel_stride + k * plane + near + j, 0, S == 1 ? 3 : 2);
            F::add_line(sums[s], w + s * panel_stride, rows, line + i, plane);
          }
        }
      }
      if constexpr (kInteger) {
        // The totals stay in c, since there are no registers for them.
        if constexpr (!kTotalsInRegisters) asm volatile("" ::: "memory");
        FI_UNROLL for (int j = 0; j < S * V; ++j) {
          const vf group = group_scales<F>(start + j / V * panel_stride + j % V * kVectorBytes, block);
          FI_UNROLL for (int r = 0; r < R; ++r) {
            const int i = (j / V * R + r) * V + j % V;
            const vf products = F::kGrouped ? to_floats(sum(i)) * group : to_floats(sum(i));
            if constexpr (!kTotalsInRegisters) totals[i] = load(out(i));
            // An explicit FMA, so that all tiles round alike however they are compiled.
            multiply_add(totals[i], products, splat(F::scale(rows[r])));
            if constexpr (!kTotalsInRegisters) store(out(i), totals[i]);
          }
        }
      }
    }
    if constexpr (!kInteger && !F::kTotalsInMemory) FI_UNROLL for (int i = 0; i < kSums; ++i) store(out(i), sum(i));
    if constexpr (kTotalsInRegisters) FI_UNROLL for (int i = 0; i < kSums; ++i) store(out(i), totals[i]);
  }
}

// A table, because g++ 12.2 wrongly drops a case from a chain of comparisons with a result of `tile_height`.
template <class F, int... kIndex>
inline auto tile_kernel_in(std::integer_sequence<int, kIndex...>, int height) {
  static constexpr decltype(&multiply_tile<F, 1>) kByHeight[] = {multiply_tile<F, tile_height<F>(kIndex + 1)>...};
  return kByHeight[height - 1];
}
template <class F>
inline auto tile_kernel(int height) {
  return tile_kernel_in<F>(std::make_integer_sequence<int, std::max(kMaxTileRows<F>, kMaxStreamRows<F>)>{}, height);
}

}  // namespace fi
