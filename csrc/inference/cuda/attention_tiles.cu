// Prefill attention, in the manner of FlashAttention. A block takes one head of up to 64 tokens of a sequence, 16 to a
// warp, and walks their keys a tile at a time with an online softmax. It reads the cache in place, paged or dense, and
// loads the next tile before it multiplies the current one. If there are few tiles, blocks split the keys (split-KV).
#include "cuda/tile_products.cuh"

namespace fi {
namespace {

// The range of cache slots that covers all keys visible to some tokens.
struct Span {
  int begin = INT32_MAX, end = 0;

  FI_DEVICE Span() {}
  FI_DEVICE Span(const AttentionParams& p, const Token& token) {
    const KeyRange visible = visible_keys(p, token);
    if (visible.begin < visible.end) begin = int(visible.begin), end = int(visible.end);
  }
  FI_DEVICE bool has(int slot) const { return slot >= begin && slot < end; }

  // Returns split `index` of `count`. Splits end at page boundaries, so that no tile of keys lies in two of them.
  FI_DEVICE Span part(int index, int count) const {
    if (begin >= end) return *this;
    const int page = int(kPageSlots), from = begin / page * page, share = ceil_div(end - from, page * count) * page;
    Span result;
    result.begin = most(begin, from + index * share), result.end = least(end, from + (index + 1) * share);
    return result.begin < result.end ? result : Span();
  }

