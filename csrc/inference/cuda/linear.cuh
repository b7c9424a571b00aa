// The prologue (norm and rotation) and the epilogue (scale, bias and activation) that all the GEMM kernels share.
#pragma once

#include "cuda/moments.cuh"
#include "cuda/weight_rows.cuh"

namespace fi {

__host__ FI_DEVICE int padded_inputs(const LinearParams& p) { return ceil_div(int(p.inputs), kBlock) * kBlock; }

// Whether the inputs of a format take column scales and the Hadamard rotation.
template <class W>
constexpr bool kRotated = sizeof(W) == 1 && !kGroupwise<W>;

// Reads what a vector with a value for each input has for the 4 columns of weights from `at`. `count` is as for `read`.
template <class W>
FI_DEVICE void read_columns(float (&v)[4], const LinearParams& p, const float* vector, int at, int count) {
  if (!kGroupwise<W> || !p.order) return read(v, vector + at, count);
  const Pack<int32_t> order = load<4>(p.order + at, count);
  FI_UNROLL
  for (int i = 0; i < 4; ++i) v[i] = i < count ? vector[order.words[i]] : 0;
}

// Calls `use(v, at)` on this thread's share of inputs [begin, end), 4 at a time, with kAhead `get`s in flight.
template <int kAhead, class Get, class Use>
FI_DEVICE void for_quads(const Team& team, int begin, int end, Get get, Use use) {
  const int gap = 4 * team.size;
  FI_ROLLED
  for (int at = begin + 4 * team.rank; at < end; at += kAhead * gap) {
    float v[kAhead][4];
    FI_UNROLL
    for (int k = 0; k < kAhead; ++k) get(v[k], at + k * gap);
    FI_UNROLL
    for (int k = 0; k < kAhead; ++k)
      if (at + k * gap < end) use(v[k], at + k * gap);
  }
}

// Returns the moments of one row, if it has a norm. Every thread of the block must call this.
template <int kAhead, class Get>
FI_DEVICE Moments row_moments(const LinearParams& p, const Team& team, Get get) {
  if (p.norm == kNoNorm) return {};
  const int inputs = int(p.inputs);
  return moments(team, inputs, p.norm == kLayerNorm, p.epsilon, [&](auto take) {
    for_quads<kAhead>(team, 0, inputs, get, [&](const float (&v)[4], int at) {
      FI_UNROLL
      for (int i = 0; i < 4; ++i)
        if (at + i < inputs) take(v[i]);
    });
  });
}

// Normalises inputs [begin, end) of one row and, if kRotated, applies the column scales and the Hadamard rotation.
// Returns their part of x . mean, which is added to the outputs of mean-centered weight rows. `get(v, at)` and `put(v,
// at)` move the 4 inputs from `at`, which are in the order of `read_columns`, and zeros past the row's end; each `at`
// belongs to one thread. Teams are whole warps, and every thread of the block must call this.
template <class W, class Get, class Put>
FI_DEVICE float prologue(const LinearParams& p, const Team& team, Moments m, int begin, int end, Get get, Put put) {
  const int inputs = int(p.inputs);
  float v[4], term[4], mean_term = 0;
  FI_ROLLED
  for (int base = begin; base < end; base += 4 * team.size) {
    const int at = base + 4 * team.rank, remaining = inputs - at;
    if (at - 4 * int(threadIdx.x % kWarp) >= end) break;  // The rotation needs all lanes, so a warp exits as one.
    const auto apply_vector = [&](const float* vector, auto combine) {
      if (!vector) return;
      read_columns<W>(term, p, vector, at, remaining);
      FI_UNROLL
      for (int i = 0; i < 4; ++i) combine(v[i], term[i]);
    };
    v[0] = v[1] = v[2] = v[3] = 0;
    if (at < end) get(v, at);
    if (p.norm != kNoNorm) {
      FI_UNROLL
      for (int i = 0; i < 4; ++i) v[i] = i < remaining ? m(v[i]) : 0;
      apply_vector(p.gain, [](float& x, float gain) { x *= gain; });
      apply_vector(p.shift, [](float& x, float shift) { x += shift; });
    }
    if constexpr (kRotated<W>) {
      apply_vector(p.mean, [&](float& x, float mean) { mean_term += x * mean; });
      apply_vector(p.columns, [](float& x, float column) { x *= column; });
      hadamard(v);
    }
    if (at < end) put(v, at);
  }
  return kRotated<W> && p.mean ? team.reduce(mean_term, Sum()) : 0;
}

// Turns the sum over a stored row's codes into that row's output, before the activation.
FI_DEVICE float scale_and_bias(float sum, float scale, float mean_term, float bias) {
  return sum * scale + (scale > 0 ? mean_term : 0) + bias;
}

FI_DEVICE float activate(float x, int64_t activation) {
  const float positive = x < 0 ? 0 : x;  // Keeps a NaN.
  switch (activation) {
    case kGelu: return 0.5f * x * (1 + erff(x * 0.70710678f));
    case kGeluTanh: return 0.5f * x * (1 + tanhf(0.79788456f * (x + 0.044715f * x * x * x)));
    case kRelu: return positive;
    case kRelu2: return positive * positive;
    case kSilu: return x / (1 + expf(-x));
    case kQuickGelu: return x / (1 + expf(-1.702f * x));
    default: return x;
  }
}

// Returns the output for a row's value `x`. If the product is gated `x` is the gate; if not, `up` must be 1.
FI_DEVICE float activate_and_gate(const LinearParams& p, float x, float up) {
  const float limit = p.swiglu_limit;
  if (limit == 0) return activate(x, p.activation) * up;
  x = x > limit ? limit : x, up = up > limit ? limit : up < -limit ? -limit : up;  // Comparisons keep a NaN.
  return x / (1 + expf(-p.swiglu_alpha * x)) * (up + 1);
}

}  // namespace fi
