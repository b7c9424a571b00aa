// The short causal convolution. Every token reads its own inputs, so the threads share out tokens and channels freely.
#include "params/conv.h"

#include "cpu/epilogue.h"
#include "cpu/team.h"

namespace fi {
namespace {

constexpr int64_t kBlockChannels = 512;

// `inputs` is scratch for the taps.
void convolve_block(const ShortConvParams& p, int64_t t, int64_t first_channel, int64_t count, ConvInput* inputs) {
  const StateLink link = p.links[t];
  for (int64_t tap = 0; tap < p.taps; ++tap) inputs[tap] = conv_input(p, t, p.taps - 1 - tap);
  for_vectors(count, [&](int64_t i, int n) __attribute__((always_inline)) {
    const int64_t channel = first_channel + i;
    vf sum{};
    for (int64_t tap = 0, at = channel; tap < p.taps; ++tap, at += p.width) {
      const ConvInput input = inputs[tap];
      vf u = input.x ? load(input.x + channel, n) : vf{};
      if (input.x && input.gate) u *= load(input.gate + channel, n);
      if (link.state_out) store(link.state_out + p.state_offset + at, u, n);
      multiply_add(sum, u, load(p.weights + at, n));
    }
    if (p.bias) sum += load(p.bias + channel, n);
    if (p.silu) sum = activate<kSilu>(sum);
    if (p.output_gate) sum = link.is_padding ? vf{} : sum * load(p.output_gate + t * p.stride + channel, n);
    store(p.out + t * p.width + channel, sum, n);
  });
}

void short_conv(const ShortConvParams& params, Context& context) {
  const ShortConvParams p = params;  // A local copy, which the compiler knows that no store can change.
  const int64_t blocks = ceil_div(p.width, kBlockChannels);
  const Range mine = context.share(p.step->count * blocks);
  ConvInput* const inputs = context.scratch<ConvInput>(p.taps);
  for (int64_t item = mine.begin; inputs && item < mine.end; ++item) {
    const int64_t channel = item % blocks * kBlockChannels;
    convolve_block(p, item / blocks, channel, std::min(kBlockChannels, p.width - channel), inputs);
  }
}

FI_KERNEL(short_conv_fp32, ShortConvParams, short_conv);

}  // namespace
}  // namespace fi
