// The short causal convolution. A thread takes one channel of one token.
#include "params/conv.h"

#include "cuda/team.cuh"

namespace fi {
namespace {

constexpr int kThreads = 256;

__global__ void short_conv_kernel(ShortConvParams p) {
  const int64_t t = blockIdx.x, channel = int64_t(blockIdx.y) * kThreads + threadIdx.x;
  await_inputs();
  if (t >= rows_in(p.step, p.rows) || channel >= p.width) return;
  const StateLink link = p.links[t];
  float sum = 0;
  for (int64_t tap = 0; tap < p.taps; ++tap) {
    const ConvInput input = conv_input(p, t, p.taps - 1 - tap);
    const float u = !input.x ? 0 : input.gate ? input.x[channel] * input.gate[channel] : input.x[channel];
    if (link.state_out) link.state_out[p.state_offset + tap * p.width + channel] = u;
    sum += u * p.weights[tap * p.width + channel];
  }
  if (p.bias) sum += p.bias[channel];
  if (p.silu) sum /= 1 + expf(-sum);
  if (p.output_gate) sum = link.is_padding ? 0 : sum * p.output_gate[t * p.stride + channel];
  p.out[t * p.width + channel] = sum;
}

void short_conv(const ShortConvParams& p, Context& context) {
  launch(short_conv_kernel, {p.rows, ceil_div(p.width, kThreads)}, kThreads, 0, context, p);
}

FI_KERNEL(short_conv_fp32, ShortConvParams, short_conv);

}  // namespace
}  // namespace fi
