// GEMM and GEMV for any row count. The rows are normalised and encoded once; each thread then streams its panels.
//
// The rows are cut into bands that fit L2, a band into tiles that fit the registers, and long rows into slices. In
// BLIS's terms a band is MC, a slice is KC, a tile's height is MR and a panel's width is NR. While a band is multiplied
// by one slice of a panel, the next slice is prefetched, so memory and arithmetic overlap at every size.
#pragma once

#include "cpu/epilogue.h"
#include "cpu/prologue.h"
#include "cpu/team.h"
#include "cpu/tile.h"

namespace fi {
namespace {

constexpr int64_t kBandBytes = 400 << 10;   // One slice of a band's activations.
constexpr int64_t kSliceBytes = 128 << 10;  // One slice of a panel.
constexpr int64_t kGroupPanels = 8;         // Panels whose partial sums wait for the next slice.
// With this many rows per thread, threads get separate bands and share no rows.
constexpr int64_t kMinRowsPerThread = 128;
// A product of fewer multiply-adds for each thread is over before threads could gain by taking each other's work.
constexpr int64_t kMinStolenWork = 1 << 23;
// Up to this many tiles each unpack nibbles themselves; more tiles share one widened copy.
constexpr int64_t kMaxUnpackingTiles = 4;

// The cache and register blocking of one GEMM.
struct Blocking {
  int64_t blocks;      // Blocks of kBlock inputs in a row.
  int64_t panels;      // Panels in the matrix.
  int64_t slice;       // Blocks in a slice.
  int64_t bands;       // Bands in the input.
  int64_t band_rows;   // Rows in a band.
  int64_t tiles;       // Tiles in a band.
  int height;          // Rows in the tallest tile.
  int64_t tall_tiles;  // Tiles of that height in a band. The others have one row fewer.
  bool widens, per_thread_bands;
};

template <class F>
constexpr bool kWidens = !std::is_void_v<typename F::Wide>;

template <class F>
Blocking choose_blocking(const LinearParams& p, int64_t rows, int threads) {
  constexpr int64_t kTileRows = kMaxTileRows<F>;
  Blocking b;
  b.blocks = ceil_div(p.inputs, kBlock);
  b.panels = ceil_div(p.outputs, p.gated ? kPanel / 2 : kPanel);

  // One tile reads each weight once, so slicing would gain nothing.
  b.widens = kWidens<F> && rows > kMaxUnpackingTiles * kTileRows;
  const bool one_tile = rows <= std::max<int64_t>(kTileRows, kMaxStreamRows<F>);
  const bool unsliced = kWidens<F> ? !b.widens : one_tile;
  b.slice = ceil_div(b.blocks, unsliced ? 1 : ceil_div(b.blocks * kBlockBytes<F> * (1 + b.widens), kSliceBytes));
  if (F::kGrouped) b.slice = std::min(b.blocks, group_bytes(b.slice));  // A slice starts on a line of scales.

  const int64_t max_band_rows = std::max<int64_t>(kTileRows, kBandBytes / (b.slice * sizeof(typename F::Block)));
  const int64_t min_bands = ceil_div(rows, max_band_rows);
  b.per_thread_bands = rows >= kMinRowsPerThread * threads;
  b.band_rows = ceil_div(rows, b.per_thread_bands ? round_up(min_bands, threads) : min_bands);
  b.bands = ceil_div(rows, b.band_rows);

  b.height = tile_height<F>(int(one_tile ? b.band_rows : even_part(b.band_rows, kTileRows)));
  b.tiles = ceil_div(b.band_rows, b.height);
  // A last tile of only a few rows would wait for its own sums, so the tiles share the shortfall if they can.
  const bool can_shorten = b.height > 1 && tile_height<F>(b.height - 1) == b.height - 1;
  b.tall_tiles = can_shorten ? b.band_rows - b.tiles * (b.height - 1) : b.tiles;
  return b;
}

template <class F>
class Gemm {
  using Block = typename F::Block;
  static constexpr int kTallestTile = std::max(kMaxTileRows<F>, kMaxStreamRows<F>);
  template <class>
  friend class Gemm;

 public:
  // `sources`, if not null, has the row of x for each row of the result.
  Gemm(const LinearParams& p, int64_t rows, int threads, const int32_t* sources = nullptr)
      : p_(p), rows_(rows), blocking_(choose_blocking<F>(p, rows, threads)), sources_(sources) {}

