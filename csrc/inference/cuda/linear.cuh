// What comes before and after a matrix product, whether our GEMV or cuBLAS forms it.
#pragma once

#include "cuda/moments.cuh"
#include "cuda/pack.cuh"
#include "params/linear.h"

namespace fi {

__host__ FI_DEVICE int padded_inputs(const LinearParams& p) { return ceil_div(int(p.inputs), kBlock) * kBlock; }

// Norms one row and, for int8, conditions and turns it. Returns x . mean, which every output gains.
// `get(v, at)` and `put(v, at)` move the 4 inputs from `at`, which are zeros past the row's end; each `at` belongs to
// one thread. Teams are whole warps, and every thread of the block must call this.
template <bool kInt8, class Get, class Put>
FI_DEVICE float prologue(const LinearParams& p, const Team& team, Get get, Put put) {
  const int inputs = int(p.inputs), padded = padded_inputs(p);
  float v[4], term[4], common = 0;
  Moments m;
  if (p.norm != kNoNorm) {
    m = moments(team, inputs, p.norm == kLayerNorm, p.epsilon, [&](auto take) {
      FI_ROLLED
      for (int at = 4 * team.rank; at < inputs; at += 4 * team.size) {
        get(v, at);
        FI_UNROLL
        for (int i = 0; i < 4; ++i)
          if (at + i < inputs) take(v[i]);
      }
    });
  }
  FI_ROLLED
  for (int base = 0; base < padded; base += 4 * team.size) {
    const int at = base + 4 * team.rank, left = inputs - at;
    if (at - 4 * int(threadIdx.x % kWarp) >= padded) break;  // A warp leaves together, since the turn needs all of it.
    const auto with = [&](const float* vector, auto combine) {
      if (!vector) return;
      read(term, vector + at, left);
      FI_UNROLL
      for (int i = 0; i < 4; ++i) combine(v[i], term[i]);
    };
    v[0] = v[1] = v[2] = v[3] = 0;
    if (at < padded) get(v, at);
    if (p.norm != kNoNorm) {
      FI_UNROLL
      for (int i = 0; i < 4; ++i) v[i] = i < left ? m(v[i]) : 0;
      with(p.gain, [](float& x, float gain) { x *= gain; });
      with(p.shift, [](float& x, float shift) { x += shift; });
    }
    if constexpr (kInt8) {
      with(p.mean, [&](float& x, float mean) { common += x * mean; });
      with(p.columns, [](float& x, float column) { x *= column; });
      hadamard(v);
    }
    if (at < padded) put(v, at);
  }
  return kInt8 && p.mean ? team.reduce(common, Sum()) : 0;
}

FI_DEVICE float activate(float x, int64_t activation) {
  const float positive = x < 0 ? 0 : x;  // Keeps a NaN.
  switch (activation) {
    case kGelu: return 0.5f * x * (1 + erff(x * 0.70710678f));
    case kGeluTanh: return 0.5f * x * (1 + tanhf(0.79788456f * (x + 0.044715f * x * x * x)));
    case kRelu: return positive;
    case kRelu2: return positive * positive;
    case kSilu: return x / (1 + expf(-x));
    default: return x;
  }
}

}  // namespace fi
