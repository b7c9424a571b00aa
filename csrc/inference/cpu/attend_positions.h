// Disentangled attention's two extra terms, for one job of prefill attention. Both are matrix products on the tiles'
// micro-kernel, of only the positions that the job needs, and both are laid out so that no lane has to gather.
#pragma once

#include <utility>

#include "cpu/attend_products.h"

namespace fi {
namespace {

// Shifts each lane along the array by its own index: afterwards v[s][lane] is the former v[s + lane][lane]. Of `count`
// vectors, the first count - kLanes + 1 are valid.
template <int D = 1>
FI_INLINE void skew(vf* v, int count) {
  for (int s = 0; s < count - D; ++s) v[s] = pick_lanes<D>(v[s], v[s + D]);
  if constexpr (2 * D < kLanes) skew<2 * D>(v, count - D);
}

// The job's lanes are one head of successive tokens. An offset is a query's slot less a key's.
template <class M>
class PositionScores {
 public:
  // The job has `tiles` tiles, whose first query is in `first_slot`, and sees no key outside `keys`.
  PositionScores(const AttentionParams& p, int64_t width, int64_t first_slot, int64_t tiles, Range keys)
      : p_(p), width_(width), first_slot_(first_slot), tiles_(tiles), keys_(keys) {
    if (!p.buckets || keys.begin >= keys.end) return;
    const Range buckets = buckets_of(first_slot, tiles * kQueries);
    first_bucket_ = buckets.begin, buckets_ = buckets.end - buckets.begin;
    offset_tiles_ = tiles + ceil_div(keys.end - keys.begin - 1, kQueries);
  }

  explicit operator bool() const { return buckets_ > 0; }

  // The floats of memory that `begin` needs.
  int64_t size() const {
    if (!*this) return 0;
    return offset_tiles_ * (kTileFloats + width_ * kQueries) + tiles_ * buckets_ * kQueries + kKeys * key_stride() +
           buckets_ * (width_ + 1);
  }

  // Multiplies the tiles' queries by the position keys, and loads the position queries of each offset as further tiles.
  void begin(float* memory, const Tile* tiles, int64_t head) {
    const auto take = [&](int64_t floats) { return std::exchange(memory, memory + floats); };
    const auto positions = [&](int64_t part) {
      return Slots<float>{p_.positions + (part * p_.heads + head) * p_.bucket_count * p_.head_size, p_.head_size};
    };
    position_queries_ = reinterpret_cast<Tile*>(take(offset_tiles_ * kTileFloats));
    for (int64_t index = 0; index < offset_tiles_; ++index) {
      Tile& tile = position_queries_[index];
      for (int lane = 0; lane < kQueries; ++lane)
        tile.inputs[lane] = positions(1)[bucket(first_slot_ - (keys_.end - 1) + index * kQueries + lane)];
      tile.width = width_, tile.vectors = 2;
      tile.queries = reinterpret_cast<vf(*)[2]>(take(width_ * kQueries));
      load_queries<M>(tile, p_.head_size, p_.scale * kLog2E);
    }
    by_bucket_ = reinterpret_cast<vf(*)[2]>(take(tiles_ * buckets_ * kQueries));
    by_key_ = take(kKeys * key_stride());
    const Rows position_keys =
        stage_keys<M>(memory, memory + buckets_ * width_, width_, positions(0).from(first_bucket_), int(buckets_));
    for (int64_t index = 0; index < tiles_; ++index) {
      const Range needed = buckets_of(first_slot_ + index * kQueries, kQueries);
      const int64_t skipped = needed.begin - first_bucket_;
      score(by_bucket_ + index * buckets_ + skipped, needed.end - needed.begin, tiles[index],
            position_keys.from(skipped));
    }
  }

  // Multiplies a block of keys, from slot `start` on, by the position queries. Each key's products are stored shifted,
  // so that they line up with the job's queries.
  void begin_block(Rows block, int64_t start, int count) {
    for (int64_t index = 0; index < offset_tiles_; ++index) {
      // With key j, this tile's first lane belongs to the job's query j - base.
      const int64_t base = keys_.end - 1 - index * kQueries - start;
      const int64_t first = std::max<int64_t>(base - kQueries + 1, 0);
      const int64_t end = std::min<int64_t>(base + tiles_ * kQueries, count);
      if (first >= end) continue;
      vf products[kKeys][2];
      score(products + first, end - first, position_queries_[index], block.from(first));
      for (int64_t j = first; j < end; ++j)
        for (int v = 0; v < 2; ++v) store(of_key(j) + j - base + v * kLanes, products[j][v]);
    }
  }

  // Adds both terms to one tile's base-2 scores for the current block.
  void add(vf (*scores)[2], int64_t index, int vectors, int64_t start, int count) const {
    for (int v = 0; v < vectors; ++v) {
      const int64_t query = index * kQueries + v * kLanes, lowest_offset = first_slot_ + query - (start + count - 1);
      vf by_offset[kKeys + kLanes];
      for (int s = 0; s < count + kLanes - 1; ++s)
        by_offset[s] = by_bucket_[index * buckets_ + bucket(lowest_offset + s) - first_bucket_][v];
      skew(by_offset, count + kLanes - 1);
      for (int j = 0; j < count; ++j) scores[j][v] += by_offset[count - 1 - j] + load(of_key(j) + query);
    }
  }

 private:
  static constexpr int64_t kTileFloats = sizeof(Tile) / sizeof(float);

  int64_t bucket(int64_t offset) const { return bucket_of(p_, int(-offset)); }
  Range buckets_of(int64_t slot, int64_t queries) const {
    return {bucket(slot - (keys_.end - 1)), bucket(slot + queries - 1 - keys_.begin) + 1};
  }

  // A key's row has room for one tile on each side, where the shifted stores overhang.
  int64_t key_stride() const { return (tiles_ + 2) * kQueries; }
  float* of_key(int64_t j) const { return by_key_ + j * key_stride() + kQueries; }

  void score(vf (*out)[2], int64_t count, const Tile& tile, Rows rows) const {
    multiply<M, false>(out, count, tile, rows, tile.queries, score_terms<M>(p_.head_size));
  }

  const AttentionParams& p_;
  const int64_t width_, first_slot_, tiles_;
  const Range keys_;
  int64_t first_bucket_ = 0, buckets_ = 0, offset_tiles_ = 0;
  Tile* position_queries_ = nullptr;  // [offset_tiles_]: a lane for each offset, from the job's lowest on.
  vf (*by_bucket_)[2] = nullptr;      // [tiles_][buckets_]: the queries times the position keys.
  float* by_key_ = nullptr;           // [kKeys][key_stride()]: the block's keys times the position queries.
};

}  // namespace
}  // namespace fi
