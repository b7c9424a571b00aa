// What the two attention kernels share. Between them they take any step in grids of a fixed size, as a graph needs.
#pragma once

#include "cuda/pack.cuh"
#include "params/attention.h"

namespace fi {

constexpr int kChannels = 8;
constexpr int kMostChannels = kWarp * kChannels;

// Which kernel takes which of a step's tokens, as runtime/pieces.py writes it.
struct Pieces {
  struct Run {
    int32_t first, count;
  };
  int32_t singles, tiles;

  FI_DEVICE int single(int index) const { return reinterpret_cast<const Run*>(this + 1)[index].first; }
  FI_DEVICE Run tile(int index) const { return reinterpret_cast<const Run*>(this + 1)[singles + index]; }
};

struct PiecewiseParams : AttentionParams {
  const Pieces* pieces;
  int64_t most_tiles;  // That a step can have.
  int64_t spread;      // While there are fewer single tokens than this, their keys are split to make as many parts.
  float* partials;     // [spread, heads, head_size + 2]: weighted values, the largest score, the sum of weights.
  unsigned* arrivals;  // [spread, heads], zero before and after.

  FI_FIELDS(step, tokens, cache, rows, heads, kv_heads, head_size, group, group_offset, qkv, qkv_heads, out, slopes,
            biases, reach, scale, soft_cap, window, pieces, most_tiles, spread, partials, arrivals)
};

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
