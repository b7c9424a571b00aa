// One warp for each head of each token. A lane reads and writes both channels of a pair, so the turn is made in place.
#include "cuda/pack.cuh"
#include "params/attention.h"

namespace fi {
namespace {

constexpr int kThreads = 128;

template <class T>
__global__ void rope_kernel(RopeParams p) {
  const int64_t row = blockIdx.x;
  const int lane = threadIdx.x % kWarp, head = (blockIdx.y * kThreads + threadIdx.x) / kWarp, size = int(p.head_size);
  const int heads = int(p.heads), kv_heads = int(p.kv_heads), all_heads = heads + 2 * kv_heads;
  const bool is_query = head < heads, is_value = head >= heads + kv_heads;
  const bool active = row < rows_in(p.step, p.rows) && head < all_heads;
  T* cached = nullptr;
  if (active && !is_query) {
    const int64_t line = (p.tokens[row].row * kv_heads + (head - heads) % kv_heads) * p.cache->capacity;
    cached = static_cast<T*>(is_value ? p.cache->values : p.cache->keys) + (line + p.tokens[row].slot) * size;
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
  const float* turns = p.turns + row * p.rotary_dim;
  for (int pair = lane; pair < pairs; pair += kWarp) {
    const int i = p.every_two ? 2 * pair : pair, j = p.every_two ? i + 1 : i + pairs;
    const float a = get(i), b = get(j), cosine = turns[pair], sine = turns[pairs + pair];
    put(i, a * cosine - b * sine);
    put(j, b * cosine + a * sine);
  }
  for (int i = 2 * pairs + lane; i < size; i += kWarp) put(i, get(i));
}

template <class T>
void rope(const RopeParams& p, Context& context) {
  launch(rope_kernel<T>, {p.rows, ceil_div(p.heads + 2 * p.kv_heads, kThreads / kWarp)}, kThreads, 0, context, p);
}

FI_FLOAT_KERNELS(rope, RopeParams, rope);

}  // namespace
}  // namespace fi
