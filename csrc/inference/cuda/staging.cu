// Stages the input rows of a GEMM. For many rows, cuBLAS multiplies them by widened weights, and an epilogue kernel
// finishes the result.
#include "cuda/staging.cuh"

namespace fi {
namespace {

constexpr int kThreads = 128;

template <class W>
__global__ void __launch_bounds__(kMaxTeam) prologue_kernel(StagedParams p, bool in_chunks) {
  using T = Operand<W>;
  const int64_t row = blockIdx.x;
  const int padded = padded_inputs(p);
  await_inputs();
  if (row >= (p.experts ? p.offsets[p.experts] * p.x_rows / p.rows : rows_in(p.step, p.rows))) return;
  const Team team(blockDim.x);
  const float* x = p.x + row * p.inputs;
  const auto get = [&](float (&v)[4], int at) { read_columns<W>(v, p, x, at, int(p.inputs) - at); };
  const Moments m = row_moments<kPacks>(p, team, get);
  float scale = 1;
  if constexpr (std::is_same_v<T, fp16>) {
    float largest = 0;
    prologue<W>(p, team, m, 0, padded, get, [&](const float (&v)[4], int) {
      FI_UNROLL
      for (const float element : v) largest = fmaxf(largest, fabsf(element));
    });
    scale = scale_for_fp16(team.reduce(largest, Max()));
  }
  const float inverse = 1 / scale;
  const float mean = prologue<W>(p, team, m, 0, padded, get, [&](const float (&v)[4], int at) {
    // A pack of 16 quantized weights is multiplied by 8 inputs of one chunk, and 8 of the next.
    const int permuted = sizeof(W) == 1 ? at / 64 * 64 + at / 8 % 2 * kChunk + at % 64 / 16 * 8 + at % 8 : at;
    const int64_t offset =
        in_chunks ? (permuted / kChunk * p.x_rows + row) * kChunk + permuted % kChunk : row * padded + at;
    write(static_cast<T*>(p.staged) + offset, {v[0] * inverse, v[1] * inverse, v[2] * inverse, v[3] * inverse}, 4);
  });
  if (threadIdx.x == 0) p.terms[row] = {scale, mean};
}

__global__ void epilogue_kernel(StagedParams p) {
  const int64_t row = blockIdx.x, at = (int64_t(blockIdx.y) * blockDim.x + threadIdx.x) * 4;
  const int remaining = narrow(p.outputs - at);
  await_inputs();
  if (row >= rows_in(p.step, p.rows)) return;
  const float* products = static_cast<const float*>(p.staged) + row * p.outputs * (p.gated ? 2 : 1);
  const RowTerms terms = p.terms[row];
  float v[4], up[4] = {1, 1, 1, 1}, residual[4] = {};
  read(v, products + at, remaining);
  if (p.gated) read(up, products + p.outputs + at, remaining);
  if (p.residual) read(residual, p.residual + row * p.out_stride + at, remaining);
  const auto apply_scales = [&](float (&values)[4], int64_t stored) {
    float scale[4] = {1, 1, 1, 1}, bias[4] = {};
    if (p.scales) read(scale, p.scales + stored, remaining);
    if (p.bias) read(bias, p.bias + stored, remaining);
    FI_UNROLL
    for (int i = 0; i < 4; ++i) values[i] = scale_and_bias(values[i] * terms.scale, scale[i], terms.mean, bias[i]);
  };
  apply_scales(v, at);
  if (p.gated) apply_scales(up, p.outputs + at);
  FI_UNROLL
  for (int i = 0; i < 4; ++i) v[i] = activate_and_gate(p, v[i], up[i]) + residual[i];
  write(p.out + row * p.out_stride + at, v, remaining);
}

struct WidenParams {
  int64_t rows, width;  // The width is padded.
  const void* weight;
  int64_t variant;  // As in LinearParams.
  fp16* out;        // [rows, width]

  FI_FIELDS(rows, width, weight, variant, out)
};

template <class W>
__global__ void widen_kernel(WidenParams p, RowFormat<W> format) {
  const int64_t row = blockIdx.x;
  const int pack = blockIdx.y * kThreads + threadIdx.x;
  await_inputs();
  if (pack * kPerPack<W> >= p.width) return;
  const auto w = format.unpack(WeightRow<W>(p.weight, row, int(p.width), format).fetch(pack));
  FI_UNROLL
  for (int i = 0; i < kPerPack<W> / 2; i += 4) {
    const Pack<fp16> wide{{operands(w, i), operands(w, i + 1), operands(w, i + 2), operands(w, i + 3)}};
    store(p.out + row * p.width + pack * kPerPack<W> + 2 * i, wide, kPerPack<fp16>);
  }
}

template <class W>
void widen_rows(const WidenParams& p, Context& context) {
  launch(widen_kernel<W>, {p.rows, ceil_div(p.width, kThreads * kPerPack<W>)}, kThreads, 0, context, p,
         RowFormat<W>(p.variant));
}

void widen_groupwise(const WidenParams& p, Context& context) {
  with_groupwise_tag(p.variant, [&](auto tag) { widen_rows<decltype(tag)>(p, context); });
}

template <class W>
void linear_prologue(const StagedParams& p, Context& context) { stage<W>(p, false, context); }

void linear_epilogue(const StagedParams& p, Context& context) {
  launch(epilogue_kernel, {p.rows, ceil_div(p.outputs, 4 * kThreads)}, threads_for(p.outputs, kThreads), 0, context, p);
}

}  // namespace

template <class W>
void stage(const StagedParams& p, bool in_chunks, Context& context) {
  // int4's rows are staged as int8's, and those of all the groupwise formats alike.
  using Staged = std::conditional_t<kGroupwise<W>, Groupwise<kNibbleCodes>, std::conditional_t<kRotated<W>, int8_t, W>>;
  launch(prologue_kernel<Staged>, {p.x_rows}, threads_for(p.inputs, kMaxTeam), 0, context, p, in_chunks);
}

template void stage<fp16>(const StagedParams&, bool, Context&);
template void stage<bf16>(const StagedParams&, bool, Context&);
template void stage<int8_t>(const StagedParams&, bool, Context&);
template void stage<Nibble>(const StagedParams&, bool, Context&);
template void stage<Groupwise<kNibbleCodes>>(const StagedParams&, bool, Context&);
template void stage<Groupwise<kTableCodes>>(const StagedParams&, bool, Context&);
template void stage<Groupwise<kWideCodes>>(const StagedParams&, bool, Context&);

namespace {

FI_FLOAT_KERNELS(linear_prologue, StagedParams, linear_prologue);
FI_KERNEL(linear_prologue_int8, StagedParams, linear_prologue<int8_t>);
FI_KERNEL(linear_prologue_int8_split, StagedParams, linear_prologue<int8_t>);
FI_KERNEL(linear_prologue_int4, StagedParams, linear_prologue<Nibble>);
FI_KERNEL(linear_prologue_groupwise, StagedParams, linear_prologue<Groupwise<kNibbleCodes>>);
FI_KERNEL(widen_int8, WidenParams, widen_rows<int8_t>);
FI_KERNEL(widen_int8_split, WidenParams, widen_rows<int8_t>);
FI_KERNEL(widen_int4, WidenParams, widen_rows<Nibble>);
FI_KERNEL(widen_groupwise, WidenParams, widen_groupwise);
FI_KERNEL(linear_epilogue_fp32, StagedParams, linear_epilogue);

}  // namespace
}  // namespace fi
