// Adds each row's LoRA update to the result of a linear layer. One kernel shrinks the row to x A', and a second expands
// that by B and applies the epilogue.
#include "params/lora.h"

#include "cuda/linear.cuh"

namespace fi {
namespace {

constexpr int kThreads = 256;
constexpr int kStrip = kLoraStrip;

// Returns the weight of one input and one output of a strip.
FI_DEVICE float weight_at(const float* strip, int input, int output) { return strip[input * kStrip + output]; }
FI_DEVICE float weight_at(const bf16* strip, int input, int output) {
  const uint32_t pair = reinterpret_cast<const uint32_t*>(strip)[input / 2 * kStrip + output];
  return __uint_as_float(input % 2 ? pair & 0xffff0000u : pair << 16);
}

FI_DEVICE const LoraMatrix* matrix_of(const LoraParams& p, const LoraRow& row) {
  return row.adapter && row.adapter[p.matrix].rank ? row.adapter + p.matrix : nullptr;
}

// A block takes one row and one strip of A.
template <class W>
__global__ void shrink_kernel(LoraParams p) {
  __shared__ float partials[kThreads];
  await_inputs();
  if (blockIdx.x >= p.step->count) return;
  const LoraRow row = p.sorted_rows[blockIdx.x];
  const LoraMatrix* matrix = matrix_of(p, row);
  if (!matrix || blockIdx.y * kStrip >= matrix->rank) return;
  const Team team(blockDim.x);
  const int inputs = int(p.inputs), output = threadIdx.x % kStrip;
  const float* x = p.x + row.row * inputs;
  const auto visit = [&](auto take) {
    for (int i = team.rank; i < inputs; i += team.size) take(x[i]);
  };
  const Moments m = p.norm == kNoNorm ? Moments{} : moments(team, inputs, p.norm == kLayerNorm, p.epsilon, visit);
  const W* strip = static_cast<const W*>(matrix->a) + int64_t(blockIdx.y) * ceil_div(inputs, kStrip) * kStrip * kStrip;
  float sum = 0;
  for (int i = threadIdx.x / kStrip; i < inputs; i += kThreads / kStrip)
    sum += (m(x[i]) * (p.gain ? p.gain[i] : 1) + (p.shift ? p.shift[i] : 0)) * weight_at(strip, i, output);
  partials[threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.x >= kStrip) return;
  for (int i = kStrip; i < kThreads; i += kStrip) sum += partials[i + output];
  p.low_rank[row.row * p.max_rank + blockIdx.y * kStrip + output] = sum;
}

// A thread takes one output of one row.
template <class W>
__global__ void expand_kernel(LoraParams p) {
  const int64_t output = int64_t(blockIdx.y) * kThreads + threadIdx.x;
  await_inputs();
  if (blockIdx.x >= p.step->count || output >= p.outputs) return;
  const LoraRow row = p.sorted_rows[blockIdx.x];
  const LoraMatrix* matrix = matrix_of(p, row);
  if (!matrix && p.only_adds()) return;
  const auto updated = [&](int64_t stored) {
    const int start = matrix ? matrix->starts[stored / kStrip] : -1;
    float update = 0;
    if (start >= 0) {
      const W* strip = static_cast<const W*>(matrix->b) + stored / kStrip * matrix->window * kStrip;
      const float* low_rank = p.low_rank + row.row * p.max_rank + start;
      for (int i = 0; i < matrix->window; ++i) update += low_rank[i] * weight_at(strip, i, int(stored % kStrip));
    }
    return p.sums[row.row * p.width + stored] + update;
  };
  const int64_t at = row.row * p.outputs + output;
  const float value = activate(updated(output), p.activation) * (p.gated ? updated(p.outputs + output) : 1);
  p.out[at] = value + (p.residual ? p.residual[at] : 0);
}

template <class W>
void lora(const LoraParams& p, Context& context) {
  launch(shrink_kernel<W>, {p.rows, p.max_rank / kStrip}, kThreads, 0, context, p);
  launch(expand_kernel<W>, {p.rows, ceil_div(p.outputs, kThreads)}, kThreads, 0, context, p);
}

FI_KERNEL(lora_fp32, LoraParams, lora<float>);
FI_KERNEL(lora_bf16, LoraParams, lora<bf16>);

}  // namespace
}  // namespace fi
