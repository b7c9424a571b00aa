// Computes one layer's input for each token, and multiplies the layer's gate by it. A warp takes a token.
#include "params/layer_input.h"

#include "cuda/moments.cuh"
#include "cuda/pack.cuh"

namespace fi {
namespace {

template <class T>
__global__ void layer_input_kernel(LayerInputParams p) {
  const int64_t row = blockIdx.x;
  await_inputs();
  if (row >= rows_in(p.step, p.rows)) return;
  const int64_t id = p.tokens[row].id;
  const T* table = static_cast<const T*>(p.table);
  const float* projected = p.projected + row * p.projected_stride;
  const auto visit = [&](auto take) {
    for (int i = threadIdx.x; i < p.width; i += kWarp) take(projected[i]);
  };
  const Moments m = p.norm == kNoNorm ? Moments{} : moments(Warp(), p.width, p.norm == kLayerNorm, p.epsilon, visit);
  for (int at = threadIdx.x * 4; at < p.width; at += kWarp * 4) {
    const int remaining = int(p.width) - at;
    float term[4] = {};
    if (table && id >= 0) read(term, table + id * p.table_stride + at, remaining);
    if (table && id < 0) read(term, p.given + row * p.table_stride + at, remaining);
    FI_UNROLL
    for (int i = 0; i < 4; ++i) {
      if (i >= remaining) continue;
      const float normed = m(projected[at + i]) * (p.gain ? p.gain[at + i] : 1) + (p.shift ? p.shift[at + i] : 0);
      p.gate[row * p.width + at + i] *= (normed + term[i] * (id < 0 ? 1 : p.table_scale)) * p.scale;
    }
  }
}

template <class T>
void layer_input(const LayerInputParams& p, Context& context) {
  launch(layer_input_kernel<T>, {p.rows}, kWarp, 0, context, p);
}

FI_FLOAT_KERNELS(layer_input, LayerInputParams, layer_input);

}  // namespace
}  // namespace fi
