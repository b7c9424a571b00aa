// Masked softmax. A team of threads holds a row in registers, so it is read once, and only over the keys that its query
// sees. A longer row is read twice, a tile at a time.
#include "params/softmax.h"

#include "cuda/pack.cuh"
#include "random.h"

namespace fi {
namespace {

// exp(value - largest), where a largest of -inf stands for "no key".
FI_DEVICE float weight(float value, float largest) { return __expf(value - (largest == -kInfinity ? 0 : largest)); }

template <int N>
FI_DEVICE void add_bias(float (&logits)[N], const SoftmaxParams& p, int64_t mask_at, int64_t alibi_at, int count) {
  float bias[N] = {}, mask[N];
  if (p.alibi) read_any(bias, p.alibi, p.alibi_type, alibi_at, count);
  if (p.mask && p.mask_type == kBool) {
    const auto flags = load<N>(static_cast<const uint8_t*>(p.mask) + mask_at, count);
    FI_UNROLL
    for (int i = 0; i < N; ++i) bias[i] = flags.bits(i) ? -kInfinity : bias[i];
  } else if (p.mask) {
    read_any(mask, p.mask, p.mask_type, mask_at, count);
    FI_UNROLL
    for (int i = 0; i < N; ++i) bias[i] = mask[i] <= p.mask_floor ? -kInfinity : bias[i] + mask[i];
  }
  FI_UNROLL
  for (int i = 0; i < N; ++i) logits[i] = bias[i] == -kInfinity ? -kInfinity : logits[i] + bias[i];
}

// With no minimum block count (0), the compiler spills a few registers of the tiled form to fit in a second block.
template <class T, bool kTiled>
__global__ void __launch_bounds__(kMaxTeam, kTiled ? 1 : 0) softmax_kernel(SoftmaxParams p, int team_size) {
  constexpr int N = kPerPack<T>;
  const Team team(team_size);
  const int64_t row = team.row();
  const bool in_range = row < p.batch * p.heads * p.queries;
  const RowIndex index(in_range ? row : 0, p.heads, p.queries);
  const VisibleKeys key_range(index.i2, p.queries, p.keys, p.causal, p.window);
  const T* scores = static_cast<const T*>(p.scores) + index.offset(p.scores_batch, p.scores_head, p.scores_query);
  const int64_t mask_at = index.offset(p.mask_batch, p.mask_head, p.mask_query);
  const int64_t alibi_at = index.offset(p.alibi_batch, p.alibi_head, 0);
  const int gap = team.size * N;
  await_inputs();

  // A thread exponentiates its part of a tile against that part's largest logit, and so waits for no other thread.
  float v[kPacks][N], local_max = 0, largest = -kInfinity, sum = 0;
  const int64_t tiles = kTiled ? ceil_div(p.keys, kPacks * gap) : 1;
  for (int64_t pass = 0; pass < (kTiled ? 2 * tiles : 1); ++pass) {
    const int64_t at = (pass < tiles ? pass : pass - tiles) * kPacks * gap + team.rank * N;
    const int remaining = in_range ? narrow(p.keys - at) : 0;
    const int begin = narrow(key_range.begin - at), end = in_range ? narrow(key_range.end - at) : 0;
    const auto visible = [&](int k) { return k * gap < end && k * gap + N > begin ? remaining - k * gap : 0; };
    Pack<T> packs[kPacks];
    FI_UNROLL
    for (int k = 0; k < kPacks; ++k) packs[k] = load<N>(scores + at + k * gap, visible(k));
    local_max = -kInfinity;
    FI_UNROLL
    for (int k = 0; k < kPacks; ++k) {
      FI_UNROLL
      for (int i = 0; i < N; ++i) v[k][i] = packs[k][i] * p.scale;
      if (p.mask || p.alibi) add_bias(v[k], p, mask_at + at + k * gap, alibi_at + at + k * gap, visible(k));
      if (k * gap < begin || k * gap + N > end) {
        FI_UNROLL
        for (int i = 0; i < N; ++i) v[k][i] = k * gap + i < begin || k * gap + i >= end ? -kInfinity : v[k][i];
      }
      FI_UNROLL
      for (int i = 0; i < N; ++i) local_max = fmaxf(local_max, v[k][i]);
    }
    float local_sum = 0;
    FI_UNROLL
    for (int k = 0; k < kPacks; ++k) {
      FI_UNROLL
      for (int i = 0; i < N; ++i) local_sum += v[k][i] = weight(v[k][i], local_max);
    }
    if (pass < tiles) {
      const float running_max = fmaxf(largest, local_max);
      sum = kTiled ? sum * weight(largest, running_max) + local_sum * weight(local_max, running_max) : local_sum;
      largest = running_max;
      if (pass < tiles - 1) continue;
      largest = team.reduce(running_max, Max());
      sum = team.reduce(sum * weight(running_max, largest), Sum());
      if (kTiled) continue;
    }

    const float factor = sum == 0 ? 0 : weight(local_max, largest) * (p.seed ? p.keep_scale : 1) / sum;
    if (p.seed) {
      const RowRandom random(p.seed, row);
      FI_UNROLL
      for (int k = 0; k < kPacks; ++k) {
        FI_UNROLL
        for (int i = 0; i < N; ++i)
          if (random.draw(uint32_t(at) + k * gap + i) < uint32_t(p.drop_below)) v[k][i] = 0;
      }
    }
    FI_UNROLL
    for (int k = 0; k < kPacks; ++k) {
      FI_UNROLL
      for (int i = 0; i < N; ++i) v[k][i] *= factor;
      write(static_cast<T*>(p.out) + row * p.keys + at + k * gap, v[k], remaining - k * gap);
    }
  }
}

template <class T>
void softmax(const SoftmaxParams& p, Context& context) {
  const int64_t packs = ceil_div(p.keys, kPerPack<T>);
  const RowShape shape(p.batch * p.heads * p.queries, packs);
  const auto kernel = packs > kPacks * shape.team ? softmax_kernel<T, true> : softmax_kernel<T, false>;
  launch(kernel, shape.grid, shape.threads, 0, context, p, shape.team);
}

FI_FLOAT_KERNELS(softmax, SoftmaxParams, softmax);

}  // namespace
}  // namespace fi
