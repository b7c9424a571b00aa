// Moves latent attention's activations between its kernels. A warp takes one head of one token.
#include "params/latent_attention.h"

#include "cuda/moments.cuh"

namespace fi {
namespace {

constexpr int kThreads = 128, kHeadsPerBlock = kThreads / kWarp;

__global__ void regroup_heads_kernel(RegroupHeadsParams p) {
  const int64_t t = blockIdx.x, head = blockIdx.y * kHeadsPerBlock + threadIdx.x / kWarp;
  const int lane = threadIdx.x % kWarp;
  await_inputs();
  const int64_t count = rows_in(p.step, p.rows);
  if (p.offsets && t == 0 && lane == 0 && head <= p.heads) p.offsets[head] = int32_t(head * count);
  if (t >= count || head >= p.heads) return;
  float* by_token = p.by_token + (t * p.heads + head) * p.stride;
  float* by_head = p.by_head + (head * count + t) * p.size;
  for (int i = lane; i < p.size; i += kWarp) {
    if (p.offsets) by_head[i] = by_token[i];
    else by_token[i] = by_head[i];
  }
}

void regroup_heads(const RegroupHeadsParams& p, Context& context) {
  launch(regroup_heads_kernel, {p.rows, ceil_div(p.heads + 1, kHeadsPerBlock)}, kThreads, 0, context, p);
}

__global__ void latent_heads_kernel(LatentHeadsParams p) {
  const int64_t t = blockIdx.x, index = blockIdx.y * kHeadsPerBlock + threadIdx.x / kWarp;
  const int lane = threadIdx.x % kWarp;
  await_inputs();
  if (t >= rows_in(p.step, p.rows) || index > p.heads) return;
  const LatentHead head(p, t, index);
  for (int pair = lane; pair < p.rotary_size / 2; pair += kWarp) head.copy_pair(p, pair);
  const auto visit = [&](auto take) {
    for (int i = lane; i < p.latent_size; i += kWarp) take(head.latent[i]);
  };
  const Moments m = head.is_key ? moments(Warp(), p.latent_size, false, p.epsilon, visit) : Moments{};
  for (int i = lane; i < p.latent_size; i += kWarp)
    head.out[p.rotary_size + i] = head.is_key ? m(head.latent[i]) * p.gain[i] : head.latent[i];
}

void latent_heads(const LatentHeadsParams& p, Context& context) {
  launch(latent_heads_kernel, {p.rows, ceil_div(p.heads + 1, kHeadsPerBlock)}, kThreads, 0, context, p);
}

FI_KERNEL(regroup_heads_fp32, RegroupHeadsParams, regroup_heads);
FI_KERNEL(latent_heads_fp32, LatentHeadsParams, latent_heads);

}  // namespace
}  // namespace fi