  // Multiplies with the whole team. Returns false if memory ran out.
  bool run(Context& context) {
    const size_t encoded = encoded_bytes(), bytes = encoded + rows_ * sizeof(float);
    // For a row or two, every thread encodes its own copy: that is quicker than two barriers.
    char* memory = static_cast<char*>(is_gemv() ? context.scratch_bytes(bytes) : context.shared_bytes(bytes));
    if (!memory) return false;
    a_ = reinterpret_cast<Block*>(memory);
    mean_terms_ = p_.mean ? reinterpret_cast<float*>(memory + encoded) : nullptr;

    const Range my_items = context.share(blocking_.bands * blocking_.panels);
    for (const float* values : {p_.gain, p_.shift, p_.columns})
      if (values) prefetch(values, p_.inputs);
    prefetch(weights(my_items.begin % blocking_.panels, 0), kStreamPrefetchBytes);
    if (is_gemv()) encode_tiles({0, all_tiles()}, {0, blocking_.blocks});
    else encode_share(context, my_items.begin / blocking_.panels);

    // So few rows are memory-bound, and every thread gets the same bandwidth, so a static split is enough.
    if (is_gemv()) return stream(my_items), true;

    if (const size_t size = workspace_bytes(); size && !use_workspace(context.scratch_bytes(size))) return false;
    if (blocking_.bands == 1 && rows_ * p_.inputs * p_.outputs < kMinStolenWork * context.threads)
      return multiply_alone(my_items), true;
    for (Range items;
         items = context.claim(blocking_.bands * blocking_.panels, kGroupPanels), items.begin < items.end;) {
      for (int64_t item = items.begin, count; item < items.end; item += count) {
        const int64_t panel = item % blocking_.panels;
        count = std::min(blocking_.panels - panel, items.end - item);
        multiply(item / blocking_.panels, {panel, panel + count}, (panel + count) % blocking_.panels);
      }
    }
    return true;
  }

  // Encodes the rows of x one after another into `out`, for `prepare_alone` to copy.
  void encode_rows(Range rows, Block* out) const {
    for (int64_t row = rows.begin; row < rows.end; ++row)
      encode({row, 1, 1, out + row * blocking_.blocks}, {0, blocking_.blocks});
  }

  // Lays out the rows in this thread's own memory, for `multiply_alone`. `encoded`, if not null, has the rows of x from
  // `encode_rows`. Returns false if memory ran out.
  bool prepare_alone(Context& context, int64_t first_panel, const Block* encoded) {
    const size_t size = round_up(encoded_bytes(), 64);
    char* memory = static_cast<char*>(context.scratch_bytes(size + workspace_bytes()));
    if (!memory) return false;
    prefetch(weights(first_panel, 0), kStreamPrefetchBytes);
    a_ = reinterpret_cast<Block*>(memory);
    use_workspace(memory + size);
    if (!encoded) return encode_tiles({0, all_tiles()}, {0, blocking_.blocks}), true;
    for (int64_t index = 0; index < all_tiles(); ++index) {
      const Tile t = tile(index);
      for (int r = 0; r < t.height; ++r) {
        const Block* from = r < t.count ? encoded + source(t.row + r) * blocking_.blocks : nullptr;
        for (int64_t block = 0; block < blocking_.blocks; ++block)
          t.a[block * t.height + r] = from ? from[block] : Block{};
      }
    }
    return true;
  }

  // Multiplies every row by `panels`. The weights that lie behind them are prefetched.
  void multiply_alone(Range panels) const {
    if (is_gemv()) return stream(panels);
    for (int64_t band = 0; band < blocking_.bands; ++band)
      for (int64_t begin = panels.begin, end; begin < panels.end; begin = end) {
        end = std::min(begin + kGroupPanels, panels.end);
        multiply(band, {begin, end}, end == panels.end && band + 1 < blocking_.bands ? panels.begin : end);
      }
  }

  // GEMV on `panels`. This and the next two methods are only for one or two rows that are already encoded.
  void stream(Range panels) const { rows_ == 1 ? stream<1>(panels) : stream<2>(panels); }

  template <class Other>
  void use_rows_of(const Gemm<Other>& other) { a_ = other.a_, mean_terms_ = other.mean_terms_; }

  // Returns the Euclidean norm of a row in its quantized form.
  float encoded_norm(int64_t row) const {
    float squares = 0;
    for (const Block* block = a_ + row; block < a_ + blocking_.blocks * rows_; block += rows_) {
      int32_t sum = 0;
      const int8_t* codes = reinterpret_cast<const int8_t*>(block);
      for (int i = 0; i < kBlock; ++i) sum += codes[i] * codes[i];
      squares += sum * block->scale * block->scale;
    }
    return std::sqrt(squares);
  }

