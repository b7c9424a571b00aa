// Adds a sublayer's result to the residual stream, where a norm or a scale stands between them. A block takes a row.
#include "params/residual.h"

#include "cuda/moments.cuh"

namespace fi {
namespace {

__global__ void residual_kernel(ResidualParams p) {
  const int64_t start = blockIdx.x * p.width;
  await_inputs();
  if (blockIdx.x >= rows_in(p.step, p.rows)) return;
  const Team team(blockDim.x);
  const auto visit = [&](auto take) {
    for (int i = team.rank; i < p.width; i += team.size) take(p.x[start + i]);
  };
  const Moments m = p.norm == kNoNorm ? Moments{} : moments(team, p.width, p.norm == kLayerNorm, p.epsilon, visit);
  for (int i = team.rank; i < p.width; i += team.size) {
    const float v = m(p.x[start + i]) * (p.gain ? p.gain[i] : 1) + (p.shift ? p.shift[i] : 0);
    p.out[start + i] = ((p.residual ? p.residual[start + i] : 0) + v * p.scale) * p.output_scale;
  }
}

void residual(const ResidualParams& p, Context& context) {
  launch(residual_kernel, {p.rows}, threads_for(p.width, kMaxTeam), 0, context, p);
}

FI_KERNEL(residual_fp32, ResidualParams, residual);

}  // namespace
}  // namespace fi
