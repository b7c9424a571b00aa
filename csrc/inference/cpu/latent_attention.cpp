// Moves latent attention's activations between its kernels. The threads share out the heads of all tokens.
#include "params/latent_attention.h"

#include "cpu/moments.h"
#include "cpu/team.h"

namespace fi {
namespace {

void regroup_heads(const RegroupHeadsParams& p, Context& context) {
  const int64_t count = p.step->count;
  if (p.offsets && context.thread == 0)
    for (int64_t head = 0; head <= p.heads; ++head) p.offsets[head] = int32_t(head * count);
  const Range mine = context.share(count * p.heads);
  for (int64_t item = mine.begin; item < mine.end; ++item) {
    float* by_token = p.by_token + item * p.stride;
    float* by_head = p.by_head + (item % p.heads * count + item / p.heads) * p.size;
    if (p.offsets) std::copy_n(by_token, p.size, by_head);
    else std::copy_n(by_head, p.size, by_token);
  }
}

void latent_heads(const LatentHeadsParams& params, Context& context) {
  const LatentHeadsParams p = params;  // A local copy, which the compiler knows that no store can change.
  const Range mine = context.share(p.step->count * (p.heads + 1));
  for (int64_t item = mine.begin; item < mine.end; ++item) {
    const LatentHead head(p, item / (p.heads + 1), item % (p.heads + 1));
    for (int64_t pair = 0; pair < p.rotary_size / 2; ++pair) head.copy_pair(p, pair);
    float* out = head.out + p.rotary_size;
    if (!head.is_key) {
      std::copy_n(head.latent, p.latent_size, out);
      continue;
    }
    const float scale = moments(head.latent, p.latent_size, false, p.epsilon).scale;
    for_vectors(p.latent_size,
                [&](int64_t i, int n) { store(out + i, load(head.latent + i, n) * scale * load(p.gain + i, n), n); });
  }
}

FI_KERNEL(regroup_heads_fp32, RegroupHeadsParams, regroup_heads);
FI_KERNEL(latent_heads_fp32, LatentHeadsParams, latent_heads);

}  // namespace
}  // namespace fi
