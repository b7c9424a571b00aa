// The GEMM prologue, which prepares a block of inputs for encoding: their norm, their order and their column scales.
#pragma once

#include <algorithm>

#include "cpu/formats.h"
#include "cpu/moments.h"

namespace fi {

struct InputRow {
  vf mean_sums;  // Its lanes sum to x . mean, over the blocks read so far.
  const float* x;
  Moments norm;
};

// Returns values[indices[i]] in the first n lanes, and zeros in the others.
__attribute__((noinline)) inline vf gather(const float* values, const int32_t* indices, int n) {
  vf found{};
  for (int i = 0; i < n; ++i) found[i] = values[indices[i]];
  return found;
}

// Writes the block that begins at input `start` to `out`. Unless it is whole, it is padded with zeros.
template <class F, bool kWhole>
FI_INLINE void read_block(const LinearParams& p, InputRow& row, int64_t start, FloatBlock& out) {
  const auto lanes = [&](int i) __attribute__((always_inline)) {
    return kWhole ? kLanes : int(std::clamp<int64_t>(p.inputs - start - i * kLanes, 0, kLanes));
  };
  const auto stored = [&](const float* values, int i) __attribute__((always_inline)) {
    return load(values + start + i * kLanes, lanes(i));
  };
  const auto in_order = [&](const float* values, int i) __attribute__((always_inline)) {
    return F::kReorders && p.order ? gather(values, p.order + start + i * kLanes, lanes(i)) : stored(values, i);
  };
  constexpr int N = kBlockVectors;
  FloatBlock v;
  FI_UNROLL for (int i = 0; i < N; ++i) v[i] = in_order(row.x, i);
  if (p.norm) FI_UNROLL for (int i = 0; i < N; ++i) v[i] = (v[i] - row.norm.mean) * row.norm.scale;
  if (p.gain) FI_UNROLL for (int i = 0; i < N; ++i) v[i] *= in_order(p.gain, i);
  if (p.shift) FI_UNROLL for (int i = 0; i < N; ++i) v[i] += in_order(p.shift, i);
  if (!kWhole) FI_UNROLL for (int i = 0; i < N; ++i) v[i] = first(v[i], lanes(i), 0);
  if (p.mean) FI_UNROLL for (int i = 0; i < N; ++i) row.mean_sums += v[i] * stored(p.mean, i);
  if (p.columns) FI_UNROLL for (int i = 0; i < N; ++i) v[i] *= stored(p.columns, i);
  FI_UNROLL for (int i = 0; i < N; ++i) out[i] = v[i];
}

template <class F>
__attribute__((noinline)) void read_last_block(const LinearParams& p, InputRow& row, int64_t start, FloatBlock& out) {
  read_block<F, false>(p, row, start, out);
}

}  // namespace fi
