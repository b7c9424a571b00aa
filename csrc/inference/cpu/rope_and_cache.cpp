// Normalises each query and key head, applies the rotary embedding, and writes keys and values to the cache.
#include "cpu/lanes.h"
#include "cpu/moments.h"
#include "cpu/team.h"
#include "params/attention.h"

namespace fi {
namespace {

void prepare_head(const RopeAndCacheParams& p, float* x, const float* gain, const float* cosines) {
  if (gain) {
    const float scale = moments(x, p.head_size, false, p.epsilon).scale;
    for_vectors(p.head_size, [&](int64_t i, int n) { store(x + i, load(x + i, n) * scale * load(gain + i, n), n); });
  }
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

template <class T>
void rope_and_cache(const RopeAndCacheParams& p, Context& context) {
  const int64_t size = p.head_size, all = p.heads + 2 * p.kv_heads;
  const int64_t skipped = p.rotary_dim || p.query_gain ? 0 : p.heads, busy = all - skipped;
  const Range mine = context.share(p.step->count * busy);
  for (int64_t item = mine.begin, t = item / busy, head = skipped + item % busy; item < mine.end; ++item) {
    float* x = p.qkv + (t * all + head) * size;
    const int64_t kv = head - p.heads;
    const bool is_value = kv >= p.kv_heads;
    if (!is_value) prepare_head(p, x, kv < 0 ? p.query_gain : p.key_gain, p.cos_sin + t * p.rotary_dim);
    if (kv >= 0) {
      const auto at = kv_address<T>(p, p.tokens[t].row, is_value ? kv - p.kv_heads : kv, p.tokens[t].slot);
      T* cached = is_value ? at.values : at.keys;
      for_vectors(size, [&](int64_t i, int n) { store(cached + i, load(x + i, n), n); });
    }
    if (++head == all) head = skipped, ++t;
  }
}

FI_FLOAT_KERNELS(rope_and_cache, RopeAndCacheParams, rope_and_cache);

}  // namespace
}  // namespace fi
