// Applies penalties, biases, bans and token masks. A block takes one part of a row of logits, and looks through each of
// the row's lists for the ids in that part. So it counts in shared memory, and needs no workspace.
#include "cuda/team.cuh"
#include "params/sample.h"

namespace fi {
namespace {

constexpr int kThreads = 256, kPart = 2048;

__global__ void __launch_bounds__(kThreads, 2) process_logits_kernel(ProcessLogitsParams p) {
  __shared__ unsigned in_prompt[kPart], generated[kPart], banned[kPart];
  await_inputs();
  if (blockIdx.x >= rows_in(p.step, p.rows)) return;
  const SampleSettings& settings = p.settings[blockIdx.x];
  const int first = blockIdx.y * kPart, size = least(kPart, int(p.vocabulary) - first);
  const float* logits = p.logits + blockIdx.x * p.vocabulary + first;
  float* out = p.out + blockIdx.x * p.vocabulary + first;
  const auto for_ids_in_part = [&](const int32_t* ids, int64_t count, auto use) {
    for (int64_t index = threadIdx.x; index < count; index += kThreads)
      if (ids[index] >= first && ids[index] < first + size) use(ids[index] - first, index);
  };

  for (int i = threadIdx.x; i < size; i += kThreads) in_prompt[i] = generated[i] = banned[i] = 0;
  __syncthreads();
  for_ids_in_part(settings.history, settings.history_length, [&](int i, int64_t index) {
    atomicAdd((index < settings.prompt_length ? in_prompt : generated) + i, 1u);
  });
  for_ids_in_part(settings.banned_ids, settings.banned_count, [&](int i, int64_t) { atomicAdd(banned + i, 1u); });
  __syncthreads();
  for (int i = threadIdx.x; i < size; i += kThreads) {
    const float logit = in_prompt[i] || generated[i] ? penalized(logits[i], generated[i], settings) : logits[i];
    out[i] = !banned[i] && is_allowed(settings, first + i) ? logit : -kInfinity;
  }
  __syncthreads();
  for_ids_in_part(settings.bias_ids, settings.bias_count,
                  [&](int i, int64_t index) { out[i] = biased(out[i], settings.bias_values[index]); });
}

void process_logits(const ProcessLogitsParams& p, Context& context) {
  launch(process_logits_kernel, {p.rows, ceil_div(p.vocabulary, kPart)}, kThreads, 0, context, p);
}

FI_KERNEL(process_logits_fp32, ProcessLogitsParams, process_logits);

}  // namespace
}  // namespace fi
