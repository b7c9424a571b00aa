// Normalises each query and key head, applies the rotary embedding, and writes keys and values to the cache.
#include "cpu/lanes.h"
#include "cpu/moments.h"
#include "cpu/team.h"
#include "params/attention.h"

namespace fi {
namespace {

void normalise_head(const RopeAndCacheParams& p, float* x, int64_t t, int64_t head) {
  const Moments m = p.mean_squares ? Moments{0, 1 / std::sqrt(p.mean_squares[2 * t + (head >= p.heads)] + p.epsilon)}
                                   : moments(x, p.head_size, p.norm == kLayerNorm, p.epsilon);
  for_vectors(p.head_size, [&](int64_t i, int n) {
    const vf v = (load(x + i, n) - m.mean) * m.scale * load(p.gains + head * p.head_size + i, n);
    store(x + i, p.shifts ? v + load(p.shifts + head * p.head_size + i, n) : v, n);
  });
}

FI_INLINE vf clipped(vf v, float bound) { return vmax(splat(-bound), vmin(splat(bound), v)); }

void rotate_head(const RopeAndCacheParams& p, float* x, const float* cosines) {
  const int64_t half = p.rotary_dim / 2;
  const float* sines = cosines + half;
  if (!p.interleaved) {
    for_vectors(half, [&](int64_t i, int n) {
      const vf a = load(x + i, n), b = load(x + half + i, n), cos = load(cosines + i, n), sin = load(sines + i, n);
      store(x + i, a * cos - b * sin, n);
      store(x + half + i, b * cos + a * sin, n);
    });
    return;
  }
  for (int64_t i = 0; i < half; ++i) {
    const float a = x[2 * i], b = x[2 * i + 1];
    x[2 * i] = a * cosines[i] - b * sines[i];
    x[2 * i + 1] = b * cosines[i] + a * sines[i];
  }
}

template <class T, class Get>
void write_slot(T* slot, int64_t size, Get get) {
  for_vectors(size, [&](int64_t i, int n) { store(slot + i, get(i, n), n); });
}

template <class Get>
void write_slot(int8_t* slot, int64_t size, Get get) {
  const float scale = largest_magnitude(size, get) / 127;
  for_vectors(size, [&](int64_t i, int n) {
    int8_t codes[kLanes];
    store_bytes(codes, nearest_integers(scale > 0 ? get(i, n) / scale : vf{}));
    std::copy_n(codes, n, slot + i);
  });
  store_bits(slot + size, scale);
}

// Leaves x as it is, since it may also be the key.
template <class T>
void write_value(const RopeAndCacheParams& p, T* slot, const float* x) {
  const float factor = p.norms_values ? moments(x, p.head_size, false, p.value_epsilon).scale : 1;
  const float bound = p.clip > 0 ? p.clip : kInfinity;
  write_slot(slot, p.head_size, [&](int64_t i, int n) { return clipped(load(x + i, n) * factor, bound); });
}

void transform_head(const RopeAndCacheParams& p, float* x, int64_t t, int64_t head) {
  if (p.norm) normalise_head(p, x, t, head);
  if (p.clip > 0) for_vectors(p.head_size, [&](int64_t i, int n) { store(x + i, clipped(load(x + i, n), p.clip), n); });
  rotate_head(p, x, p.cos_sin + t * p.rotary_dim);
  if (p.growth_period && head < p.heads && p.tokens[t].position >= p.growth_period) {
    const float factor = query_factor(p, p.tokens[t]);
    for_vectors(p.head_size, [&](int64_t i, int n) { store(x + i, load(x + i, n) * factor, n); });
  }
}

template <class T>
void rope_and_cache(const RopeAndCacheParams& p, Context& context) {
  const int64_t size = p.head_size, all_heads = p.heads + (p.values_from_keys || !p.cache ? 1 : 2) * p.kv_heads;
  const int64_t skipped = p.rotary_dim || p.norm || p.clip > 0 || p.growth_period ? 0 : p.heads;
  const int64_t active_heads = all_heads - skipped;
  if (!active_heads) return;
  const Range my_range = context.share(p.step->count * active_heads);
  for (int64_t item = my_range.begin, t = item / active_heads, head = skipped + item % active_heads;
       item < my_range.end; ++item) {
    float* x = p.qkv + t * p.qkv_width + head * size;
    const int64_t kv = head - p.heads;
    const bool is_value = kv >= p.kv_heads;
    KvAddress<T> at{};
    if (kv >= 0 && p.cache) at = kv_address<T>(p, p.tokens[t].row, is_value ? kv - p.kv_heads : kv, p.tokens[t].slot);
    if (is_value || (kv >= 0 && p.values_from_keys)) write_value(p, at.values, x);
    if (!is_value) transform_head(p, x, t, head);
    if (!is_value && at.keys) write_slot(at.keys, size, [&](int64_t i, int n) { return load(x + i, n); });
    if (++head == all_heads) head = skipped, ++t;
  }
}

void mean_squares(const MeanSquaresParams& p, Context& context) {
  const auto squares = [](const float* x, int64_t count) {
    return sum_vectors(count, [&](int64_t i, int n) { return load(x + i, n) * load(x + i, n); });
  };
  const Range my_range = context.share(p.step->count);
  for (int64_t t = my_range.begin; t < my_range.end; ++t) {
    const float* x = p.qkv + t * p.width;
    p.out[2 * t] = squares(x, p.query_end) * p.query_share;
    p.out[2 * t + 1] = squares(x + p.key_begin, p.key_end - p.key_begin) * p.key_share;
  }
}

FI_CACHE_KERNELS(rope_and_cache, RopeAndCacheParams, rope_and_cache);
FI_KERNEL(mean_squares_fp32, MeanSquaresParams, mean_squares);

}  // namespace
}  // namespace fi
