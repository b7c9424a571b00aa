// The rotary embedding and the write to the cache, with one warp for each head of each token. A lane reads and writes
// both channels of a pair, so it rotates them in place.
#include "cuda/moments.cuh"
#include "cuda/pack.cuh"
#include "params/attention.h"

namespace fi {
namespace {

constexpr int kThreads = 128;

// Calls use(i) for each channel of a head that this lane owns: both channels of its pairs, and its unrotated ones. A
// lane that keeps to them needs no barrier between its reads and the warp's writes.
template <class Use>
FI_DEVICE void for_own_channels(const RopeAndCacheParams& p, Use use) {
  const int lane = threadIdx.x % kWarp, pairs = int(p.rotary_dim) / 2;
  for (int pair = lane; pair < pairs; pair += kWarp)
    use(p.interleaved ? 2 * pair : pair), use(p.interleaved ? 2 * pair + 1 : pair + pairs);
  for (int i = 2 * pairs + lane; i < int(p.head_size); i += kWarp) use(i);
}

template <class T, class Get>
FI_DEVICE void write_slot(const RopeAndCacheParams& p, T* slot, Get get) {
  if constexpr (sizeof(T) > 1) {
    for_own_channels(p, [&](int i) { slot[i] = from_float<T>(get(i)); });
  } else {
    float largest = 0, not_finite = 0;
    for_own_channels(p, [&](int i) { largest = fmaxf(largest, fabsf(get(i))), not_finite += get(i) * 0; });
    const float scale = reduce_lanes(largest, Max()) / 127 + reduce_lanes(not_finite, Sum());
    for_own_channels(p, [&](int i) { slot[i] = scale > 0 ? int8_t(rintf(get(i) / scale)) : 0; });
    const int lane = threadIdx.x % kWarp;
    if (lane < 4) slot[p.head_size + lane] = int8_t(__float_as_uint(scale) >> 8 * lane);
  }
}

FI_SHARED int64_t projected_heads(const RopeAndCacheParams& p) {
  return p.heads + (p.values_from_keys ? 1 : 2) * p.kv_heads;
}

template <class T>
__global__ void rope_and_cache_kernel(RopeAndCacheParams p) {
  const int64_t row = blockIdx.x;
  const int lane = threadIdx.x % kWarp, head = (blockIdx.y * kThreads + threadIdx.x) / kWarp, size = int(p.head_size);
  const int heads = int(p.heads), kv_heads = int(p.kv_heads);
  const bool is_query = head < heads, is_value = head >= heads + kv_heads;
  const bool active = row < rows_in(p.step, p.rows) && head < projected_heads(p);
  KvAddress<T> cached{};
  if (active && !is_query) cached = kv_address<T>(p, p.tokens[row].row, (head - heads) % kv_heads, p.tokens[row].slot);
  await_inputs();
  if (!active) return;

  float* x = p.qkv + row * p.qkv_width + head * size;
  const auto visit = [&](auto take) {
    for (int i = lane; i < size; i += kWarp) take(x[i]);
  };
  const auto clipped = [&](float v) { return p.clip > 0 && fabsf(v) > p.clip ? copysignf(p.clip, v) : v; };
  if (is_value || (!is_query && p.values_from_keys)) {
    const float factor = p.norms_values ? moments(Warp(), size, false, p.value_epsilon, visit).scale : 1;
    write_slot(p, cached.values, [&](int i) { return clipped(x[i] * factor); });
    if (is_value) return;
  }

  const bool normed = p.norm != kNoNorm;
  Moments m;
  if (normed && p.mean_squares) m.scale = 1 / sqrtf(p.mean_squares[2 * row + !is_query] + p.epsilon);
  else if (normed) m = moments(Warp(), size, p.norm == kLayerNorm, p.epsilon, visit);
  const auto get = [&](int i) {
    const int at = head * size + i;
    return clipped(normed ? m(x[i]) * p.gains[at] + (p.shifts ? p.shifts[at] : 0) : x[i]);
  };
  const float factor = is_query && p.growth_period ? query_factor(p, p.tokens[row]) : 1;
  const auto put = [&](int i, float value) {
    x[i] = value * factor;
    if constexpr (sizeof(T) > 1)
      if (!is_query) cached.keys[i] = from_float<T>(value);
  };
  const int pairs = int(p.rotary_dim) / 2;
  const float* cos_sin = p.cos_sin + row * p.rotary_dim;
  for (int pair = lane; pair < pairs; pair += kWarp) {
    const int i = p.interleaved ? 2 * pair : pair, j = p.interleaved ? i + 1 : i + pairs;
    const float a = get(i), b = get(j), cosine = cos_sin[pair], sine = cos_sin[pairs + pair];
    put(i, a * cosine - b * sine);
    put(j, b * cosine + a * sine);
  }
  for (int i = 2 * pairs + lane; i < size; i += kWarp) put(i, get(i));
  if (sizeof(T) == 1 && !is_query) write_slot(p, cached.keys, [&](int i) { return x[i]; });
}

template <class T>
void rope_and_cache(const RopeAndCacheParams& p, Context& context) {
  const Grid grid{p.rows, ceil_div(projected_heads(p), kThreads / kWarp)};
  launch(rope_and_cache_kernel<T>, grid, kThreads, 0, context, p);
}

// One block takes a token's queries, and another takes its keys.
__global__ void mean_squares_kernel(MeanSquaresParams p) {
  const int64_t row = blockIdx.x;
  const bool keys = blockIdx.y;
  await_inputs();
  if (row >= rows_in(p.step, p.rows)) return;
  const float* x = p.qkv + row * p.width;
  float squares = 0;
  for (int64_t i = (keys ? p.key_begin : 0) + threadIdx.x; i < (keys ? p.key_end : p.query_end); i += blockDim.x)
    squares += x[i] * x[i];
  squares = Team(blockDim.x).reduce(squares, Sum());
  if (threadIdx.x == 0) p.out[2 * row + keys] = squares * (keys ? p.key_share : p.query_share);
}

void mean_squares(const MeanSquaresParams& p, Context& context) {
  launch(mean_squares_kernel, {p.rows, 2}, threads_for(p.query_end, kMaxTeam), 0, context, p);
}

FI_CACHE_KERNELS(rope_and_cache, RopeAndCacheParams, rope_and_cache);
FI_KERNEL(mean_squares_fp32, MeanSquaresParams, mean_squares);

}  // namespace
}  // namespace fi
