// Routes tokens to experts, and sums the experts' outputs. The experts' GEMMs are in gemv.cu and mma.cu. No sum depends
// on the order in which blocks run, so the results are bitwise reproducible.
#include "params/moe.h"

#include "cuda/pack.cuh"

namespace fi {
namespace {

constexpr int kThreads = 128;

struct Choice {
  float key;
  int index;
};

// Returns to every lane the first index below `count` with the largest `key(index)`, which must not be NaN.
template <class Key>
FI_DEVICE Choice argmax(int count, Key key) {
  Choice mine{-kInfinity, count};
  for (int index = threadIdx.x; index < count; index += kWarp)
    if (const float value = key(index); value > mine.key) mine = {value, index};
  const float top = reduce_lanes(mine.key, Max());
  return {top, -reduce_lanes(mine.key == top ? -mine.index : -count, Max())};
}

// A warp takes a token. Each lane reads and writes only its own logits.
__global__ void choose_kernel(RouteParams p) {
  constexpr float kExcluded = -1;  // No score is negative.
  const int64_t t = blockIdx.x;
  const int lane = threadIdx.x, experts = int(p.experts);
  await_inputs();
  if (t >= rows_in(p.step, p.rows)) return;
  float* x = p.logits + t * p.width;
  float largest = -kInfinity, total = 0;
  for (int e = lane; e < experts; e += kWarp) largest = fmaxf(largest, x[e]);
  largest = reduce_lanes(largest, Max());
  for (int e = lane; e < experts; e += kWarp) {
    const float score = p.sigmoid ? 1 / (1 + expf(-x[e])) : expf(x[e] - largest);
    total += score;
    x[e] = fmaxf(score, 0);  // A NaN becomes 0 here, and reaches the weights through the total.
  }
  total = reduce_lanes(total, Sum());
  const auto key = [&](int e) {
    return x[e] == kExcluded ? -kInfinity : fmaxf(x[e] + (p.selection_bias ? p.selection_bias[e] : 0), kLowestScore);
  };

  if (p.active_groups < p.groups) {
    const int groups = int(p.groups), size = experts / groups;
    float group_sum = -kInfinity;  // Each lane holds that of one group.
    for (int group = 0; group < groups; ++group) {
      const auto best_but = [&](int taken) {
        return argmax(experts, [&](int e) { return e / size == group && e != taken ? key(e) : -kInfinity; });
      };
      const Choice best = best_but(-1), second = best_but(best.index);
      if (lane == group) group_sum = best.key + second.key;
    }
    uint32_t kept = 0;
    for (int j = 0; j < p.active_groups; ++j)
      kept |= 1u << argmax(groups, [&](int group) { return kept >> group & 1 ? -kInfinity : group_sum; }).index;
    for (int e = lane; e < experts; e += kWarp)
      if (!(kept >> e / size & 1)) x[e] = kExcluded;
  }

  float chosen_total = 0 * total;
  for (int j = 0; j < p.active; ++j) {
    const int best = argmax(experts, key).index;
    const float score = reduce_lanes(lane == best % kWarp ? x[best] : 0.0f, Sum());
    chosen_total += score;
    if (lane == best % kWarp) x[best] = kExcluded;
    if (lane == j % kWarp) p.chosen[t * p.active + j] = best, p.weights[t * p.active + j] = score;
  }
  const float divisor = p.normalize ? chosen_total + p.epsilon : p.sigmoid ? 1 + 0 * total : total;
  for (int64_t pair = t * p.active + lane; pair < (t + 1) * p.active; pair += kWarp)
    p.weights[pair] = p.weights[pair] / divisor * p.scale * (p.expert_scales ? p.expert_scales[p.chosen[pair]] : 1);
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
