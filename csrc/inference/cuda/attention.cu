// Decode attention with split-KV, as in Flash-Decoding. A block takes one token, up to kHeads query heads that share a
// KV head, and one split of the keys. A few lanes share each key, 8 channels to a lane, and keep an online softmax. The
// block that finishes last merges the splits' results.
#include "cuda/attention.cuh"

namespace fi {
namespace {

constexpr int kThreads = 128;
constexpr int kMinSplitKeys = 128;  // Fewer keys take less time than merging their result would.

// Merges one channel of several partial softmax results.
struct Merged {
  float value = 0, largest = kNoScore, total = 0;

  FI_DEVICE void add(float other_value, float other_largest, float other_total) {
    const float new_max = fmaxf(largest, other_largest);
    const float rescale = __expf(largest - new_max), other_rescale = __expf(other_largest - new_max);
    value = value * rescale + other_value * other_rescale, total = total * rescale + other_total * other_rescale;
    largest = new_max;
  }
  FI_DEVICE float result() const { return total == 0 ? 0 : value / total; }
};

// A soft cap and relative positions take registers, so only the kernels with kScoreMod have them.
template <class T, int kHeads, bool kScoreMod>
__global__ void __launch_bounds__(kThreads, kHeads == 1 && sizeof(T) < 4 ? 4 : 2)
    attention_kernel(PiecewiseParams p, int lanes) {
  // Keys, and as many values, in flight for each lane. int8's scales leave no registers for as many.
  constexpr int kKeys = sizeof(T) == 1 && kHeads > 1 && kScoreMod ? 2 : 4;
  __shared__ float team_values[kHeads][kThreads * kChannels];
  __shared__ float team_largest[kHeads][kThreads], team_total[kHeads][kThreads];
  if (int(blockIdx.x) >= p.pieces->singles) return await_inputs();
  const Piece piece = p.pieces->single(blockIdx.x);
  const int64_t row = piece.first;
  const int split = piece.split, first_split = blockIdx.x - split, size = int(p.head_size), group = int(p.group);
  const int parts = ceil_div(group, kHeads), kv_head = blockIdx.y / parts;
  const int group_start = kv_head * group - int(p.group_offset), part_start = group_start + blockIdx.y % parts * kHeads;
  const int head = most(part_start, 0);
  const int heads = least(least(part_start + kHeads, group_start + group), int(p.heads)) - head;
  const Token token = p.tokens[row];
  const KeyRange visible = visible_keys(p, token);
  const int keys = narrow(visible.end - visible.begin);
  const int splits = least(most(ceil_div(keys, kMinSplitKeys), 1), piece.splits);
  const int share = ceil_div(keys, splits), begin = split * share, end = least(begin + share, keys);
  const KvRow<const T> slots(p, token.row, kv_head);
  const auto cached = [&](int j) { return slots[uint32_t(visible.begin) + j]; };
  // L2 is coherent, so the first keys may be prefetched into it before the newest key is written.
  for (int j = begin + threadIdx.x; j < least(end, begin + kMinSplitKeys); j += kThreads) {
    const auto slot = cached(j);
    FI_ROLLED
    for (int at = 0; at < size; at += 64 / sizeof(T)) prefetch(slot.keys + at), prefetch(slot.values + at);
  }
  await_inputs();
  if (heads <= 0 || split >= splits) return;

  const Team team(lanes);
  const int teams = kThreads / lanes, channel = team.rank * kChannels, remaining = size - channel;
  const int distance = int(visible.begin - token.slot);
  float query[kHeads][kChannels], values[kHeads][kChannels] = {}, largest[kHeads], total[kHeads] = {}, slope[kHeads];
  FI_UNROLL
  for (int h = 0; h < kHeads; ++h) {
    read(query[h], query_of(p, row, head + h) + channel, h < heads ? remaining : 0);
    slope[h] = p.slopes && h < heads ? p.slopes[head + h] : 0;
    largest[h] = kNoScore;
  }

  // A warp takes adjacent keys, and its lanes stay converged for the shuffles.
  const int per_warp = kWarp / lanes;
  FI_ROLLED
  for (int base = begin + threadIdx.x / kWarp * per_warp * kKeys; base < end; base += teams * kKeys) {
    const int first_key = base + team.index % per_warp;
    Channels<T> key[kKeys], value[kKeys];
    FI_UNROLL
    for (int k = 0; k < kKeys; ++k) {
      const int j = first_key + k * per_warp, count = j < end ? remaining : 0;
      const auto slot = cached(least(j, end - 1));
      key[k] = load_channels(slot.keys, channel, count, size);
      value[k] = load_channels(slot.values, channel, count, size);
    }
    float scores[kHeads][kKeys] = {};
    FI_UNROLL
    for (int n = 0; n < kHeads * kKeys; ++n) {
      FI_UNROLL
      for (int i = 0; i < kChannels; ++i) scores[n / kKeys][n % kKeys] += query[n / kKeys][i] * key[n % kKeys].pack[i];
      scores[n / kKeys][n % kKeys] *= key[n % kKeys].scale;
    }
    FI_ROLLED
    for (int lane_mask = 1; lane_mask < lanes; lane_mask *= 2) {
      FI_UNROLL
      for (int n = 0; n < kHeads * kKeys; ++n)
        scores[n / kKeys][n % kKeys] += exchange(scores[n / kKeys][n % kKeys], lane_mask);
    }
    FI_UNROLL
    for (int h = 0; h < kHeads; ++h) {
      const float old_max = largest[h];
      FI_UNROLL
      for (int k = 0; k < kKeys; ++k) {
        const int j = first_key + k * per_warp;
        float scaled = scores[h][k] * p.scale;
        if constexpr (kScoreMod) {
          if (p.buckets && h < heads) scaled += position_products(p, head + h, int(row), distance + j) * p.scale;
          scaled = soft_capped(scaled, p.soft_cap);
          if (p.biases && h < heads) scaled += *relative_bias(p, head + h, distance + j);
        }
        scores[h][k] = j < end ? attention_score(scaled, float(distance + j), slope[h]) : -kInfinity;
        largest[h] = fmaxf(largest[h], scores[h][k]);
      }
      const float rescale = __expf(old_max - largest[h]);
      total[h] *= rescale;
      FI_UNROLL
      for (int i = 0; i < kChannels; ++i) values[h][i] *= rescale;
      FI_UNROLL
      for (int k = 0; k < kKeys; ++k) {
        const float weight = __expf(scores[h][k] - largest[h]);
        total[h] += weight;
        FI_UNROLL
        for (int i = 0; i < kChannels; ++i) values[h][i] += weight * value[k].scale * value[k].pack[i];
      }
    }
  }

  FI_UNROLL
  for (int h = 0; h < kHeads; ++h) {
    FI_UNROLL
    for (int i = 0; i < kChannels; ++i) team_values[h][threadIdx.x * kChannels + i] = values[h][i];
    if (team.rank == 0) team_largest[h][team.index] = largest[h], team_total[h][team.index] = total[h];
  }
  __syncthreads();
  const auto finish = [&](Merged merged, int h, int c) {
    if (p.sinks) merged.add(0, p.sinks[head + h], 1);
    p.out[(row * p.heads + head + h) * size + c] = merged.result() * gate_factor(p, gate_of(p, row, head + h), c);
  };
  const auto partial = [&](int h, int s) {
    return p.partials + ((first_split + s) * p.heads + head + h) * (size + 2);
  };
  for (int item = threadIdx.x; item < heads * size; item += kThreads) {
    const int h = item / size, c = item % size;
    Merged merged;
    _Pragma("unroll 4")
    for (int t = 0; t < teams; ++t)
      merged.add(team_values[h][t * lanes * kChannels + c], team_largest[h][t], team_total[h][t]);
    if (splits == 1) {
      finish(merged, h, c);
    } else {
      partial(h, split)[c] = merged.value;
      if (c == 0) partial(h, split)[size] = merged.largest, partial(h, split)[size + 1] = merged.total;
    }
  }
  if (splits == 1 || !arrives_last(p.arrivals + first_split * p.heads + head, splits)) return;
  for (int item = threadIdx.x; item < heads * size; item += kThreads) {
    Merged merged;
    _Pragma("unroll 4")
    for (int s = 0; s < splits; ++s) {
      const float* from = partial(item / size, s);
      merged.add(__ldcg(from + item % size), __ldcg(from + size), __ldcg(from + size + 1));
    }
    finish(merged, item / size, item % size);
  }
}

template <class T>
void attention(const PiecewiseParams& p, Context& context) {
  if (p.head_size > kMaxChannels) throw std::runtime_error("the head size is above 256");
  int lanes = 1;
  while (lanes * kChannels < p.head_size) lanes *= 2;
  const int heads = p.group == 1 ? 1 : 4;
  const Grid grid{p.most_pieces, p.kv_heads * ceil_div(p.group, heads)};
  const bool has_score_mod = p.soft_cap > 0 || p.biases || p.buckets;
  const auto kernel = heads == 1 ? (has_score_mod ? attention_kernel<T, 1, true> : attention_kernel<T, 1, false>)
                                 : (has_score_mod ? attention_kernel<T, 4, true> : attention_kernel<T, 4, false>);
  launch(kernel, grid, kThreads, 0, context, p, lanes);
}

FI_CACHE_KERNELS(attention, PiecewiseParams, attention);

}  // namespace
}  // namespace fi
