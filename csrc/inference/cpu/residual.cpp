// Adds a sublayer's result to the residual stream, where a norm or a scale stands between them.
#include "params/residual.h"

#include "cpu/moments.h"
#include "cpu/team.h"

namespace fi {
namespace {

void residual(const ResidualParams& params, Context& context) {
  const ResidualParams p = params;  // A local copy, so that the compiler knows that the stores below do not alias it.
  const Range my_rows = context.share(p.step->count);
  for (int64_t at = my_rows.begin * p.width; at < my_rows.end * p.width; at += p.width) {
    const Moments m = p.norm ? moments(p.x + at, p.width, p.norm == kLayerNorm, p.epsilon) : Moments{0, 1};
    for_vectors(p.width, [&](int64_t i, int n) {
      vf v = (load(p.x + at + i, n) - m.mean) * m.scale;
      if (p.gain) v *= load(p.gain + i, n);
      if (p.shift) v += load(p.shift + i, n);
      const vf stream = p.residual ? load(p.residual + at + i, n) : vf{};
      store(p.out + at + i, (stream + v * p.scale) * p.output_scale, n);
    });
  }
}

FI_KERNEL(residual_fp32, ResidualParams, residual);

}  // namespace
}  // namespace fi
