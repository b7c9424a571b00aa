// Overwrites the rows of padding with their sequence's mean. The threads share the channels, a cache line at a time.
#include "params/padding.h"

#include "cpu/simd.h"
#include "cpu/team.h"

namespace fi {
namespace {

constexpr int64_t kLineFloats = 16;

void fill_padding(const FillPaddingParams& p, Context& context) {
  const Range lines = context.share(ceil_div(p.width, kLineFloats));
  const int64_t channel = lines.begin * kLineFloats, count = std::min(lines.end * kLineFloats, p.width) - channel;
  float* mean = count > 0 ? context.scratch<float>(count) : nullptr;
  if (!mean) return;
  PaddedSequence sequence;
  for (int64_t start = 0; start < p.step->count; start = sequence.end) {
    sequence = sequence_from(p, start);
    if (!sequence.has_padding) continue;
    const float weight = 1.0f / (sequence.end - start);
    std::fill_n(mean, count, 0.0f);
    for (int64_t t = start; p.values && t < sequence.end; ++t) {
      const float* value = p.values + t * p.stride + channel;
      for_vectors(count, [&](int64_t i, int n) {
        store(mean + i, load(mean + i, n) + load(value + i, n) * weight, n);
      });
    }
    for (int64_t t = start; t < sequence.end; ++t)
      if (is_padding(p.tokens[t])) std::copy_n(mean, count, p.out + t * p.width + channel);
  }
}

FI_KERNEL(fill_padding_fp32, FillPaddingParams, fill_padding);

}  // namespace
}  // namespace fi