 private:
  struct Tile {
    int64_t row;
    int count, height;  // The number of real rows, and the number with zero padding.
    Block* a;
  };

  bool is_gemv() const { return rows_ <= 2; }

  size_t encoded_bytes() const {
    return blocking_.bands * blocking_.tiles * blocking_.height * blocking_.blocks * sizeof(Block);
  }

  // A thread's workspace has the sums that wait for the next slice, and then a widened slice of a panel.
  int64_t partial_sums() const {
    return blocking_.slice < blocking_.blocks ? kGroupPanels * blocking_.tiles * blocking_.height * kPanel : 0;
  }
  size_t workspace_bytes() const {
    return partial_sums() * sizeof(float) + (blocking_.widens ? panel_bytes<F>(blocking_.slice) * 2 / F::kPlanes : 0);
  }
  bool use_workspace(void* memory) {
    if (!memory) return false;
    partial_ = partial_sums() ? static_cast<float*>(memory) : nullptr;
    widened_ = static_cast<char*>(memory) + partial_sums() * sizeof(float);
    return true;
  }

  int64_t all_tiles() const { return blocking_.bands * blocking_.tiles; }

  // The last tiles of the last band may be empty.
  Tile tile(int64_t band, int64_t index) const {
    const auto start = [&](int64_t i) { return i * (blocking_.height - 1) + std::min(i, blocking_.tall_tiles); };
    const int64_t first = band * blocking_.band_rows, row = first + start(index);
    const int64_t end = std::min(rows_, first + std::min(start(index + 1), blocking_.band_rows));
    const int count = int(std::max<int64_t>(end - row, 0));
    return {row, count, tile_height<F>(count),
            a_ + (band * blocking_.tiles + index) * blocking_.height * blocking_.blocks};
  }
  Tile tile(int64_t index) const { return tile(index / blocking_.tiles, index % blocking_.tiles); }

  int64_t source(int64_t row) const { return sources_ ? sources_[row] : row; }
  const float* input(int64_t row) const { return p_.x + source(row) * p_.inputs; }

  const char* weights(int64_t panel, int64_t block) const {
    return static_cast<const char*>(p_.weight) + panel * panel_bytes<F>(blocking_.blocks) + block * kBlockBytes<F>;
  }

  // Encodes this thread's part of the rows, waits for the others' parts, and fetches the band that it multiplies first.
  void encode_share(Context& context, int64_t first_band) const {
    const int64_t blocks = blocking_.blocks;
    // The kernel before this one has probably split x by its columns too, so they are still in this core's cache.
    const bool has_columns = !blocking_.per_thread_bands && !p_.norm && blocks >= context.threads;
    if (!p_.mean && (has_columns || all_tiles() < context.threads))
      encode_tiles({0, all_tiles()}, context.share(blocks));
    else encode_tiles(context.share(all_tiles()), {0, blocks});
    context.barrier();
    const int64_t band_bytes = encoded_bytes() / blocking_.bands;
    if (!blocking_.per_thread_bands && band_bytes <= kBandBytes)
      prefetch(reinterpret_cast<const char*>(a_) + first_band * band_bytes, band_bytes);
  }

  void encode_tiles(Range tiles, Range blocks) const {
    if (tiles.begin == tiles.end || blocks.begin == blocks.end) return;
    const Tile t = tile(tiles.begin);
    const int64_t inputs = std::min(blocks.end * kBlock, p_.inputs) - blocks.begin * kBlock;
    for (int r = 0; r < t.count; ++r) prefetch(input(t.row + r) + blocks.begin * kBlock, inputs);
    for (int64_t index = tiles.begin; index < tiles.end; ++index) encode(tile(index), blocks);
  }

  // Normalises and encodes some blocks of a tile's rows, and prefetches the same ones of the next tile.
  void encode(Tile t, Range blocks) const {
    const LinearParams p = p_;  // A local copy, so that the compiler knows that the stores below do not alias it.
    InputRow rows[kTallestTile];
    for (int r = 0; r < t.count; ++r) {
      const float* x = input(t.row + r);
      rows[r] = {vf{}, x, p.norm ? moments(x, p.inputs, p.norm == kLayerNorm, p.epsilon) : Moments{0, 1}};
    }
    Block* out = t.a + blocks.begin * t.height;
    FloatBlock pending[kLanes];
    int count = 0;
    for (int64_t start = blocks.begin * kBlock; start < blocks.end * kBlock; start += kBlock) {
      for (int r = 0; r < t.height; ++r) {
        prefetch_for_writing(out + count, 1);
        if (r < t.count) prefetch(rows[r].x + t.count * p.inputs + start, kBlock);
        if (r >= t.count) std::fill_n(pending[count], kBlockVectors, vf{});
        else if (start + kBlock <= p.inputs) read_block<F, true>(p, rows[r], start, pending[count]);
        else read_last_block<F>(p_, rows[r], start, pending[count]);
        if (++count < kLanes) continue;
        F::encode(pending, kLanes, out);
        out += kLanes, count = 0;
      }
    }
    if (count) F::encode(pending, count, out);
    for (int r = 0; mean_terms_ && r < t.count; ++r) mean_terms_[t.row + r] = reduce_add(rows[r].mean_sums);
  }

