// The short causal convolution. Every token reads its own inputs, so the threads share out tokens and channels freely.
#include "params/conv.h"

#include "cpu/epilogue.h"
#include "cpu/team.h"

namespace fi {
namespace {

constexpr int64_t kBlockChannels = 256;

void convolve_block(const ShortConvParams& p, int64_t t, int64_t channel, int64_t count) {
  const StateLink link = p.links[t];
  float* const out = p.out + t * p.width + channel;
  std::fill_n(out, count, 0.0f);
  for (int64_t tap = 0; tap < p.taps; ++tap) {
    const ConvInput input = conv_input(p, t, p.taps - 1 - tap);
    const int64_t offset = tap * p.width + channel;
    for_vectors(count, [&](int64_t i, int n) {
      vf u = input.x ? load(input.x + channel + i, n) : vf{};
      if (input.x && input.gate) u *= load(input.gate + channel + i, n);
      if (link.state_out) store(link.state_out + p.state_offset + offset + i, u, n);
      store(out + i, load(out + i, n) + u * load(p.weights + offset + i, n), n);
    });
  }
  const float* output_gate = p.output_gate ? p.output_gate + t * p.stride + channel : nullptr;
  for_vectors(count, [&](int64_t i, int n) {
    vf sum = p.bias ? load(out + i, n) + load(p.bias + channel + i, n) : load(out + i, n);
    if (p.silu) sum = activate<kSilu>(sum);
    if (output_gate) sum = link.is_padding ? vf{} : sum * load(output_gate + i, n);
    store(out + i, sum, n);
  });
}

void short_conv(const ShortConvParams& params, Context& context) {
  const ShortConvParams p = params;  // A local copy, which the compiler knows that no store can change.
  const int64_t blocks = ceil_div(p.width, kBlockChannels);
  const Range mine = context.share(p.step->count * blocks);
  for (int64_t item = mine.begin; item < mine.end; ++item) {
    const int64_t channel = item % blocks * kBlockChannels;
    convolve_block(p, item / blocks, channel, std::min(kBlockChannels, p.width - channel));
  }
}

FI_KERNEL(short_conv_fp32, ShortConvParams, short_conv);

}  // namespace
}  // namespace fi
