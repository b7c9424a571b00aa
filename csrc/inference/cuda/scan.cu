// The gated delta rule and Mamba-2. A team of lanes keeps one row of a state in registers, and takes it through all of
// a sequence's tokens in the step.
#include "params/scan.h"

#include "cuda/team.cuh"

namespace fi {
namespace {

constexpr int kThreads = 128, kTeam = 8;
constexpr int kPerLane = 32;  // So a key has at most 256 channels. ops/plan/scan.py gives larger ones to torch.

__global__ void __launch_bounds__(kThreads, 2) scan_kernel(ScanParams p) {
  const int64_t width = p.heads * p.value_size, wanted_row = (int64_t(blockIdx.y) * kThreads + threadIdx.x) / kTeam;
  int64_t t = blockIdx.x;
  await_inputs();
  if (t >= rows_in(p.step, p.rows) || p.links[t].previous >= 0) return;
  // Teams past the last row repeat it, since the whole warp must take part in a shuffle.
  const int64_t row = least(wanted_row, width - 1), head = row / p.value_size;
  const int lane = threadIdx.x % kTeam, size = int(p.key_size) - lane;
  const int64_t key_at = head / (p.heads / p.key_heads) * p.key_size + lane;
  const int64_t state_at = p.state_offset + row * p.key_size + lane;
  const float* const state_in = p.links[t].state_in;
  float state[kPerLane];
  FI_UNROLL
  for (int i = 0; i < kPerLane; ++i) state[i] = state_in && i * kTeam < size ? state_in[state_at + i * kTeam] : 0;

  for (; t >= 0; t = p.links[t].next) {
    const float *query = p.queries + t * p.qkv_stride + key_at, *key = p.keys + t * p.qkv_stride + key_at;
    float query_squares = 0, key_squares = 0, recalled = 0, output = 0;
    if (p.betas) {
      FI_UNROLL
      for (int i = 0; i < kPerLane; ++i)
        if (i * kTeam < size) {
          const float q = query[i * kTeam], k = key[i * kTeam];
          query_squares += q * q, key_squares += k * k, recalled += state[i] * k;
        }
      query_squares = reduce_lanes(query_squares, Sum(), kTeam), key_squares = reduce_lanes(key_squares, Sum(), kTeam);
      recalled = reduce_lanes(recalled, Sum(), kTeam);
    }
    const ScanGates gate = scan_gates(p, t, head, query_squares, key_squares);
    const float value = p.values[t * p.qkv_stride + row], update = gate.update(value, recalled);
    float* const state_out = row == wanted_row ? p.links[t].state_out : nullptr;
    FI_UNROLL
    for (int i = 0; i < kPerLane; ++i)
      if (i * kTeam < size) {
        state[i] = state[i] * gate.decay + update * key[i * kTeam];
        output += state[i] * query[i * kTeam];
        if (state_out) state_out[state_at + i * kTeam] = state[i];
      }
    output = reduce_lanes(output, Sum(), kTeam) * gate.query_scale + (p.skips ? p.skips[head] * value : 0);
    if (lane == 0 && row == wanted_row) p.out[t * width + row] = output;
  }
}

void scan(const ScanParams& p, Context& context) {
  launch(scan_kernel, {p.rows, ceil_div(p.heads * p.value_size * kTeam, kThreads)}, kThreads, 0, context, p);
}

// A warp takes one group of one token.
__global__ void gated_norm_kernel(GatedNormParams p) {
  const int64_t t = blockIdx.x, channel = blockIdx.y * p.group_size;
  await_inputs();
  if (t >= rows_in(p.step, p.rows)) return;
  float* const x = p.x + t * p.groups * p.group_size + channel;
  const float* const gates = p.gates + t * p.gate_stride + channel;
  const auto gated = [&](int64_t i) { return x[i] * gates[i] / (1 + expf(-gates[i])); };
  float squares = 0;
  for (int64_t i = threadIdx.x; i < p.group_size; i += kWarp) {
    const float value = p.gate_first ? gated(i) : x[i];
    squares += value * value;
  }
  const float scale = 1 / sqrtf(reduce_lanes(squares, Sum()) / p.group_size + p.epsilon);
  for (int64_t i = threadIdx.x; i < p.group_size; i += kWarp)
    x[i] = p.links[t].is_padding ? 0 : gated(i) * scale * p.gain[channel + i];
}

void gated_norm(const GatedNormParams& p, Context& context) {
  launch(gated_norm_kernel, {p.rows, p.groups}, kWarp, 0, context, p);
}

FI_KERNEL(scan_fp32, ScanParams, scan);
FI_KERNEL(gated_norm_fp32, GatedNormParams, gated_norm);

}  // namespace
}  // namespace fi
