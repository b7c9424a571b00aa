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

// One online softmax step: turns the base-2 scores of the keys from `start` on into softmax weights. Integer weights
// include their values' scales.
template <class M>
void weigh_keys(const AttentionParams& p, Tile& tile, vf (*scores)[2], int32_t start, int count,
                const float* value_scales) {
  // Some query does not see some key.
  const bool needs_mask = start < tile.all.begin || start + count > tile.all.end;
  for (int v = 0; v < 2; ++v) {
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
    if (count % 2) scores[count][v] = splat(-kInfinity);
    vf top = tile.largest[v], odd_top = top, sum{}, scaled_sum{};
    for (int j = 0; j < count; j += 2) top = vmax(top, scores[j][v]), odd_top = vmax(odd_top, scores[j + 1][v]);
    top = vmax(top, odd_top);
    for (int j = 0; j < count; j += 2) {
      const vf weights[2] = {vexp2(scores[j][v] - top), vexp2(scores[j + 1][v] - top)};
      sum += weights[0] + weights[1];
      FI_UNROLL for (int k = 0; k < 2; ++k)
        scores[j + k][v] = M::kDepth > 1 ? weights[k] * value_scales[j + k] : weights[k];
      scaled_sum += scores[j][v] + scores[j + 1][v];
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
  for (int v = 0; v < 2; ++v) {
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
template <class M>
void begin_tile(Tile& tile, const AttentionParams& p, int64_t start, Range heads, Range queries) {
  const int64_t group = heads.end - heads.begin;
  const float* inputs[kQueries];
  Range any{INT32_MAX, 0}, all{0, INT32_MAX};
  int64_t t = start + queries.begin / group, head = heads.begin + queries.begin % group;
  for (int lane = 0; lane < kQueries; ++lane) {
    const KeyRange visible = visible_keys(p, p.tokens[t]);
    const int v = lane / kLanes, k = lane % kLanes;
    inputs[lane] = query_of(p, t, head);
    tile.results[lane] = p.out + (t * p.heads + head) * p.head_size;
    prefetch(inputs[lane], p.head_size), prefetch(tile.results[lane], p.head_size);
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
  tile.any = any, tile.all = all, tile.count = int(std::min<int64_t>(kQueries, queries.end - queries.begin));
  for (int64_t i = 0; i < tile.width; ++i) tile.outputs[i][0] = tile.outputs[i][1] = vf{};
  load_queries<M>(tile, inputs, p.head_size, p.scale * kLog2E);
}

template <class M, class T>
void attend_tiles(const AttentionParams& p, Context& context, int64_t start, int64_t kv_head, Range heads,
                  Range queries) {
  const int64_t size = p.head_size, width = round_up(size, M::kDepth * kLanes);
  const int64_t block_size = kKeys * value_stride(width), tiles_size = width * kTiles * 2 * kQueries;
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
    begin_tile<M>(*tile, p, start, heads, {queries.begin + index * kQueries, queries.end});
    any = {std::min(any.begin, tile->any.begin), std::max(any.end, tile->any.end)};
  }
  if (positions) positions.begin(block + block_size + tiles_size, tiles, heads.begin);

  vf scores[kTiles][kKeys][2];
  float key_scales[kKeys], value_scales[kKeys];
  // Blocks are aligned to the sequence's first key, so a tile's rounding does not depend on the other tiles in its job.
  for (int64_t key = any.begin - (any.begin - first_token.first) % kKeys; key < any.end; key += kKeys) {
    const int count = int(std::min<int64_t>(kKeys, any.end - key));
    const auto for_tiles = [&](auto work) {
      for (Tile* tile = tiles; tile < end; ++tile)
        if (key < tile->any.end && key + count > tile->any.begin)
          work(*tile, scores[tile - tiles], int(std::min<int64_t>(count, tile->any.end - key)));
    };
    const auto cached = kv_address<const T>(p, first_token.row, kv_head, key);
    const T* next_keys = kv_address<const T>(p, first_token.row, kv_head, std::min(key + kKeys, any.end - 1)).keys;
    const Slots<T> keys{cached.keys, size}, values{cached.values, size};
    const Rows staged_keys = stage_keys<M>(block, key_scales, width, keys, count);
    if (positions) positions.begin_block(staged_keys, key, count);
    for_tiles([&](Tile& tile, vf(*weights)[2], int num_keys) {
      multiply<M, false>(weights, num_keys, tile, staged_keys, tile.queries, score_terms<M>(size), values.data);
      if (positions) positions.add(weights, &tile - tiles, key, num_keys);
    });
    const Rows staged_values = stage_values<M>(block, value_scales, width, values, count);
    for_tiles([&](Tile& tile, vf(*weights)[2], int num_keys) {
      weigh_keys<M>(p, tile, weights, int32_t(key), num_keys, value_scales);
      multiply<M, true>(tile.outputs, size, tile, staged_values, weights, ceil_div(num_keys, M::kDepth), next_keys);
    });
  }
  for (const Tile* tile = tiles; tile < end; ++tile) {
    store_outputs(*tile, size);
    for (int lane = 0; p.gate_size && lane < tile->count; ++lane) apply_gate(p, (tile->results[lane] - p.out) / size);
  }
}

}  // namespace
}  // namespace fi
