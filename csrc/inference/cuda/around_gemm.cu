// For many rows cuBLAS forms the product, between one kernel that prepares its input and one that finishes its output.
#include "cuda/linear.cuh"

namespace fi {
namespace {

constexpr int kThreads = 128;

struct StagedParams : LinearParams {
  void* staged;   // The prologue writes [rows, padded inputs]; the epilogue reads fp32 [rows, stored rows].
  float* mean_terms;  // [rows]: x . mean, from the one to the other. Null if there is no mean.

  FI_FIELDS(step, rows, inputs, outputs, x, out, residual, norm, gain, shift, epsilon, weight, bias, scales, columns,
            mean, activation, gated, exact, staged, mean_terms)
};

// Quantized weights are multiplied as bf16, which holds every int8 value, and int4's to a hundredth of their error.
template <class W>
__global__ void prologue_kernel(StagedParams p) {
  constexpr bool kQuantized = std::is_same_v<W, int8_t>;
  using T = std::conditional_t<kQuantized, bf16, W>;
  const int64_t row = blockIdx.x;
  await_inputs();
  if (row >= rows_in(p.step, p.rows)) return;
  const Team team(blockDim.x);
  const auto get = [&](float (&v)[4], int at) { read(v, p.x + row * p.inputs + at, int(p.inputs) - at); };
  const float mean_term = prologue<kQuantized>(
      p, team, row_moments<1>(p, team, get), 0, padded_inputs(p), get,
      [&](const float (&v)[4], int at) { write(static_cast<T*>(p.staged) + row * padded_inputs(p) + at, v, 4); });
  if (p.mean_terms && threadIdx.x == 0) p.mean_terms[row] = mean_term;
}

__global__ void epilogue_kernel(StagedParams p) {
  const int64_t row = blockIdx.x, at = (int64_t(blockIdx.y) * blockDim.x + threadIdx.x) * 4;
  const int left = narrow(p.outputs - at);
  await_inputs();
  if (row >= rows_in(p.step, p.rows)) return;
  const float* products = static_cast<const float*>(p.staged) + row * p.outputs * (p.gated ? 2 : 1);
  const float mean_term = p.mean_terms ? p.mean_terms[row] : 0;
  float v[4], partner[4] = {1, 1, 1, 1}, residual[4] = {};
  read(v, products + at, left);
  if (p.gated) read(partner, products + p.outputs + at, left);
  if (p.residual) read(residual, p.residual + row * p.outputs + at, left);
  const auto complete = [&](float (&values)[4], int64_t stored) {
    float scale[4] = {1, 1, 1, 1}, bias[4] = {};
    if (p.scales) read(scale, p.scales + stored, left);
    if (p.bias) read(bias, p.bias + stored, left);
    FI_UNROLL
    for (int i = 0; i < 4; ++i) values[i] = values[i] * scale[i] + (scale[i] > 0 ? mean_term : 0) + bias[i];
  };
  complete(v, at);
  if (p.gated) complete(partner, p.outputs + at);
  FI_UNROLL
  for (int i = 0; i < 4; ++i) v[i] = activate(v[i], p.activation) * partner[i] + residual[i];
  write(p.out + row * p.outputs + at, v, left);
}

template <class W>
void linear_prologue(const StagedParams& p, Context& context) {
  launch(prologue_kernel<W>, {p.rows}, threads_for(p.inputs, kMaxTeam), 0, context, p);
}

void linear_epilogue(const StagedParams& p, Context& context) {
  launch(epilogue_kernel, {p.rows, ceil_div(p.outputs, 4 * kThreads)}, threads_for(p.outputs, kThreads), 0, context, p);
}

FI_FLOAT_KERNELS(linear_prologue, StagedParams, linear_prologue);
FI_KERNEL(linear_prologue_int8, StagedParams, linear_prologue<int8_t>);
FI_KERNEL(linear_prologue_int8_split, StagedParams, linear_prologue<int8_t>);
FI_KERNEL(linear_prologue_int4, StagedParams, linear_prologue<int8_t>);
FI_KERNEL(linear_epilogue_fp32, StagedParams, linear_epilogue);

}  // namespace
}  // namespace fi
