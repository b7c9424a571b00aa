// Prefill attention: an online softmax over blocks of keys. Each lane of a tile is a query, so the softmax needs no
// reduction across lanes.
#pragma once

#include "cpu/attend_positions.h"
#include "cpu/attend_products.h"

namespace fi {
namespace {

// Adds the relative position biases to vector v of the base-2 scores of the keys from `start` on.
void add_relative_biases(const AttentionParams& p, const Tile& tile, vf (*scores)[2], int v, int32_t start, int count) {
  static_assert(kLanes <= kLevelBiases);
  const vi slot = tile.slot[v], head = tile.head[v];
  if (slot[kLanes - 1] - slot[0] == kLanes - 1) {  // One head of successive tokens, whose biases lie side by side.
    for (int j = 0; j < count; ++j)
      scores[j][v] += load(relative_bias(p, head[0], start + j - slot[0], kLanes)) * kLog2E;
    return;
  }
  for (int j = 0; j < count; ++j) {
    vf bias;
    for (int k = 0; k < kLanes; ++k) bias[k] = *relative_bias(p, head[k], start + j - slot[k]);
    scores[j][v] += bias * kLog2E;
  }
}

constexpr int kSoftmaxKeys = kRegisters / 8;  // Keys whose exponentials are interleaved.

// One online softmax step: turns the base-2 scores of the keys from `start` on into softmax weights. Integer weights
// include their values' scales.
template <class M>
void weigh_keys(const AttentionParams& p, Tile& tile, vf (*scores)[2], int32_t start, int count,
                const float* value_scales) {
  // Some query does not see some key.
  const bool needs_mask = start < tile.all.begin || start + count > tile.all.end;
  for (int v = 0; v < tile.vectors; ++v) {
    if (const float cap = p.soft_cap * kLog2E; cap > 0)
      for (int j = 0; j < count; ++j) scores[j][v] = soft_capped(scores[j][v], cap);
    if (p.biases) add_relative_biases(p, tile, scores, v, start, count);
    if (p.slopes || needs_mask) {
      for (int j = 0; j < count; ++j) {
        const vf score = attention_score(scores[j][v], to_floats(start + j - tile.slot[v]), tile.slope[v]);
        const vf left_masked = start + j >= tile.first[v] ? score : splat(-kInfinity);
        scores[j][v] = start + j < tile.last[v] ? left_masked : splat(-kInfinity);
      }
    }
    const int padded = int(round_up(count, kSoftmaxKeys));
    for (int j = count; j < padded; ++j) scores[j][v] = splat(-kInfinity);
    vf tops[kSoftmaxKeys], top = tile.largest[v], sum{}, scaled_sum{};
    FI_UNROLL for (int k = 0; k < kSoftmaxKeys; ++k) tops[k] = scores[k][v];
    for (int j = kSoftmaxKeys; j < padded; j += kSoftmaxKeys)
      FI_UNROLL for (int k = 0; k < kSoftmaxKeys; ++k) tops[k] = vmax(tops[k], scores[j + k][v]);
    FI_UNROLL for (const vf some : tops) top = vmax(top, some);
    for (int j = 0; j < padded; j += kSoftmaxKeys) {
      vf weights[kSoftmaxKeys];
      FI_UNROLL for (int k = 0; k < kSoftmaxKeys; ++k) weights[k] = scores[j + k][v] - top;
      vexp2(weights);
      FI_UNROLL for (int k = 0; k < kSoftmaxKeys; k += 2) {
        sum += weights[k] + weights[k + 1];
        if constexpr (M::kDepth > 1) {
          weights[k] *= value_scales[j + k], weights[k + 1] *= value_scales[j + k + 1];
          scaled_sum += weights[k] + weights[k + 1];
        }
        scores[j + k][v] = weights[k], scores[j + k + 1][v] = weights[k + 1];
      }
    }
    if constexpr (M::kDepth > 1) {
      const vf factor = M::factor(scaled_sum);
      tile.weight_scale[v] = scaled_sum * (1 / M::kMaxNorm);
      for (int j = 0; j < count; j += 2) {
        const vf pair[2] = {scores[j][v] * factor, scores[j + 1][v] * factor};
        scores[j / 2][v] = M::join(pair);
      }
    }
    tile.rescale[v] = vexp2(tile.largest[v] - top);
    tile.total[v] = tile.total[v] * tile.rescale[v] + sum;
    tile.largest[v] = top;
  }
}

void store_outputs(const Tile& tile, int64_t size) {
  for (int v = 0; v < tile.vectors; ++v) {
    const vf inverse = tile.total[v] == 0.0f ? vf{} : 1.0f / tile.total[v];
    for (int64_t i = 0; i < size; i += kLanes) {
      vf square[kLanes];
      const int n = int(std::min<int64_t>(kLanes, size - i));
      FI_UNROLL for (int k = 0; k < kLanes; ++k) square[k] = tile.outputs[i + k][v] * inverse;
      transpose(square);
      FI_UNROLL for (int k = 0; k < kLanes; ++k)
        if (v * kLanes + k < tile.count) store(tile.results[v * kLanes + k] + i, square[k], n);
    }
  }
}

// Initializes a tile. Query q of the sequence is head heads.begin + q % group of token `start` + q / group.
void begin_tile(Tile& tile, const AttentionParams& p, int64_t start, Range heads, Range queries) {
  const int64_t group = heads.end - heads.begin;
  Range any{INT32_MAX, 0}, all{0, INT32_MAX};
  int64_t t = start + queries.begin / group, head = heads.begin + queries.begin % group;
  tile.count = int(std::min<int64_t>(kQueries, queries.end - queries.begin)), tile.vectors = 1 + (tile.count > kLanes);
  for (int lane = 0; lane < tile.vectors * kLanes; ++lane) {
    const KeyRange visible = visible_keys(p, p.tokens[t]);
    const int v = lane / kLanes, k = lane % kLanes;
    tile.inputs[lane] = query_of(p, t, head);
    tile.results[lane] = p.out + (t * p.heads + head) * p.head_size;
    prefetch(tile.inputs[lane], p.head_size), prefetch_for_writing(tile.results[lane], p.head_size);
    tile.first[v][k] = int32_t(visible.begin);
    tile.last[v][k] = int32_t(visible.end);
    tile.slot[v][k] = int32_t(p.tokens[t].slot);
    tile.head[v][k] = int32_t(head);
    tile.slope[v][k] = p.slopes ? p.slopes[head] * kLog2E : 0;
    tile.largest[v][k] = p.sinks ? p.sinks[head] * kLog2E : kLowest;
    tile.total[v][k] = p.sinks ? 1 : 0;
    if (visible.begin < visible.end) any = {std::min(any.begin, visible.begin), std::max(any.end, visible.end)};
    all = {std::max(all.begin, visible.begin), std::min(all.end, visible.end)};
    if (queries.begin + lane + 1 < queries.end && ++head == heads.end) head = heads.begin, ++t;
  }
  tile.any = any, tile.all = all;
  for (int64_t i = 0; i < tile.width; ++i) tile.outputs[i][0] = tile.outputs[i][1] = vf{};
}

template <class T>
struct KvBlock {
  Slots<T> keys, values;
};

// Returns a KV head's keys and values from `slot` to the end of its page.
template <class T>
KvBlock<T> block_at(const AttentionParams& p, int64_t row, int64_t kv_head, int64_t slot) {
  if constexpr (std::is_same_v<T, float>) {
    const auto projected = [&](int64_t head) { return Slots<T>{query_of(p, slot, head), p.head_size, p.qkv_width}; };
    if (!p.cache) return {projected(p.heads + kv_head), projected(p.heads + p.kv_heads + kv_head)};
  }
  const auto cached = kv_address<const T>(p, row, kv_head, slot);
  return {{cached.keys, p.head_size}, {cached.values, p.head_size}};
}

template <class M, class T>
void attend_tiles(const AttentionParams& p, Context& context, int64_t start, int64_t kv_head, Range heads,
                  Range queries) {
  const int64_t size = p.head_size, width = round_up(size, M::kDepth * kLanes);
  const int64_t keys_size = kKeys * width / M::kDepth, block_size = keys_size + kKeys * value_stride(width) / M::kDepth;
  const int64_t tiles_size = width * kTiles * 2 * kQueries;
  const int64_t group = heads.end - heads.begin, tile_count = ceil_div(queries.end - queries.begin, kQueries);
  const Token& first_token = p.tokens[start];
  PositionScores<M> positions(p, width, p.tokens[start + queries.begin / group].slot, tile_count,
                              {first_token.first, p.tokens[start + (queries.end - 1) / group].last});
  float* block = context.scratch<float>(block_size + tiles_size + positions.size());
  if (!block) return;
  Tile tiles[kTiles];
  Tile* const end = tiles + tile_count;
  Range any{INT32_MAX, 0};
  for (Tile* tile = tiles; tile < end; ++tile) {
    const int64_t index = tile - tiles;
    tile->width = width;
    tile->queries = reinterpret_cast<vf(*)[2]>(block + block_size) + 2 * index * width;
    tile->outputs = tile->queries + width;
    begin_tile(*tile, p, start, heads, {queries.begin + index * kQueries, queries.end});
    any = {std::min(any.begin, tile->any.begin), std::max(any.end, tile->any.end)};
  }
  // Blocks are aligned to the sequence's first key, so a tile's rounding does not depend on the other tiles in its job.
  const int64_t first_key = any.begin - (any.begin - first_token.first) % kKeys;
  const auto prefetch_block = [&](int64_t key, Range part) {
    if (key >= any.end) return;
    const KvBlock<T> slots = block_at<T>(p, first_token.row, kv_head, key);
    for (int64_t j = part.begin; j < std::min({part.end, any.end - key, int64_t(kKeys)}); ++j)
      prefetch(slots.keys[j], size), prefetch(slots.values[j], size);
  };
  prefetch_block(first_key, {0, kKeys});
  for (Tile* tile = tiles; tile < end; ++tile) load_queries<M>(*tile, size, p.scale * kLog2E);
  if (positions) positions.begin(block + block_size + tiles_size, tiles, heads.begin);

  vf scores[kKeys][2];
  float key_scales[kKeys], value_scales[kKeys];
  const int64_t share = ceil_div(kKeys, tile_count);  // Each tile prefetches so many keys of the next block.
  for (int64_t key = first_key; key < any.end; key += kKeys) {
    const int count = int(std::min<int64_t>(kKeys, any.end - key));
    const KvBlock<T> current = block_at<T>(p, first_token.row, kv_head, key);
    const Rows keys = stage_keys<M>(block, key_scales, width, current.keys, count);
    const Rows values = stage_values<M>(block + keys_size, value_scales, width, current.values, count);
    if (positions) positions.begin_block(keys, key, count);
    for (int64_t index = 0; index < tile_count; ++index) {
      prefetch_block(key + kKeys, {index * share, (index + 1) * share});
      Tile& tile = tiles[index];
      if (key >= tile.any.end || key + count <= tile.any.begin) continue;
      const int num_keys = int(std::min<int64_t>(count, tile.any.end - key));
      multiply<M, false>(scores, num_keys, tile, keys, tile.queries, score_terms<M>(size));
      if (positions) positions.add(scores, index, tile.vectors, key, num_keys);
      weigh_keys<M>(p, tile, scores, int32_t(key), num_keys, value_scales);
      multiply<M, true>(tile.outputs, size, tile, values, scores, ceil_div(num_keys, M::kDepth));
    }
  }
  for (const Tile* tile = tiles; tile < end; ++tile) {
    store_outputs(*tile, size);
    for (int lane = 0; p.gate_size && lane < tile->count; ++lane) apply_gate(p, (tile->results[lane] - p.out) / size);
  }
}

}  // namespace
}  // namespace fi