  // Cuts the panels into S runs and reads them side by side. The remainder is read in fewer runs.
  template <int R, int S = kStreams<F, R>>
  void stream(Range panels) const {
    const int64_t run_length = (panels.end - panels.begin) / S;
    alignas(64) float c[S][R * kPanel];
    for (int64_t panel = panels.begin; panel < panels.begin + run_length; ++panel) {
      for (int s = 0; s < S; ++s) prefetch_epilogue(p_, 0, R, panel + s * run_length);
      multiply_tile<F, R, S>(a_, weights(panel, 0), blocking_.blocks, c[0], false, {},
                             run_length * panel_bytes<F>(blocking_.blocks));
      for (int s = 0; s < S; ++s) select_epilogue(p_)(p_, c[s], 0, R, panel + s * run_length, mean_terms_);
    }
    if constexpr (S > 1) stream<R, S / 2>({panels.begin + S * run_length, panels.end});
  }

  // `next_panel` is the one that this thread will probably read afterwards.
  void multiply(int64_t band, Range panels, int64_t next_panel) const {
    float* const partial = partial_;
    const auto epilogue = select_epilogue(p_);
    // Cache lines to prefetch in a round.
    const int round_lines = kRoundBytes<F> / 64 * F::kPlanes / (1 + blocking_.widens);
    const int lines_per_tile = int(ceil_div(round_lines, blocking_.tiles));
    const bool streams = rows_ <= kMaxStreamRows<F>;
    alignas(64) float tile_sums[kTallestTile * kPanel];
    for (int64_t block = 0; block < blocking_.blocks; block += blocking_.slice) {
      const int64_t count = std::min(blocking_.slice, blocking_.blocks - block);
      const bool last = block + count == blocking_.blocks;
      const int64_t line_step = count * F::kPlanes * kBlockBytes<F> / round_lines;
      for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
        const char* next = panel + 1 < panels.end ? weights(panel + 1, block)
                           : last                 ? weights(next_panel, 0)
                                                  : weights(panels.begin, block + count);
        const char* w = weights(panel, block);
        auto kernel_of = tile_kernel<F>;
        if constexpr (kWidens<F>) {
          if (blocking_.widens) {
            F::widen(weights(panel, 0), blocking_.blocks, block, count, widened_);
            w = widened_, kernel_of = tile_kernel<typename F::Wide>;
          }
        }
        for (int64_t index = 0, lines_left = round_lines; index < blocking_.tiles; ++index) {
          const Tile t = tile(band, index);
          if (t.count == 0) break;
          const WeightPrefetch ahead{next, int(std::min<int64_t>(lines_per_tile, lines_left))};
          next += line_step * ahead.count;
          lines_left -= ahead.count;
          float* c = partial ? partial + ((panel - panels.begin) * blocking_.tiles + index) * blocking_.height * kPanel
                             : tile_sums;
          if (last) prefetch_epilogue(p_, t.row, t.count, panel);
          kernel_of(t.height)(t.a + block * t.height, w, count, c, block > 0, streams ? WeightPrefetch{} : ahead, 0);
          if (last) epilogue(p_, c, t.row, t.count, panel, mean_terms_);
        }
      }
    }
  }

  const LinearParams& p_;
  const int64_t rows_;
  const Blocking blocking_;
  const int32_t* sources_;
  Block* a_ = nullptr;
  float* mean_terms_ = nullptr;
  float* partial_ = nullptr;
  char* widened_ = nullptr;
};

// F may round the activations, and `Exact` does not. The row count must not affect the choice, or a row's result would
// depend on the rest of the batch.
template <class F, class Exact = F>
void linear(const LinearParams& p, Context& context) {
  const int64_t rows = p.step ? p.step->count : p.rows;
  if (rows == 0) return;
  if (p.exact) Gemm<Exact>(p, rows, context.threads).run(context);
  else Gemm<F>(p, rows, context.threads).run(context);
}

}  // namespace
}  // namespace fi
