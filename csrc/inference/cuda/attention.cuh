// Shared by the decode and prefill attention kernels. Together they cover any step with grids of a fixed size, as a
// CUDA graph needs.
#pragma once

#include "cuda/pack.cuh"
#include "params/attention.h"

namespace fi {

constexpr int kChannels = 8;
constexpr int kMaxChannels = kWarp * kChannels;

// A block's work item: some tokens of a sequence, and one split of their keys. The pieces of all splits are adjacent.
struct Piece {
  int32_t first, count, split, splits;
};

// The header of a step's attention schedule, as batching/attention_schedule.py writes it. The pieces follow it: first
// the `singles` for the decode kernel, then the `tiles` for the prefill kernel.
struct Pieces {
  int32_t singles, tiles, unused[2];

  FI_DEVICE Piece single(int index) const { return reinterpret_cast<const Piece*>(this + 1)[index]; }
  FI_DEVICE Piece tile(int index) const { return single(singles + index); }
};

struct PiecewiseParams : AttentionParams {
  const Pieces* pieces;
  int64_t most_pieces;  // The maximum number of this kernel's pieces in a step.
  // For each split piece and each head, `partials` has the weighted values, the largest scores and the sums of weights.
  // `arrivals` counts the splits that have finished, and is zero before and after the kernel.
  float* partials;
  unsigned* arrivals;

  FI_FIELDS(step, tokens, cache, rows, heads, kv_heads, head_size, qkv_width, group, group_offset, qkv, gate_size, out,
            slopes, sinks, biases, buckets, bucket_count, positions, reach, scale, soft_cap, window, pieces,
            most_pieces, partials, arrivals)
};

// Returns whether this block is the last of `splits` to have written its partial results. All its threads must call it.
// The fences order every block's results before its count, and the count before the last block's reads. Those reads
// must bypass L1, which other multiprocessors' writes do not reach. The count wraps back to zero.
FI_DEVICE bool arrives_last(unsigned* count, int splits) {
  __shared__ bool is_last;
  __threadfence();
  __syncthreads();  // Between blocks.
  if (threadIdx.x == 0) {
    is_last = atomicInc(count, splits - 1) == unsigned(splits - 1);
    __threadfence();
  }
  __syncthreads();
  return is_last;
}

// A score below every real one, and finite, so that a split with no keys has the weight 0 and never NaN.
constexpr float kNoScore = -3e38f;

// What disentangled attention adds to the product of token t's query with the key `distance` slots after it. For a key
// that the token does not see, the result means nothing.
FI_DEVICE float position_products(const AttentionParams& p, int head, int t, int distance) {
  const int key = least(most(t + distance, 0), int(p.rows) - 1), bucket = bucket_of(p, distance);
  const auto product = [&](int64_t part, int token) {
    return (p.positions + (part * p.heads + head) * p.rows * p.bucket_count)[token * int(p.bucket_count) + bucket];
  };
  return product(0, t) + product(1, key);
}

// The factor on one channel of a result, from the gate that `gate_of` has found.
FI_DEVICE float gate_factor(const AttentionParams& p, const float* gate, int channel) {
  return p.gate_size ? 1 / (1 + __expf(-gate[p.gate_size > 1 ? channel : 0])) : 1;
}

// A lane's channels of one key or value, of which `count` exist, and their scale.
template <class T>
struct Channels {
  Pack<T, kChannels> pack;
  float scale;
};

template <class T>
FI_DEVICE Channels<T> load_channels(const T* slot, int channel, int count, int size) {
  if constexpr (sizeof(T) > 1) {
    return {load<kChannels>(slot + channel, count), 1};
  } else {  // With their scales, slots are aligned to 4 bytes at best.
    const auto word = [&](int at, int bytes) { return load<4>(slot + at, bytes).words[0]; };
    return {{{word(channel, count), word(channel + 4, count - 4)}}, __uint_as_float(word(size, count > 0 ? 4 : 0))};
  }
}

}  // namespace fi
