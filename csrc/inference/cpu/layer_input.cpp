// Computes one layer's input for each token, and multiplies the layer's gate by it.
#include "params/layer_input.h"

#include "cpu/moments.h"
#include "cpu/team.h"

namespace fi {
namespace {

template <class T>
void layer_input(const LayerInputParams& params, Context& context) {
  const LayerInputParams p = params;  // A local copy, so that the compiler knows that the stores do not alias it.
  const T* table = static_cast<const T*>(p.table);
  const Range my_rows = context.share(p.step->count);
  for (int64_t row = my_rows.begin; row < my_rows.end; ++row) {
    const int64_t id = p.tokens[row].id;
    const float* projected = p.projected + row * p.projected_stride;
    float* gate = p.gate + row * p.width;
    const Moments m = p.norm ? moments(projected, p.width, p.norm == kLayerNorm, p.epsilon) : Moments{0, 1};
    for_vectors(p.width, [&](int64_t i, int n) {
      vf v = (load(projected + i, n) - m.mean) * m.scale;
      if (p.gain) v *= load(p.gain + i, n);
      if (p.shift) v += load(p.shift + i, n);
      if (table && id >= 0) v += load(table + id * p.table_stride + i, n) * p.table_scale;
      if (table && id < 0) v += load(p.given + row * p.table_stride + i, n);
      store(gate + i, load(gate + i, n) * (v * p.scale), n);
    });
  }
}

FI_FLOAT_KERNELS(layer_input, LayerInputParams, layer_input);

}  // namespace
}  // namespace fi
