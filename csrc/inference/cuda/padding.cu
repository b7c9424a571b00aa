// Overwrites the rows of padding with their sequence's mean. The blocks of a sequence's first token do its work, with a
// thread for each channel.
#include "params/padding.h"

#include "cuda/team.cuh"

namespace fi {
namespace {

constexpr int kThreads = 128;

__global__ void fill_padding_kernel(FillPaddingParams p) {
  const int64_t start = blockIdx.x, channel = blockIdx.y * kThreads + threadIdx.x;
  await_inputs();
  if (start >= rows_in(p.step, p.rows) || channel >= p.width) return;
  if (start > 0 && in_one_sequence(p.tokens[start - 1], p.tokens[start])) return;
  const PaddedSequence sequence = sequence_from(p, start);
  if (!sequence.has_padding) return;
  float sum = 0;
  for (int64_t t = start; p.values && t < sequence.end; ++t) sum += p.values[t * p.stride + channel];
  const float mean = sum / float(sequence.end - start);
  for (int64_t t = start; t < sequence.end; ++t)
    if (is_padding(p.tokens[t])) p.out[t * p.width + channel] = mean;
}

void fill_padding(const FillPaddingParams& p, Context& context) {
  launch(fill_padding_kernel, {p.rows, ceil_div(p.width, kThreads)}, kThreads, 0, context, p);
}

FI_KERNEL(fill_padding_fp32, FillPaddingParams, fill_padding);

}  // namespace
}  // namespace fi
