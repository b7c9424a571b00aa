// The depthwise convolutions of speech encoders. The lanes are channels, and the threads share out the positions.
#include "cpu/epilogue.h"
#include "cpu/team.h"
#include "params/audio.h"

namespace fi {
namespace {

struct Tap {
  const float *x, *weights;
};

// Writes activation(bias + the sum of the taps) for `width` channels. With kOneInput, a tap's x is a single value.
template <Activation A, bool kOneInput>
void sum_taps(const Tap* taps, int64_t count, const float* bias, int64_t width, float* out) {
  const auto term = [](Tap tap, int64_t i, int n) __attribute__((always_inline)) {
    return (kOneInput ? splat(*tap.x) : load(tap.x + i, n)) * load(tap.weights + i, n);
  };
  constexpr int V = 8;  // Enough sums to hide the latency of the multiplications.
  int64_t start = 0;
  for (; start + V * kLanes <= width; start += V * kLanes) {
    vf sums[V];
    FI_UNROLL for (int v = 0; v < V; ++v) sums[v] = bias ? load(bias + start + v * kLanes) : vf{};
    for (int64_t tap = 0; tap < count; ++tap)
      FI_UNROLL for (int v = 0; v < V; ++v) sums[v] += term(taps[tap], start + v * kLanes, kLanes);
    FI_UNROLL for (int v = 0; v < V; ++v) store(out + start + v * kLanes, activate<A>(sums[v]));
  }
  for_vectors(width - start, [&](int64_t i, int n) {
    vf sum = bias ? load(bias + start + i, n) : vf{};
    for (int64_t tap = 0; tap < count; ++tap) sum += term(taps[tap], start + i, n);
    store(out + start + i, activate<A>(sum), n);
  });
}

template <bool kOneInput>
auto select_sum(int64_t activation) {
  constexpr decltype(&sum_taps<kNone, kOneInput>) kByActivation[] = {
      sum_taps<kNone, kOneInput>,  sum_taps<kGelu, kOneInput>, sum_taps<kGeluTanh, kOneInput>,
      sum_taps<kRelu, kOneInput>,  sum_taps<kRelu2, kOneInput>, sum_taps<kSilu, kOneInput>,
      sum_taps<kQuickGelu, kOneInput>};
  return kByActivation[activation];
}

void depthwise_conv(const DepthwiseConvParams& params, Context& context) {
  const DepthwiseConvParams p = params;  // A local copy, which the compiler knows that no store can change.
  const auto sum = p.x_channels == 1 ? select_sum<true>(p.activation) : select_sum<false>(p.activation);
  const Range mine = context.share(p.frames * p.bins);
  Tap* const taps = context.scratch<Tap>(p.time_taps * p.bin_taps);
  for (int64_t position = mine.begin; taps && position < mine.end; ++position) {
    const int64_t frame = position / p.bins, bin = position % p.bins;
    int64_t count = 0;
    for (int64_t time_tap = 0; time_tap < p.time_taps; ++time_tap)
      for (int64_t bin_tap = 0; bin_tap < p.bin_taps; ++bin_tap)
        if (const float* x = tap_input(p, frame, bin, time_tap, bin_tap))
          taps[count++] = {x, p.weights + (time_tap * p.bin_taps + bin_tap) * p.channels};
    sum(taps, count, p.bias, p.channels, p.out + position * p.channels);
  }
}

// Each thread gates a token once, into a ring that holds the last `taps` tokens.
void glu_conv(const GluConvParams& params, Context& context) {
  const GluConvParams p = params;
  const auto sum = select_sum<false>(p.activation);
  const Range mine = context.share(p.step->count);
  const int64_t reach = p.taps / 2, stride = round_up(p.width, kLanes);
  float* const ring = static_cast<float*>(context.scratch_bytes(p.taps * (stride * sizeof(float) + sizeof(Tap))));
  if (!ring) return;
  Tap* const taps = reinterpret_cast<Tap*>(ring + p.taps * stride);
  for (int64_t t = mine.begin, gated = std::max<int64_t>(t - reach, 0); t < mine.end; ++t) {
    for (; gated <= std::min(t + reach, p.step->count - 1); ++gated) {
      const float* const x = p.x + gated * 2 * p.width;
      float* const u = ring + gated % p.taps * stride;
      for_vectors(p.width, [&](int64_t i, int n) { store(u + i, load(x + i, n) * sigmoid(load(x + p.width + i, n))); });
    }
    int64_t count = 0;
    for (int64_t tap = 0; tap < p.taps; ++tap)
      if (sees_neighbour(p.tokens[t], tap - reach))
        taps[count++] = {ring + (t + tap - reach) % p.taps * stride, p.weights + tap * p.width};
    sum(taps, count, p.bias, p.width, p.out + t * p.width);
  }
}

FI_KERNEL(depthwise_conv_fp32, DepthwiseConvParams, depthwise_conv);
FI_KERNEL(glu_conv_fp32, GluConvParams, glu_conv);

}  // namespace
}  // namespace fi
