// Routes tokens to experts, and sums the experts' outputs. The experts' GEMMs are in linear.cpp.
#include "params/moe.h"

#include "cpu/moments.h"
#include "cpu/team.h"

namespace fi {
namespace {

void choose_experts(const RouteParams& p, int64_t t) {
  constexpr float kTaken = -1;  // No exponential is negative.
  float *x = p.logits + t * p.width, *weights = p.weights + t * p.active;
  vf top = splat(-kInfinity);
  for_vectors(p.experts, [&](int64_t i, int n) { top = vmax(top, first(load(x + i, n), n, -kInfinity)); });
  const float largest = reduce_max(top);
  for_vectors(p.experts, [&](int64_t i, int n) { store(x + i, vexp(load(x + i, n) - largest), n); });
  const float total = sum_vectors(p.experts, [&](int64_t i, int n) { return load(x + i, n); });
  float chosen_total = 0 * total;  // A NaN in any logit makes the weights NaN too, as in a softmax.
  for (int64_t j = 0; j < p.active; ++j) {
    int64_t best = 0;
    while (x[best] == kTaken) ++best;
    for (int64_t expert = best + 1; expert < p.experts; ++expert) best = x[expert] > x[best] ? expert : best;
    p.chosen[t * p.active + j] = int32_t(best);
    chosen_total += weights[j] = x[best];
    x[best] = kTaken;
  }
  for (int64_t j = 0; j < p.active; ++j) weights[j] /= p.normalize ? chosen_total : total;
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
  const Range my_tokens = context.share(p.step->count);
  for (int64_t t = my_tokens.begin; t < my_tokens.end; ++t) choose_experts(p, t);
  context.barrier();
  if (context.thread == 0) sort_pairs(p);
}

void combine(const CombineParams& p, Context& context) {
  const Range my_tokens = context.share(p.step->count);
  for (int64_t t = my_tokens.begin; t < my_tokens.end; ++t) {
    const float gate = p.shared ? 1 / (1 + std::exp(-p.gates[t * p.gate_stride])) : 0;
    for_vectors(p.width, [&](int64_t i, int n) {
      vf sum = p.shared ? load(p.shared + t * p.width + i, n) * gate : vf{};
      for (int64_t pair = t * p.active; pair < (t + 1) * p.active; ++pair)
        sum += load(p.results + p.places[pair] * p.width + i, n) * p.weights[pair];
      store(p.out + t * p.width + i, p.residual ? sum + load(p.residual + t * p.width + i, n) : sum, n);
    });
  }
}

FI_KERNEL(route_fp32, RouteParams, route);
FI_KERNEL(combine_fp32, CombineParams, combine);

}  // namespace
}  // namespace fi
