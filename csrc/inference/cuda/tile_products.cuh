// Attention's two matmuls (QK' and PV) for a tile of keys, with and without tensor cores. Both versions hold the scores
// and the results in `mma`'s accumulator layout, so the softmax between them (attention_tiles.cu) is written once.
#pragma once

#include <cfloat>

#include "cuda/attention.cuh"
#include "cuda/weight_rows.cuh"

namespace fi {
namespace {

constexpr int kThreads = 128, kTokens = 64;

// Returns the key, within a tile, of one of a lane's scores. A lane has two neighbouring keys in each part of 8.
FI_DEVICE int key_at(int part, int neighbour) { return 8 * part + threadIdx.x % 4 * 2 + neighbour; }

// The tensor-core version. The queries and the softmax weights are rounded to the cache's dtype. int8 codes are
// multiplied as fp16. Their scales stay in fp32, in the padding of their rows, as do the scales that bring the queries
// into fp16's range.
template <class T, int kSize>
struct TensorCores {
  using Staged = Operand<T>;
  static constexpr bool kScaled = sizeof(T) == 1;
  static constexpr int kKeys = 4096 / kSize, kPitch = kSize + 8;  // The pitch spreads 8 rows over all the banks.
  static constexpr int kRows = 2 * kKeys + kTokens;
  const Staged* queries;  // This warp's queries.
  float unit = kScaled ? FLT_MIN : 1;  // The scale of the results: the largest scale of any value so far.

  FI_DEVICE static float scale_of(const Staged* rows, int row) {
    return *reinterpret_cast<const float*>(rows + row * kPitch + kSize);
  }
  FI_DEVICE static void put(Staged* row, int channel, const Pack<Staged>& pack, float scale) {
    *reinterpret_cast<Pack<Staged>*>(row + channel) = pack;
    if (kScaled && channel == 0) *reinterpret_cast<float*>(row + kSize) = scale;
  }

  template <class Query>
  FI_DEVICE TensorCores(Staged* smem, int size, Query query) : queries(smem + threadIdx.x / kWarp * 16 * kPitch) {
    constexpr int kLanes = kSize / kChannels;
    _Pragma("unroll 4")
    for (int token = threadIdx.x / kLanes; token < kTokens; token += kThreads / kLanes) {
      const int channel = threadIdx.x % kLanes * kChannels;
      float v[kChannels], scale = 1;
      read(v, query(token) + channel, size - channel);
      if constexpr (kScaled) {
        float largest = 0;
        FI_UNROLL
        for (const float element : v) largest = fmaxf(largest, fabsf(element));
        scale = scale_for_fp16(reduce_lanes(largest, Max(), kLanes));
        FI_UNROLL
        for (float& element : v) element *= 1 / scale;
      }
      put(smem + token * kPitch, channel, Pack<Staged>::rounded(v), scale);
    }
  }

  FI_DEVICE static void stage(Staged* row, int channel, const Channels<T>& from) {
    const auto pair = [&](int i) {
      if constexpr (kScaled) return word_of(two_bytes(from.pack.words[i / 2], i % 2 * 2, i % 2 * 2 + 1));
      else return from.pack.words[i];
    };
    put(row, channel, {{pair(0), pair(1), pair(2), pair(3)}}, from.scale);
  }

  FI_DEVICE void score(float (&scores)[kKeys / 8][4], const Staged* keys, int size) const {
    const int lane = threadIdx.x % kWarp;
    FI_UNROLL
    for (int channel = 0; channel < kSize; channel += 16) {
      if (channel >= size) continue;
      uint32_t q[4], k[4];
      load_matrices<false>(q, queries + lane % 16 * kPitch + channel + lane / 16 * 8);
      FI_UNROLL
      for (int n = 0; n < kKeys / 8; n += 2) {
        load_matrices<false>(k, keys + (8 * n + lane / 16 * 8 + lane % 8) * kPitch + channel + lane / 8 % 2 * 8);
        mma<Staged>(scores[n], q, k[0], k[1]);
        mma<Staged>(scores[n + 1], q, k[2], k[3]);
      }
    }
    if constexpr (kScaled) {
      FI_UNROLL
      for (int n = 0; n < kKeys / 2; ++n)
        scores[n / 4][n % 4] *= scale_of(queries, lane / 4 + n % 4 / 2 * 8) * scale_of(keys, key_at(n / 4, n % 2));
    }
  }

