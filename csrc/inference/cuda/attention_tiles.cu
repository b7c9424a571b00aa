// Attention for prompts, in the manner of FlashAttention. A block takes one head of up to 64 tokens of a sequence, 16
// to a warp, and walks their keys a tile at a time with a running softmax. It reads them where they lie, in pages or
// not, and asks for the next tile before it multiplies the last. Where tiles are few, blocks split their keys.
#include "cuda/tile_products.cuh"

namespace fi {
namespace {

// The slots that some tokens see, between them.
struct Span {
  int begin = INT32_MAX, end = 0;

  FI_DEVICE Span() {}
  FI_DEVICE Span(const AttentionParams& p, const Token& token) {
    const KeyRange seen = visible_keys(p, token);
    if (seen.begin < seen.end) begin = int(seen.begin), end = int(seen.end);
  }
  FI_DEVICE bool has(int slot) const { return slot >= begin && slot < end; }

  // Cut between pages, so that no tile of keys lies in two parts.
  FI_DEVICE Span part(int index, int count) const {
    if (begin >= end) return *this;
    const int page = int(kPageSlots), from = begin / page * page, share = ceil_div(end - from, page * count) * page;
    Span own;
    own.begin = most(begin, from + index * share), own.end = least(end, from + (index + 1) * share);
    return own.begin < own.end ? own : Span();
  }

