// The rotary embedding and the write to the cache, with one warp for each head of each token. A lane reads and writes
// both channels of a pair, so it rotates them in place.
#include "cuda/pack.cuh"
#include "params/attention.h"

namespace fi {
namespace {

constexpr int kThreads = 128;

template <class T>
__global__ void rope_and_cache_kernel(RopeAndCacheParams p) {
  const int64_t row = blockIdx.x;
  const int lane = threadIdx.x % kWarp, head = (blockIdx.y * kThreads + threadIdx.x) / kWarp, size = int(p.head_size);
  const int heads = int(p.heads), kv_heads = int(p.kv_heads), all_heads = heads + 2 * kv_heads;
  const bool is_query = head < heads, is_value = head >= heads + kv_heads;
  const bool active = row < rows_in(p.step, p.rows) && head < all_heads;
  T* cached = nullptr;
  if (active && !is_query) {
    const auto at = kv_address<T>(p, p.tokens[row].row, (head - heads) % kv_heads, p.tokens[row].slot);
    cached = is_value ? at.values : at.keys;
  }
  await_inputs();
  if (!active) return;

  float* x = p.qkv + (row * all_heads + head) * size;
  const float* gain = is_value ? nullptr : is_query ? p.query_gain : p.key_gain;
  float scale = 1;
  if (gain) {
    float squares = 0;
    for (int i = lane; i < size; i += kWarp) squares += x[i] * x[i];
    scale = 1 / sqrtf(reduce_lanes(squares, Sum()) / size + p.epsilon);
  }
  const auto get = [&](int i) { return gain ? x[i] * scale * gain[i] : x[i]; };
  const auto put = [&](int i, float value) {
    x[i] = value;
    if (cached) cached[i] = from_float<T>(value);
  };
  const int pairs = is_value ? 0 : int(p.rotary_dim) / 2;
  const float* cos_sin = p.cos_sin + row * p.rotary_dim;
  for (int pair = lane; pair < pairs; pair += kWarp) {
    const int i = p.interleaved ? 2 * pair : pair, j = p.interleaved ? i + 1 : i + pairs;
    const float a = get(i), b = get(j), cosine = cos_sin[pair], sine = cos_sin[pairs + pair];
    put(i, a * cosine - b * sine);
    put(j, b * cosine + a * sine);
  }
  for (int i = 2 * pairs + lane; i < size; i += kWarp) put(i, get(i));
}

template <class T>
void rope_and_cache(const RopeAndCacheParams& p, Context& context) {
  const Grid grid{p.rows, ceil_div(p.heads + 2 * p.kv_heads, kThreads / kWarp)};
  launch(rope_and_cache_kernel<T>, grid, kThreads, 0, context, p);
}

FI_FLOAT_KERNELS(rope_and_cache, RopeAndCacheParams, rope_and_cache);

}  // namespace
}  // namespace fi
