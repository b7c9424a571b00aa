// Routes tokens to experts, and sums the experts' outputs. The experts' GEMMs are in grouped_product.h.
#include "params/moe.h"

#include <utility>

#include "cpu/moments.h"
#include "cpu/team.h"

namespace fi {
namespace {

// With no more tokens than this, one thread routes them sooner than the team would pass a barrier.
constexpr int64_t kMaxSerialTokens = 2;

// Returns the index of the first largest value. None may be NaN.
int64_t argmax(const float* values, int64_t count) {
  vf top = splat(-kInfinity), where{};
  for_vectors(count, [&](int64_t i, int n) {
    const vf v = first(load(values + i, n), n, -kInfinity);
    where = v > top ? to_floats(iota() + int32_t(i)) : where;
    top = vmax(top, v);
  });
  return int64_t(-reduce_max(top == reduce_max(top) ? -where : splat(-kInfinity)));
}

// Sets the keys of every expert outside the best groups to -infinity.
void drop_groups(const RouteParams& p, float* keys) {
  const int64_t size = p.experts / p.groups;
  float sums[32];
  for (int64_t group = 0; group < p.groups; ++group) {
    float *members = keys + group * size, &best = members[argmax(members, size)];
    const float top = std::exchange(best, -kInfinity);
    sums[group] = top + members[argmax(members, size)];
    best = top;
  }
  for (int64_t kept = 0; kept < p.active_groups; ++kept) sums[argmax(sums, p.groups)] = -kInfinity;
  for (int64_t group = 0; group < p.groups; ++group)
    if (sums[group] != -kInfinity) std::fill_n(keys + group * size, size, -kInfinity);
}

// `keys` has room for the score by which each expert is chosen.
void choose_experts(const RouteParams& p, int64_t t, float* keys) {
  float *x = p.logits + t * p.width, *weights = p.weights + t * p.active;
  int32_t* chosen = p.chosen + t * p.active;
  const float largest = p.sigmoid ? 0 : [&] {
    vf top = splat(-kInfinity);
    for_vectors(p.experts, [&](int64_t i, int n) { top = vmax(top, first(load(x + i, n), n, -kInfinity)); });
    return reduce_max(top);
  }();
  for_vectors(p.experts, [&](int64_t i, int n) {
    const vf logit = load(x + i, n);
    const vf score = p.sigmoid ? sigmoid(logit) : vexp(logit - largest);
    store(x + i, score, n);
    store(keys + i, vmax(p.selection_bias ? score + load(p.selection_bias + i, n) : score, splat(kLowestScore)), n);
  });
  if (p.active_groups < p.groups) drop_groups(p, keys);
  const float total = sum_vectors(p.experts, [&](int64_t i, int n) { return load(x + i, n); });
  const float zero_or_nan = 0 * total;  // A NaN in any logit makes the weights NaN too, as in a softmax.
  float chosen_total = zero_or_nan;
  for (int64_t j = 0; j < p.active; ++j) {
    chosen[j] = int32_t(argmax(keys, p.experts));
    chosen_total += x[chosen[j]];
    keys[chosen[j]] = -kInfinity;
  }
  const float divisor = p.normalize ? chosen_total + p.epsilon : p.sigmoid ? 1 + zero_or_nan : total;
  for (int64_t j = 0; j < p.active; ++j)
    weights[j] = x[chosen[j]] / divisor * p.scale * (p.expert_scales ? p.expert_scales[chosen[j]] : 1);
}

// Sorts the pairs by expert. This counting sort is too short to parallelize.
void sort_pairs(const RouteParams& p) {
  const int64_t pairs = p.step->count * p.active;
  std::fill_n(p.offsets, p.experts + 1, 0);
  for (int64_t pair = 0; pair < pairs; ++pair) p.places[pair] = p.offsets[p.chosen[pair] + 1]++;
  for (int64_t expert = 0; expert < p.experts; ++expert) p.offsets[expert + 1] += p.offsets[expert];
  for (int64_t pair = 0; pair < pairs; ++pair) {
    p.places[pair] += p.offsets[p.chosen[pair]];
    p.sources[p.places[pair]] = int32_t(pair / p.active);
  }
}

void route(const RouteParams& p, Context& context) {
  const int64_t tokens = p.step->count;
  const bool serial = tokens <= kMaxSerialTokens;
  if (serial && context.thread) return;
  const Range my_tokens = serial ? Range{0, tokens} : context.share(tokens);
  float* keys = context.scratch<float>(p.experts);
  for (int64_t t = my_tokens.begin; t < my_tokens.end; ++t) {
    if (keys) choose_experts(p, t, keys);
    else std::fill_n(p.chosen + t * p.active, p.active, 0);  // The later kernels still run, and follow the routing.
  }
  if (!serial) context.barrier();
  if (context.thread == 0) sort_pairs(p);
}

// The threads share runs of columns, so that a single token's sum is not left to one of them.
void combine(const CombineParams& params, Context& context) {
  constexpr int64_t kRun = 256;
  const CombineParams p = params;  // A local copy, so that the compiler knows that the stores below do not alias it.
  const int64_t runs = ceil_div(p.width, kRun);
  const Range my_runs = context.share(p.step->count * runs);
  for (int64_t run = my_runs.begin; run < my_runs.end; ++run) {
    const int64_t t = run / runs, start = run % runs * kRun;
    const float gate = p.shared ? 1 / (1 + std::exp(-p.gates[t * p.gate_stride])) : 0;
    for_vectors(std::min(kRun, p.width - start), [&](int64_t offset, int n) {
      const int64_t i = start + offset, at = t * p.width + i;
      vf sum = p.shared ? load(p.shared + at, n) * gate : vf{};
      for (int64_t pair = t * p.active; pair < (t + 1) * p.active; ++pair)
        sum += load(p.results + p.places[pair] * p.width + i, n) * p.weights[pair];
      store(p.out + at, p.residual ? sum + load(p.residual + at, n) : sum, n);
    });
  }
}

FI_KERNEL(route_fp32, RouteParams, route);
FI_KERNEL(combine_fp32, CombineParams, combine);

}  // namespace
}  // namespace fi
