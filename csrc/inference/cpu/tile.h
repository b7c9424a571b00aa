// The register-blocked product of a few rows with one panel: the inner loop of both GEMV and GEMM.
#pragma once

#include <algorithm>
#include <type_traits>

#include "cpu/formats.h"

namespace fi {

// Three quarters of the registers hold sums; integer products need more temporaries, and leave them half.
template <class F>
constexpr int kTallestTile = std::is_same_v<typename F::Sum, vi> ? kRegisters / 4 : kRegisters * 3 / 8;

// Shorter tiles come in few heights, to keep the build quick.
constexpr int tile_height(int rows) { return rows <= 2 ? rows : rows <= 8 ? rows + rows % 2 : 12; }

// Weights to bring into L2 meanwhile: `count` cache lines for every kTurnBytes multiplied.
struct Ahead {
  const char* next;
  int count;
};
constexpr int kTurnBytes = 512;

template <int R>
constexpr int pass_vectors() {
  int vectors = kPanel / kLanes;
  while (vectors * R > kRegisters * 3 / 4) vectors /= 2;
  return vectors;
}

// c[R][kPanel] (+)= the product of `blocks` blocks. `a` is [blocks][R].
template <class F, int R>
__attribute__((noinline)) void multiply_tile(const typename F::Block* a, const char* panel, int64_t blocks, float* c,
                                             bool add, Ahead ahead) {
  constexpr int V = pass_vectors<R>(), kTurnLines = kTurnBytes / F::kLineBytes;
  constexpr bool kInteger = std::is_same_v<typename F::Sum, vi>;
  constexpr int kChains = !kInteger && R * V <= 4 ? 2 : 1;  // Enough sums in flight to hide the FMA's latency.
  for (int column = 0; column < kPanel; column += V * kLanes, ahead.count = 0) {
    const char* w = panel + column * (F::kLineBytes / kPanel);
    const auto out = [&](int r, int v) { return c + r * kPanel + column + v * kLanes; };
    typename F::Sum sums[kChains][R][V];
    FI_UNROLL for (int i = 0; i < R * V; ++i) {
      if constexpr (kInteger) {
        if (!add) store(out(i / V, i % V), vf{});
      } else {
        sums[kChains - 1][i / V][i % V] = vf{};
        sums[0][i / V][i % V] = add ? load(out(i / V, i % V)) : vf{};
      }
    }
    for (const auto* rows = a; rows < a + blocks * R; rows += R) {
      if constexpr (kInteger) FI_UNROLL for (int i = 0; i < R * V; ++i) sums[0][i / V][i % V] = splat(rows[i / V].start);
      _Pragma("GCC unroll 1") for (int line = 0; line < F::kLines; line += kTurnLines, w += kTurnBytes) {
        for (int i = 0; i < ahead.count; ++i, ahead.next += 64) __builtin_prefetch(ahead.next, 0, 2);
        if constexpr (R > 2) {  // The rows of a tile lie too far apart for the hardware to see a stream.
          constexpr int kShare = (R * sizeof *rows * kTurnLines / F::kLines + 63) / 64;
          const char* coming = reinterpret_cast<const char*>(rows + R) + line / kTurnLines * kShare * 64;
          FI_UNROLL for (int i = 0; i < kShare; ++i) __builtin_prefetch(coming + i * 64);
        }
        FI_UNROLL for (int i = 0; i < kTurnLines; ++i) {
          const char* weights = w + i * F::kLineBytes;
          // From L2 to L1, which the hardware does too late: this takes fp32 from 0.6 to 0.8 of peak.
          if constexpr (R > 2)
            FI_UNROLL for (int j = 0; j < V * kLanes * F::kLineBytes / kPanel; j += 64) __builtin_prefetch(weights + 1024 + j);
          F::add_line(sums[i % kChains], weights, rows, line + i);
        }
      }
      if constexpr (kInteger) {
        asm volatile("" ::: "memory");  // The totals stay in c: there are no registers for them.
        FI_UNROLL for (int i = 0; i < R * V; ++i)
          store(out(i / V, i % V), load(out(i / V, i % V)) + to_floats(sums[0][i / V][i % V]) * rows[i / V].scale);
      }
    }
    if constexpr (!kInteger) {
      FI_UNROLL for (int i = 0; i < R * V; ++i)
        store(out(i / V, i % V), kChains == 1 ? sums[0][i / V][i % V] : sums[0][i / V][i % V] + sums[kChains - 1][i / V][i % V]);
    }
  }
}

template <class F, int R = kTallestTile<F>>
FI_INLINE auto tile_kernel(int height) {
  if constexpr (R == 1) return &multiply_tile<F, 1>;
  else return height == R ? &multiply_tile<F, R> : tile_kernel<F, R == 12 ? 8 : R == 2 ? 1 : R - 2>(height);
}

}  // namespace fi
