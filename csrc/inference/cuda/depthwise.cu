// The depthwise convolutions of speech encoders. A thread takes one channel of one position.
#include "cuda/linear.cuh"
#include "cuda/team.cuh"
#include "params/audio.h"

namespace fi {
namespace {

constexpr int kConvThreads = 256;

__global__ void depthwise_conv_kernel(DepthwiseConvParams p) {
  const int64_t position = blockIdx.x, channel = int64_t(blockIdx.y) * kConvThreads + threadIdx.x;
  await_inputs();
  if (channel >= p.channels) return;
  float sum = p.bias ? p.bias[channel] : 0;
  for (int64_t time_tap = 0; time_tap < p.time_taps; ++time_tap)
    for (int64_t bin_tap = 0; bin_tap < p.bin_taps; ++bin_tap)
      if (const float* x = tap_input(p, position / p.bins, position % p.bins, time_tap, bin_tap))
        sum += x[p.x_channels == 1 ? 0 : channel] * p.weights[(time_tap * p.bin_taps + bin_tap) * p.channels + channel];
  p.out[position * p.channels + channel] = activate(sum, p.activation);
}

void depthwise_conv(const DepthwiseConvParams& p, Context& context) {
  launch(depthwise_conv_kernel, {p.frames * p.bins, ceil_div(p.channels, kConvThreads)}, kConvThreads, 0, context, p);
}

__global__ void glu_conv_kernel(GluConvParams p) {
  const int64_t t = blockIdx.x, channel = int64_t(blockIdx.y) * kConvThreads + threadIdx.x;
  await_inputs();
  if (t >= rows_in(p.step, p.rows) || channel >= p.width) return;
  float sum = p.bias[channel];
  for (int64_t tap = 0, distance = -(p.taps / 2); tap < p.taps; ++tap, ++distance) {
    if (!sees_neighbour(p.tokens[t], distance)) continue;
    const float* x = p.x + (t + distance) * 2 * p.width + channel;
    sum += x[0] / (1 + expf(-x[p.width])) * p.weights[tap * p.width + channel];
  }
  p.out[t * p.width + channel] = activate(sum, p.activation);
}

void glu_conv(const GluConvParams& p, Context& context) {
  launch(glu_conv_kernel, {p.rows, ceil_div(p.width, kConvThreads)}, kConvThreads, 0, context, p);
}

FI_KERNEL(depthwise_conv_fp32, DepthwiseConvParams, depthwise_conv);
FI_KERNEL(glu_conv_fp32, GluConvParams, glu_conv);

}  // namespace
}  // namespace fi
