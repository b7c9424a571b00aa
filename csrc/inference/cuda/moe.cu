// Routes tokens to experts, and sums the experts' outputs. The experts' GEMMs are in gemv.cu and mma.cu. No sum depends
// on the order in which blocks run, so the results are bitwise reproducible.
#include "params/moe.h"

#include "cuda/pack.cuh"

namespace fi {
namespace {

constexpr int kThreads = 128;

// A warp takes a token. Each lane reads and writes only its own logits.
__global__ void choose_kernel(RouteParams p) {
  constexpr float kTaken = -1;  // No exponential is negative.
  const int64_t t = blockIdx.x;
  const int lane = threadIdx.x, experts = int(p.experts);
  await_inputs();
  if (t >= rows_in(p.step, p.rows)) return;
  float* x = p.logits + t * p.width;
  float largest = -kInfinity, total = 0;
  for (int e = lane; e < experts; e += kWarp) largest = fmaxf(largest, x[e]);
  largest = reduce_lanes(largest, Max());
  for (int e = lane; e < experts; e += kWarp) {
    const float weight = expf(x[e] - largest);
    total += weight;
    x[e] = fmaxf(weight, 0);  // A NaN becomes 0 here, and reaches the weights through the total.
  }
  total = reduce_lanes(total, Sum());
  float chosen_total = 0 * total;
  for (int j = 0; j < p.active; ++j) {
    float lane_max = kTaken;
    int best = experts;
    for (int e = lane; e < experts; e += kWarp)
      if (x[e] > lane_max) lane_max = x[e], best = e;
    const float weight = reduce_lanes(lane_max, Max());
    best = -reduce_lanes(lane_max == weight ? -best : -experts, Max());
    chosen_total += weight;
    if (lane == best % kWarp) x[best] = kTaken;
    if (lane == j % kWarp) p.chosen[t * p.active + j] = best, p.weights[t * p.active + j] = weight;
  }
  for (int j = lane; j < p.active; j += kWarp) p.weights[t * p.active + j] /= p.normalize ? chosen_total : total;
}

// A warp takes an expert, and each lane a run of the pairs.
__global__ void sort_kernel(RouteParams p) {
  const int expert = blockIdx.x, lane = threadIdx.x;
  await_inputs();
  const int pairs = int(rows_in(p.step, p.rows) * p.active), pairs_per_lane = ceil_div(pairs, kWarp);
  const int begin = lane * pairs_per_lane, end = least(begin + pairs_per_lane, pairs);
  int before = 0, lane_count = 0;
  for (int pair = begin; pair < end; ++pair) before += p.chosen[pair] < expert, lane_count += p.chosen[pair] == expert;
  int sorted_index = reduce_lanes(before, Sum());
  if (lane == 0) p.offsets[expert] = sorted_index;
  sorted_index += sum_of_earlier_lanes(lane_count);
  for (int pair = begin; pair < end; ++pair)
    if (p.chosen[pair] == expert) p.sources[sorted_index] = pair / int(p.active), p.places[pair] = sorted_index++;
}

__global__ void combine_kernel(CombineParams p) {
  const int64_t t = blockIdx.x, at = (int64_t(blockIdx.y) * blockDim.x + threadIdx.x) * 4;
  const int remaining = narrow(p.width - at);
  await_inputs();
  if (t >= rows_in(p.step, p.rows)) return;
  float sum[4] = {};
  const auto add = [&](const float* row, float weight) {
    float v[4];
    read(v, row + at, remaining);
    FI_UNROLL
    for (int i = 0; i < 4; ++i) sum[i] += v[i] * weight;
  };
  if (p.shared) add(p.shared + t * p.width, 1 / (1 + expf(-p.gates[t * p.gate_stride])));
  for (int64_t pair = t * p.active; pair < (t + 1) * p.active; ++pair)
    add(p.results + p.places[pair] * p.width, p.weights[pair]);
  if (p.residual) add(p.residual + t * p.width, 1);
  write(p.out + t * p.width + at, sum, remaining);
}

void route(const RouteParams& p, Context& context) {
  launch(choose_kernel, {p.rows}, kWarp, 0, context, p);
  launch(sort_kernel, {p.experts + 1}, kWarp, 0, context, p);  // The extra block writes only the number of pairs.
}

void combine(const CombineParams& p, Context& context) {
  launch(combine_kernel, {p.rows, ceil_div(p.width, 4 * kThreads)}, threads_for(p.width, kThreads), 0, context, p);
}

FI_KERNEL(route_fp32, RouteParams, route);
FI_KERNEL(combine_fp32, CombineParams, combine);

}  // namespace
}  // namespace fi
