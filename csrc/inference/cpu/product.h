// GEMM and GEMV for any row count. The rows are normalised and encoded once; each thread then streams its panels.
//
// The rows are cut into bands that fit L2, a band into tiles that fit the registers, and long rows into slices. In
// BLIS's terms a band is MC, a slice is KC, a tile's height is MR and a panel's width is NR. While a band is multiplied
// by one slice of a panel, the next slice is prefetched, so memory and arithmetic overlap at every size.
#pragma once

#include "cpu/epilogue.h"
#include "cpu/moments.h"
#include "cpu/team.h"
#include "cpu/tile.h"

namespace fi {
namespace {

constexpr int64_t kBandBytes = 400 << 10;   // One slice of a band's activations.
constexpr int64_t kSliceBytes = 128 << 10;  // One slice of a panel.
constexpr int64_t kGroupPanels = 8;         // Panels whose partial sums wait for the next slice.
// With this many rows per thread, threads get separate bands and share no rows.
constexpr int64_t kMinRowsPerThread = 128;
// How far ahead a band prefetches if it reads each panel only once.
constexpr int64_t kStreamPrefetchBytes = 8192;
// Up to this many tiles each unpack nibbles themselves; more tiles share one widened copy.
constexpr int64_t kMaxUnpackingTiles = 4;

// The cache and register blocking of one GEMM.
struct Blocking {
  int64_t blocks;     // Blocks of kBlock inputs in a row.
  int64_t panels;     // Panels in the matrix.
  int64_t slice;      // Blocks in a slice.
  int64_t bands;      // Bands in the input.
  int64_t band_rows;  // Rows in a band.
  int64_t tiles;      // Tiles in a band.
  int height;         // Rows in a tile.
  bool widens;
};

// Returns the size of the fewest equal parts, each at most `limit`, that cover `total`.
inline int64_t even_part(int64_t total, int64_t limit) { return ceil_div(total, ceil_div(total, limit)); }

// Returns values[indices[i]] in the first n lanes, and zeros in the others.
__attribute__((noinline)) inline vf gather(const float* values, const int32_t* indices, int n) {
  vf found{};
  for (int i = 0; i < n; ++i) found[i] = values[indices[i]];
  return found;
}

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
  const bool unsliced = kWidens<F> ? !b.widens : rows <= kTileRows;
  b.slice = ceil_div(b.blocks, unsliced ? 1 : ceil_div(b.blocks * kBlockBytes<F> * (1 + b.widens), kSliceBytes));
  if (F::kGrouped) b.slice = std::min(b.blocks, group_bytes(b.slice));  // A slice starts on a line of scales.

  const int64_t max_band_rows = std::max<int64_t>(kTileRows, kBandBytes / (b.slice * sizeof(typename F::Block)));
  const int64_t min_bands = ceil_div(rows, max_band_rows);
  const bool per_thread_bands = rows >= kMinRowsPerThread * threads;
  b.band_rows = ceil_div(rows, per_thread_bands ? round_up(min_bands, threads) : min_bands);
  b.bands = ceil_div(rows, b.band_rows);

  b.height = tile_height(int(even_part(b.band_rows, kTileRows)));
  b.tiles = ceil_div(b.band_rows, b.height);
  return b;
}

template <class F>
class Gemm {
  using Block = typename F::Block;
  static constexpr int64_t kTileRows = kMaxTileRows<F>;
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
    const bool private_rows = streams();
    char* memory = static_cast<char*>(private_rows ? context.scratch_bytes(bytes) : context.shared_bytes(bytes));
    const Range my_items = context.share(blocking_.bands * blocking_.panels);
    const Range my_rows = private_rows ? Range{0, rows_} : context.share(rows_);
    if (!memory) return false;
    if (private_rows) prefetch(input(0), p_.inputs);
    if (p_.gain) prefetch(p_.gain, p_.inputs);
    if (p_.shift) prefetch(p_.shift, p_.inputs);
    prefetch(weights(my_items.begin % blocking_.panels, 0), kNearPrefetchBytes);
    a_ = reinterpret_cast<Block*>(memory);
    mean_terms_ = p_.mean ? reinterpret_cast<float*>(memory + encoded) : nullptr;
    for (int64_t row = my_rows.begin; row < my_rows.end; ++row) encode(row);
    if (!private_rows) context.barrier();

    // So few rows are memory-bound, and every thread gets the same bandwidth, so a static split is enough.
    if (private_rows) return stream(my_items), true;

