// What the two attention kernels share. Between them they take any step in grids of a fixed size, as a graph needs.
#pragma once

#include "cuda/pack.cuh"
#include "params/attention.h"

namespace fi {

constexpr int kChannels = 8;
constexpr int kMostChannels = kWarp * kChannels;

// Some tokens of a sequence, and one of the parts into which their keys are split. Those parts stand together.
struct Piece {
  int32_t first, count, split, splits;
};

// Which kernel takes which of a step's tokens, as batching/attention_schedule.py writes it. The pieces follow.
struct Pieces {
  int32_t singles, tiles, unused[2];

  FI_DEVICE Piece single(int index) const { return reinterpret_cast<const Piece*>(this + 1)[index]; }
  FI_DEVICE Piece tile(int index) const { return single(singles + index); }
};

struct PiecewiseParams : AttentionParams {
  const Pieces* pieces;
  int64_t most_pieces;  // Of this kernel's kind, that a step can have.
  // For each piece that is split, and each head: its weighted values, largest scores and sums of weights; and how many
  // of its parts have ended, which is zero before and after.
  float* partials;
  unsigned* arrivals;

  FI_FIELDS(step, tokens, cache, rows, heads, kv_heads, head_size, group, group_offset, qkv, qkv_heads, out, slopes,
            biases, reach, scale, soft_cap, window, pieces, most_pieces, partials, arrivals)
};

// Whether this block is the last of `splits` to have written its partial results. All its threads must call it.
// The fences order every block's results before its count, and the count before the last block's reads. Those must
// skip the first-level cache, which other multiprocessors' writes do not reach. The count wraps back to zero.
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

// Below every real score, and finite, so that a part with no keys has the weight 0 and never NaN.
constexpr float kNoScore = -3e38f;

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
