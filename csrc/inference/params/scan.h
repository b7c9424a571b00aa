// The recurrences of linear attention, and the gated norm that follows them. Head counts are this rank's.
#pragma once

#include <cmath>

#include "params/step.h"

namespace fi {

// The gated delta rule or Mamba-2, over each sequence's tokens. A head's state S is [value_size, key_size]. With
// dt = softplus(time_step + time_step_bias), each token computes
//   S = exp(-decay_rate * dt) * S;   S += u k';   out = S q + skip * v.
// In the delta rule u = sigmoid(beta) * (v - S k), k has length 1, and q has length key_size^-0.5. In Mamba-2, which
// calls v, k and q x, B and C, u = dt * v.
struct ScanParams {
  const Step* step;
  const StateLink* links;
  int64_t rows, heads, key_heads, key_size, value_size;  // Head h takes q and k from key head h / (heads / key_heads).
  int64_t state_offset;                                  // Where this layer's S begins in a state, in floats.
  const float *queries, *keys;                           // [rows, key_heads, key_size]
  const float* values;                                   // [rows, heads, value_size]
  int64_t qkv_stride;                                    // The distance between the rows of those three.
  const float *time_steps, *betas;                       // [rows, heads]. Null betas select Mamba-2.
  int64_t gate_stride;                                   // The distance between the rows of those two.
  const float *decay_rates, *time_step_biases;           // [heads]
  const float* skips;                                    // [heads] or null.
  float* out;                                            // [rows, heads, value_size]

  FI_FIELDS(step, links, rows, heads, key_heads, key_size, value_size, state_offset, queries, keys, values, qkv_stride,
            time_steps, betas, gate_stride, decay_rates, time_step_biases, skips, out)
};

// The scalars of one token and head. With the raw q and k, and `recalled` the product of the old S and the raw k:
//   S = decay * S + update(v, recalled) k';   out = query_scale * S q + skip * v.
struct ScanGates {
  float decay, rate, key_scale, query_scale;

  template <class V>
  FI_SHARED V update(V value, V recalled) const { return (value - recalled * (decay * key_scale)) * (rate * key_scale); }
};

// `query_squares` and `key_squares` are the squared lengths of q and k, which only the delta rule needs.
FI_SHARED ScanGates scan_gates(const ScanParams& p, int64_t t, int64_t head, float query_squares, float key_squares) {
  constexpr float kEpsilon = 1e-6f;
  const bool is_padding = p.links[t].is_padding;
  const int64_t at = t * p.gate_stride + head;
  const float x = (is_padding ? 0 : p.time_steps[at]) + p.time_step_biases[head];
  const float dt = x > 20 ? x : log1pf(expf(x)), decay = expf(-p.decay_rates[head] * dt);
  if (!p.betas) return {decay, is_padding ? 0 : dt, 1, 1};
  return {decay, 1 / (1 + expf(is_padding ? 0 : -p.betas[at])), 1 / sqrtf(key_squares + kEpsilon),
          1 / sqrtf((query_squares + kEpsilon) * p.key_size)};
}

// An RMSNorm over each group of channels, in place: x = gain * norm(x) * silu(gate), or with `gate_first`,
// x = gain * norm(x * silu(gate)). Padding gets zeros.
struct GatedNormParams {
  const Step* step;
  const StateLink* links;
  int64_t rows, groups, group_size;
  float* x;            // [rows, groups, group_size]
  const float* gates;  // The same shape, with rows `gate_stride` apart.
  int64_t gate_stride;
  const float* gain;  // [groups, group_size]
  float epsilon;
  int64_t gate_first;

  FI_FIELDS(step, links, rows, groups, group_size, x, gates, gate_stride, gain, epsilon, gate_first)
};

}  // namespace fi