    if (const size_t size = workspace_bytes(); size && !use_workspace(context.scratch_bytes(size))) return false;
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
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      Block* blocks = out + row * blocking_.blocks;
      encode_values(input(row), blocks, 1, blocks + blocking_.blocks);
    }
  }

  // Lays out the rows in this thread's own memory, for `multiply_alone`. `encoded`, if not null, has the rows of x from
  // `encode_rows`. Returns false if memory ran out.
  bool prepare_alone(Context& context, int64_t first_panel, const Block* encoded) {
    const size_t size = round_up(encoded_bytes(), 64);
    char* memory = static_cast<char*>(context.scratch_bytes(size + workspace_bytes()));
    if (!memory) return false;
    prefetch(weights(first_panel, 0), kNearPrefetchBytes);
    a_ = reinterpret_cast<Block*>(memory);
    use_workspace(memory + size);
    for (int64_t row = 0; row < rows_; ++row) encode(row, encoded);
    return true;
  }

  // Multiplies every row by `panels`. The weights that lie behind them are prefetched.
  void multiply_alone(Range panels) const {
    if (streams()) return stream(panels);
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

  bool streams() const { return rows_ <= 2; }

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

  Tile tile(int64_t band, int64_t index) const {
    const int64_t row = band * blocking_.band_rows + index * blocking_.height;
    const int count = int(std::min<int64_t>(blocking_.height, std::min(rows_, (band + 1) * blocking_.band_rows) - row));
    return {row, count, tile_height(count),
            a_ + (band * blocking_.tiles + index) * blocking_.height * blocking_.blocks};
  }

  int64_t source(int64_t row) const { return sources_ ? sources_[row] : row; }
  const float* input(int64_t row) const { return p_.x + source(row) * p_.inputs; }

  const char* weights(int64_t panel, int64_t block) const {
    return static_cast<const char*>(p_.weight) + panel * panel_bytes<F>(blocking_.blocks) + block * kBlockBytes<F>;
  }

  // Puts a row into its tile, by a copy from `encoded` if that is given.
  void encode(int64_t row, const Block* encoded = nullptr) const {
    const Tile row_tile = tile(row / blocking_.band_rows, row % blocking_.band_rows / blocking_.height);
    const int64_t blocks = blocking_.blocks, index = row - row_tile.row;
    Block* out = row_tile.a + index;
    if (encoded) {
      const Block* from = encoded + source(row) * blocks;
      for (int64_t block = 0; block < blocks; ++block) out[block * row_tile.height] = from[block];
    } else {
      const Block* upcoming = row_tile.a + (blocking_.height + index) * blocks;
      const float mean_term = encode_values(input(row), out, row_tile.height, upcoming);
      if (mean_terms_) mean_terms_[row] = mean_term;
    }
    if (index == row_tile.count - 1 && row_tile.count < row_tile.height)
      for (int64_t block = 0; block < blocks; ++block)
        std::fill_n(out + block * row_tile.height + 1, row_tile.height - row_tile.count, Block{});
  }

  // Normalises and encodes `x` into blocks that are `stride` apart, and prefetches as many from `upcoming`. Returns
  // x . mean.
  float encode_values(const float* x, Block* out, int stride, const Block* upcoming) const {
    const LinearParams p = p_;  // A local copy, so that the compiler knows that the stores below do not alias it.
    const Moments norm = p.norm ? moments(x, p.inputs, p.norm == kLayerNorm, p.epsilon) : Moments{0, 1};
    vf mean_term{};
    const auto read = [&](int64_t i, int n) __attribute__((always_inline)) {
      __builtin_prefetch(x + p.inputs + i, 0, 2);
      const auto in_order = [&](const float* values) __attribute__((always_inline)) {
        if (!F::kReorders || !p.order) return load(values + i, n);
        return gather(values, p.order + i, n);
      };
      vf v = in_order(x);
      if (p.norm) v = (v - norm.mean) * norm.scale;
      if (p.gain) v *= in_order(p.gain);
      if (p.shift) v += in_order(p.shift);
      if (p.mean) mean_term += v * load(p.mean + i, n);
      if (p.columns) v *= load(p.columns + i, n);
      return pin(v), v;  // Not fused with the rotation, so that every format gets the same codes.
    };
    for (int64_t block = 0; block < blocking_.blocks; block += kLanes) {
      const int count = int(std::min<int64_t>(kLanes, blocking_.blocks - block));
      FloatBlock values[kLanes];
      for (int b = 0; b < count; ++b) {  // Rotating each block as it is read overlaps with the wait for memory.
        const int64_t start = (block + b) * kBlock;
        prefetch(reinterpret_cast<const char*>(upcoming + block + b), sizeof(Block));
        FloatBlock v;
        if (start + kBlock <= p.inputs) {
          FI_UNROLL for (int i = 0; i < kBlockVectors; ++i) v[i] = read(start + i * kLanes, kLanes);
        } else {
          FI_UNROLL for (vf& value : values[b]) value = vf{};
          for_vectors(p.inputs - start, [&](int64_t i, int n) {
            store(reinterpret_cast<float*>(values[b]) + i, read(start + i, n), n);
          });
          FI_UNROLL for (int i = 0; i < kBlockVectors; ++i) v[i] = values[b][i];
        }
        F::rotate(v);
        FI_UNROLL for (int i = 0; i < kBlockVectors; ++i) values[b][i] = v[i];
      }
      F::encode(values, count, out + block * stride, stride);
    }
    return reduce_add(mean_term);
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
    const bool one_pass = blocking_.tiles == 1 && pass_vectors<F, kTileRows>() * kLanes == kPanel && F::kPlanes == 1;
    alignas(64) float tile_sums[kTileRows * kPanel];
    for (int64_t block = 0; block < blocking_.blocks; block += blocking_.slice) {
      const int64_t count = std::min(blocking_.slice, blocking_.blocks - block);
      const bool last = block + count == blocking_.blocks;
      for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
        const char* next = one_pass                 ? weights(panel, block) + kStreamPrefetchBytes
                           : panel + 1 < panels.end ? weights(panel + 1, block)
                           : last                   ? weights(next_panel, 0)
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
          if (t.count <= 0) break;
          const WeightPrefetch ahead{next, int(std::min<int64_t>(lines_per_tile, lines_left))};
          next += count * F::kPlanes * kBlockBytes<F> / round_lines * ahead.count;
          lines_left -= ahead.count;
          float* c = partial ? partial + ((panel - panels.begin) * blocking_.tiles + index) * blocking_.height * kPanel
                             : tile_sums;
          if (last) prefetch_epilogue(p_, t.row, t.count, panel);
          kernel_of(t.height)(t.a + block * t.height, w, count, c, block > 0, ahead, 0);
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