  FI_DEVICE static Span of_warp(Span a, Span b) {
    Span all;
    all.begin = -reduce_lanes(-least(a.begin, b.begin), Max()), all.end = reduce_lanes(most(a.end, b.end), Max());
    return all;
  }
};

// Leaves each thread's part of a softmax in memory. The last block to do so gets the whole, and returns true.
template <int N>
FI_DEVICE bool join(const PiecewiseParams& p, Piece run, float (&sums)[N][4], float (&largest)[2], float (&total)[2]) {
  const int first = (blockIdx.y - run.split) * gridDim.x + blockIdx.x;
  const auto partial = [&](int split, int n) {
    return reinterpret_cast<float4*>(p.partials) + ((first + split * gridDim.x) * (N + 1) + n) * kThreads + threadIdx.x;
  };
  FI_UNROLL
  for (int n = 0; n < N; ++n) {
    *partial(run.split, n) = {sums[n][0], sums[n][1], sums[n][2], sums[n][3]};
    sums[n][0] = sums[n][1] = sums[n][2] = sums[n][3] = 0;
  }
  *partial(run.split, N) = {largest[0], largest[1], total[0], total[1]};
  if (!arrives_last(p.arrivals + first, run.splits)) return false;
  for (int split = 0; split < run.splits; ++split) {
    const float4 state = __ldcg(partial(split, N));
    largest[0] = fmaxf(largest[0], state.x), largest[1] = fmaxf(largest[1], state.y);
  }
  total[0] = total[1] = 0;
  FI_ROLLED
  for (int split = 0; split < run.splits; ++split) {
    const float4 state = __ldcg(partial(split, N));
    const float upper = __expf(state.x - largest[0]), lower = __expf(state.y - largest[1]);
    total[0] += state.z * upper, total[1] += state.w * lower;
    FI_UNROLL
    for (int n = 0; n < N; ++n) {
      const float4 v = __ldcg(partial(split, n));
      sums[n][0] += v.x * upper, sums[n][1] += v.y * upper, sums[n][2] += v.z * lower, sums[n][3] += v.w * lower;
    }
  }
  return true;
}

// The grid is (heads, pieces): the heads that share their keys run side by side.
template <class T, int kSize, template <class, int> class Method>
__global__ void __launch_bounds__(kThreads, kSize == 64 && sizeof(T) > 1 ? 3 : 2) tile_kernel(PiecewiseParams p) {
  using M = Method<T, kSize>;
  constexpr int kKeys = M::kKeys, kPerKey = kSize / kChannels, kLoads = kKeys * kPerKey / kThreads;
  static_assert(kPageSlots % kKeys == 0);  // A tile of keys lies in one page.
  if (int(blockIdx.y) >= p.pieces->tiles) return await_inputs();
  const Piece run = p.pieces->tile(blockIdx.y);
  const int lane = threadIdx.x % kWarp, head = blockIdx.x, size = int(p.head_size);
  const int own = threadIdx.x / kWarp * 16 + lane / 4, quad = lane % 4;  // A lane has the tokens `own` and `own + 8`.
  const auto place = [&](int token) { return int64_t(run.first + least(token, run.count - 1)); };
  const auto span = [&](int token) { return token < run.count ? Span(p, p.tokens[place(token)]) : Span(); };
  const Span seen[2] = {span(own), span(own + 8)};
  const Span warp = Span::of_warp(seen[0], seen[1]);
  const Span block = Span::of_warp(span(lane), span(lane + kWarp)).part(run.split, run.splits);
  const int cache_row = int(p.tokens[run.first].row), kv_head = int((head + p.group_offset) / p.group);
  await_inputs();

  auto *keys = reinterpret_cast<typename M::Held*>(dynamic_shared()), *values = keys + kKeys * M::kPitch;
  const int first_key = threadIdx.x / kPerKey, channel = threadIdx.x % kPerKey * kChannels;
  Channels<T> next[2][kLoads];
  const auto fetch = [&](int base) {
    if (base >= block.end) return;
    const auto slots = kv_address<const T>(p, cache_row, kv_head, base);
    FI_UNROLL
    for (int n = 0; n < kLoads; ++n) {  // Slots that no token sees may hold anything, so they become zeros.
      const int key = first_key + n * kThreads / kPerKey, count = block.has(base + key) ? size - channel : 0;
      next[0][n] = load_channels(slots.keys + key * int(slot_size<T>(size)), channel, count, size);
      next[1][n] = load_channels(slots.values + key * int(slot_size<T>(size)), channel, count, size);
    }
  };
  fetch(block.begin / kKeys * kKeys);
  M method(values + kKeys * M::kPitch, size,
                 [&](int token) { return p.qkv + (place(token) * p.qkv_heads + head) * size; });

  float sums[kSize / 8][4] = {}, largest[2] = {kNoScore, kNoScore}, total[2] = {};
  FI_ROLLED
  for (int base = block.begin / kKeys * kKeys; base < block.end; base += kKeys) {
    __syncthreads();  // This tile overwrites the last.
    FI_UNROLL
    for (int n = 0; n < kLoads; ++n) {
      const int at = (first_key + n * kThreads / kPerKey) * M::kPitch;
      M::hold(keys + at, channel, next[0][n]), M::hold(values + at, channel, next[1][n]);
    }
    __syncthreads();
    fetch(base + kKeys);
    if (base + kKeys <= warp.begin || base >= warp.end) continue;

    float scores[kKeys / 8][4] = {};
    method.score(scores, keys, size);
    FI_UNROLL
    for (int r = 0; r < 2; ++r) {
      const auto each = [&](auto use) {
        FI_UNROLL
        for (int n = 0; n < kKeys / 4; ++n) use(scores[n / 2][2 * r + n % 2], base + key_at(n / 2, n % 2));
      };
      each([&](float& score, int) { score *= p.scale; });
      if (p.soft_cap > 0) each([&](float& score, int) { score = soft_capped(score, p.soft_cap); });
      if (p.biases || p.slopes) {
        const int slot = int(p.tokens[place(own + 8 * r)].slot);
        const float slope = p.slopes ? p.slopes[head] : 0;
        if (p.biases) each([&](float& score, int key) { score += *relative_bias(p, head, key - slot); });
        each([&](float& score, int key) { score = attention_score(score, float(key - slot), slope); });
      }
      if (base < seen[r].begin || base + kKeys > seen[r].end)
        each([&](float& score, int key) { score = seen[r].has(key) ? score : -kInfinity; });
      float peak = largest[r];
      each([&](float& score, int) { peak = fmaxf(peak, score); });
      peak = reduce_lanes(peak, Max(), 4);
      const float shrink = __expf(largest[r] - peak);
      largest[r] = peak, total[r] *= shrink;
      each([&](float& score, int) { total[r] += score = __expf(score - peak); });
      FI_UNROLL
      for (int c = 0; c < kSize / 8; ++c) sums[c][2 * r] *= shrink, sums[c][2 * r + 1] *= shrink;
    }
    method.add(sums, scores, values, size);
  }

  FI_UNROLL
  for (int n = 0; n < kSize / 2; ++n) sums[n / 4][n % 4] *= method.unit;
  if (run.splits > 1 && !join(p, run, sums, largest, total)) return;
  FI_UNROLL
  for (int r = 0; r < 2; ++r) {
    const float sum = reduce_lanes(total[r], Sum(), 4), factor = 1 / sum;
    float* out = p.out + (place(own + 8 * r) * p.heads + head) * size + 2 * quad;
    const int left = own + 8 * r < run.count ? size - 2 * quad : 0;
    FI_UNROLL
    for (int n = 0; n < kSize / 4; ++n)
      if (const int c = n / 2 * 8 + n % 2; c < left) out[c] = sum == 0 ? 0 : sums[n / 2][2 * r + n % 2] * factor;
  }
}

template <class T, template <class, int> class Method, int kSize = 64>
void launch_tiles(const PiecewiseParams& p, Context& context) {
  if constexpr (kSize < kMostChannels)
    if (p.head_size > kSize) return launch_tiles<T, Method, 2 * kSize>(p, context);
  using M = Method<T, kSize>;
  const size_t shared = sizeof(typename M::Held) * M::kRows * M::kPitch;
  launch(tile_kernel<T, kSize, Method>, {p.heads, p.most_pieces}, kThreads, shared, context, p);
}

template <class T>
void attention_tiles(const PiecewiseParams& p, Context& context) {
  if (p.head_size > kMostChannels) throw std::runtime_error("the head size is above 256");
  if constexpr (sizeof(T) < 4)
    if (context.has_mma<Operand<T>>()) return launch_tiles<T, TensorCores>(p, context);
  launch_tiles<T, PlainArithmetic>(p, context);
}

FI_CACHE_KERNELS(attention_tiles, PiecewiseParams, attention_tiles);

}  // namespace
}  // namespace fi