  FI_DEVICE void add(float (&sums)[kSize / 8][4], float (&weights)[kKeys / 8][4], const Staged* values, int size) {
    const int lane = threadIdx.x % kWarp;
    if constexpr (kScaled) {
      const float largest = reduce_lanes(
          fmaxf(unit, fmaxf(scale_of(values, lane % kKeys), scale_of(values, (lane + kWarp) % kKeys))), Max());
      const float inverse = 1 / largest, rescale = unit * inverse;
      unit = largest;
      FI_UNROLL
      for (int n = 0; n < kSize / 2; ++n) sums[n / 4][n % 4] *= rescale;
      FI_UNROLL
      for (int n = 0; n < kKeys / 2; ++n) weights[n / 4][n % 4] *= scale_of(values, key_at(n / 4, n % 2)) * inverse;
    }
    Pack<Staged> w[kKeys / 16];  // Two neighbouring parts of the scores already have the layout of one left operand.
    FI_UNROLL
    for (int n = 0; n < kKeys / 16; ++n) {
      const float(&a)[4] = weights[2 * n], (&b)[4] = weights[2 * n + 1];
      w[n] = Pack<Staged>::rounded({a[0], a[1], a[2], a[3], b[0], b[1], b[2], b[3]});
    }
    FI_UNROLL
    for (int c = 0; c < kSize / 8; c += 2) {
      if (8 * c >= size) continue;
      FI_UNROLL
      for (int n = 0; n < kKeys / 16; ++n) {
        uint32_t v[4];
        load_matrices<true>(v, values + (16 * n + lane % 16) * kPitch + 8 * c + lane / 16 * 8);
        mma<Staged>(sums[c], w[n].words, v[0], v[1]);
        mma<Staged>(sums[c + 1], w[n].words, v[2], v[3]);
      }
    }
  }
};

// The fp32 version, for an fp32 cache and for GPUs whose tensor cores lack the cache's dtype.
template <class T, int kSize>
struct PlainArithmetic {
  using Staged = float;
  static constexpr int kKeys = 2048 / kSize, kPitch = kSize + 4;
  static constexpr int kRows = 2 * kKeys;
  static constexpr float unit = 1;
  const float* queries[2];  // This lane's queries, in global memory: 64 wide ones would not fit in shared memory.

  template <class Query>
  FI_DEVICE PlainArithmetic(float*, int, Query query) {
    const int token = threadIdx.x / kWarp * 16 + threadIdx.x % kWarp / 4;
    queries[0] = query(token), queries[1] = query(token + 8);
  }

  FI_DEVICE static void stage(float* row, int channel, const Channels<T>& from) {
    const auto at = [&](int i) { return from.pack[i] * from.scale; };
    reinterpret_cast<float4*>(row + channel)[0] = {at(0), at(1), at(2), at(3)};
    reinterpret_cast<float4*>(row + channel)[1] = {at(4), at(5), at(6), at(7)};
  }

  FI_DEVICE void score(float (&scores)[kKeys / 8][4], const float* keys, int size) const {
    FI_ROLLED
    for (int channel = 0; channel < size; channel += 4) {
      const Pack<float> q[2] = {load<4>(queries[0] + channel, size - channel),
                                load<4>(queries[1] + channel, size - channel)};
      FI_UNROLL
      for (int n = 0; n < kKeys / 4; ++n) {
        const float4 k = *reinterpret_cast<const float4*>(keys + key_at(n / 2, n % 2) * kPitch + channel);
        FI_UNROLL
        for (int r = 0; r < 2; ++r) {
          float& sum = scores[n / 2][2 * r + n % 2];
          sum += q[r][0] * k.x, sum += q[r][1] * k.y, sum += q[r][2] * k.z, sum += q[r][3] * k.w;
        }
      }
    }
  }

  FI_DEVICE void add(float (&sums)[kSize / 8][4], const float (&weights)[kKeys / 8][4], const float* values,
                     int size) const {
    const int quad = threadIdx.x % 4;
    FI_ROLLED
    for (int lane_mask = 0; lane_mask < 4; ++lane_mask) {  // The four lanes of a token hand each other their weights.
      float w[kKeys / 8][4];
      FI_UNROLL
      for (int n = 0; n < kKeys / 2; ++n) w[n / 4][n % 4] = exchange(weights[n / 4][n % 4], lane_mask);
      FI_UNROLL
      for (int c = 0; c < kSize / 8; ++c) {
        if (c / 2 * 16 >= size) continue;
        FI_UNROLL
        for (int n = 0; n < kKeys / 4; ++n) {
          const int key = n / 2 * 8 + (quad ^ lane_mask) * 2 + n % 2;
          const float2 v = *reinterpret_cast<const float2*>(values + key * kPitch + 8 * c + 2 * quad);
          const float upper = w[n / 2][n % 2], lower = w[n / 2][2 + n % 2];
          sums[c][0] += upper * v.x, sums[c][1] += upper * v.y, sums[c][2] += lower * v.x, sums[c][3] += lower * v.y;
        }
      }
    }
  }
};

}  // namespace
}  // namespace fi