  FI_DEVICE static Span warp_union(Span a, Span b) {
    Span all;
    all.begin = -reduce_lanes(-least(a.begin, b.begin), Max()), all.end = reduce_lanes(most(a.end, b.end), Max());
    return all;
  }
};

// Writes each thread's partial softmax to memory. The last block to do so merges all the splits, and returns true.
template <int N>
FI_DEVICE bool merge_splits(const PiecewiseParams& p, Piece piece, float (&sums)[N][4], float (&largest)[2],
                            float (&total)[2]) {
  const int first = (blockIdx.y - piece.split) * gridDim.x + blockIdx.x;
  const auto partial = [&](int split, int n) {
    return reinterpret_cast<float4*>(p.partials) + ((first + split * gridDim.x) * (N + 1) + n) * kThreads + threadIdx.x;
  };
  FI_UNROLL
  for (int n = 0; n < N; ++n) {
    *partial(piece.split, n) = {sums[n][0], sums[n][1], sums[n][2], sums[n][3]};
    sums[n][0] = sums[n][1] = sums[n][2] = sums[n][3] = 0;
  }
  *partial(piece.split, N) = {largest[0], largest[1], total[0], total[1]};
  if (!arrives_last(p.arrivals + first, piece.splits)) return false;
  for (int split = 0; split < piece.splits; ++split) {
    const float4 state = __ldcg(partial(split, N));
    largest[0] = fmaxf(largest[0], state.x), largest[1] = fmaxf(largest[1], state.y);
  }
  total[0] = total[1] = 0;
  FI_ROLLED
  for (int split = 0; split < piece.splits; ++split) {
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

// The grid is (heads, pieces): the heads that share their keys run side by side. The terms of disentangled attention
// take registers that the other kernels cannot spare.
template <class T, int kSize, template <class, int> class Method, bool kDisentangled = false>
__global__ void __launch_bounds__(kThreads, kSize == 64 && sizeof(T) > 1 && !kDisentangled ? 3 : 2)
    tile_kernel(PiecewiseParams p) {
  using M = Method<T, kSize>;
  constexpr int kKeys = M::kKeys, kPerKey = kSize / kChannels, kLoads = kKeys * kPerKey / kThreads;
  static_assert(kPageSlots % kKeys == 0);  // A tile of keys lies in one page.
  if (int(blockIdx.y) >= p.pieces->tiles) return await_inputs();
  const Piece piece = p.pieces->tile(blockIdx.y);
  const int lane = threadIdx.x % kWarp, head = blockIdx.x, size = int(p.head_size);
  // A lane has the tokens `my_token` and `my_token + 8`.
  const int my_token = threadIdx.x / kWarp * 16 + lane / 4, quad = lane % 4;
  const auto token_row = [&](int token) { return int64_t(piece.first + least(token, piece.count - 1)); };
  const auto span = [&](int token) { return token < piece.count ? Span(p, p.tokens[token_row(token)]) : Span(); };
  const Span visible[2] = {span(my_token), span(my_token + 8)};
  const Span warp = Span::warp_union(visible[0], visible[1]);
  const Span block = Span::warp_union(span(lane), span(lane + kWarp)).part(piece.split, piece.splits);
  const int cache_row = int(p.tokens[piece.first].row), kv_head = int((head + p.group_offset) / p.group);
  await_inputs();

  auto *keys = reinterpret_cast<typename M::Staged*>(dynamic_shared()), *values = keys + kKeys * M::kPitch;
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
           [&](int token) { return query_of(p, token_row(token), head); });

  float sums[kSize / 8][4] = {}, largest[2] = {kNoScore, kNoScore}, total[2] = {};
  FI_ROLLED
  for (int base = block.begin / kKeys * kKeys; base < block.end; base += kKeys) {
    __syncthreads();  // This tile overwrites the previous one.
    FI_UNROLL
    for (int n = 0; n < kLoads; ++n) {
      const int at = (first_key + n * kThreads / kPerKey) * M::kPitch;
      M::stage(keys + at, channel, next[0][n]), M::stage(values + at, channel, next[1][n]);
    }
    __syncthreads();
    fetch(base + kKeys);
    if (base + kKeys <= warp.begin || base >= warp.end) continue;

    float scores[kKeys / 8][4] = {};
    method.score(scores, keys, size);
    FI_UNROLL
    for (int r = 0; r < 2; ++r) {
      const auto for_scores = [&](auto use) {
        FI_UNROLL
        for (int n = 0; n < kKeys / 4; ++n) use(scores[n / 2][2 * r + n % 2], base + key_at(n / 2, n % 2));
      };
      if constexpr (kDisentangled) {
        const int t = int(token_row(my_token + 8 * r)), slot = int(p.tokens[t].slot);
        FI_ROLLED  // Unrolled, it has more loads in flight than there are registers.
        for (int column = 0; column < 2; ++column) {
          FI_UNROLL
          for (int n = 0; n < kKeys / 8; ++n) {
            const float terms = position_products(p, head, t, base + key_at(n, column) - slot);
            scores[n][2 * r] += column ? 0 : terms, scores[n][2 * r + 1] += column ? terms : 0;
          }
        }
      }
      for_scores([&](float& score, int) { score *= p.scale; });
      if (p.soft_cap > 0) for_scores([&](float& score, int) { score = soft_capped(score, p.soft_cap); });
      if (p.biases || p.slopes) {
        const int slot = int(p.tokens[token_row(my_token + 8 * r)].slot);
        const float slope = p.slopes ? p.slopes[head] : 0;
        if (p.biases) for_scores([&](float& score, int key) { score += *relative_bias(p, head, key - slot); });
        for_scores([&](float& score, int key) { score = attention_score(score, float(key - slot), slope); });
      }
      if (base < visible[r].begin || base + kKeys > visible[r].end)
        for_scores([&](float& score, int key) { score = visible[r].has(key) ? score : -kInfinity; });
      float new_max = largest[r];
      for_scores([&](float& score, int) { new_max = fmaxf(new_max, score); });
      new_max = reduce_lanes(new_max, Max(), 4);
      const float rescale = __expf(largest[r] - new_max);
      largest[r] = new_max, total[r] *= rescale;
      for_scores([&](float& score, int) { total[r] += score = __expf(score - new_max); });
      FI_UNROLL
      for (int c = 0; c < kSize / 8; ++c) sums[c][2 * r] *= rescale, sums[c][2 * r + 1] *= rescale;
    }
    method.add(sums, scores, values, size);
  }

  FI_UNROLL
  for (int n = 0; n < kSize / 2; ++n) sums[n / 4][n % 4] *= method.unit;
  if (piece.splits > 1 && !merge_splits(p, piece, sums, largest, total)) return;
  FI_UNROLL
  for (int r = 0; r < 2; ++r) {
    // A sink far above every score makes the sum infinite, and so the result 0.
    const float sum = reduce_lanes(total[r], Sum(), 4) + (p.sinks ? __expf(p.sinks[head] - largest[r]) : 0);
    const float factor = 1 / sum;
    float* out = p.out + (token_row(my_token + 8 * r) * p.heads + head) * size + 2 * quad;
    const float* gate = gate_of(p, token_row(my_token + 8 * r), head);
    const int remaining = my_token + 8 * r < piece.count ? size - 2 * quad : 0;
    FI_UNROLL
    for (int n = 0; n < kSize / 4; ++n)
      if (const int c = n / 2 * 8 + n % 2; c < remaining)
        out[c] = sum == 0 ? 0 : sums[n / 2][2 * r + n % 2] * factor * gate_factor(p, gate, 2 * quad + c);
  }
}

template <class T, template <class, int> class Method, int kSize = 64>
void launch_tiles(const PiecewiseParams& p, Context& context) {
  if constexpr (kSize < kMaxChannels)
    if (p.head_size > kSize) return launch_tiles<T, Method, 2 * kSize>(p, context);
  using M = Method<T, kSize>;
  const size_t shared = sizeof(typename M::Staged) * M::kRows * M::kPitch;
  const auto kernel = p.buckets ? tile_kernel<T, kSize, Method, kSize == 64> : tile_kernel<T, kSize, Method>;
  launch(kernel, {p.heads, p.most_pieces}, kThreads, shared, context, p);
}

template <class T>
void attention_tiles(const PiecewiseParams& p, Context& context) {
  if (p.head_size > kMaxChannels) throw std::runtime_error("the head size is above 256");
  if (p.buckets && p.head_size > 64) throw std::runtime_error("the head size of disentangled attention is above 64");
  if constexpr (sizeof(T) < 4)
    if (context.has_mma<Operand<T>>()) return launch_tiles<T, TensorCores>(p, context);
  launch_tiles<T, PlainArithmetic>(p, context);
}

FI_CACHE_KERNELS(attention_tiles, PiecewiseParams, attention_tiles);

}  // namespace
}  // namespace fi
