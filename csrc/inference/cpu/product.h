// A matrix product at any row count. The rows are normalised and encoded once; each thread then streams its panels.
//
// Rows are cut into bands that fit L2, a band into tiles that fit the registers, and long rows into slices. While a
// band meets one slice of a panel, the next slice is prefetched, so memory and arithmetic overlap at every size.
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
constexpr int64_t kOwnRows = 128;           // With this many each, threads get bands of their own and share no rows.
constexpr int64_t kStreamAhead = 4096;      // How far a band prefetches if it reads each panel only once.
constexpr int64_t kUnpackingTiles = 4;      // So many tiles unpack nibbles each for itself; more share a widened copy.

// How a product is cut up. Each member counts things, or gives the size of one.
struct Blocking {
  int64_t blocks;     // Of kBlock inputs, in a row.
  int64_t panels;     // In the matrix.
  int64_t slice;      // Blocks in a slice.
  int64_t bands;      // Of rows.
  int64_t band_rows;  // Rows in a band.
  int64_t tiles;      // In a band.
  int height;         // Rows in a tile.
  bool widens;
};

// The size of the equal parts, of at most `limit`, that cover `total`.
inline int64_t even_part(int64_t total, int64_t limit) { return ceil_div(total, ceil_div(total, limit)); }

template <class F>
constexpr bool kWidens = !std::is_void_v<typename F::Wide>;

template <class F>
Blocking choose_blocking(const LinearParams& p, int64_t rows, int threads) {
  constexpr int64_t kTileRows = kTallestTile<F>;
  Blocking b;
  b.blocks = ceil_div(p.inputs, kBlock);
  b.panels = ceil_div(p.outputs, p.gated ? kPanel / 2 : kPanel);

  // One tile reads each weight once, so slicing would gain nothing.
  b.widens = kWidens<F> && rows > kUnpackingTiles * kTileRows;
  const bool whole = kWidens<F> ? !b.widens : rows <= kTileRows;
  b.slice = ceil_div(b.blocks, whole ? 1 : ceil_div(b.blocks * kBlockBytes<F> * (1 + b.widens), kSliceBytes));
  if (F::kGrouped) b.slice = std::min(b.blocks, group_bytes(b.slice));  // It begins with a line of scales.

  const int64_t fitting_rows = std::max<int64_t>(kTileRows, kBandBytes / (b.slice * sizeof(typename F::Block)));
  const int64_t fewest_bands = ceil_div(rows, fitting_rows);
  const bool own_bands = rows >= kOwnRows * threads;
  b.band_rows = ceil_div(rows, own_bands ? round_up(fewest_bands, threads) : fewest_bands);
  b.bands = ceil_div(rows, b.band_rows);

  b.height = tile_height(int(even_part(b.band_rows, kTileRows)));
  b.tiles = ceil_div(b.band_rows, b.height);
  return b;
}

template <class F>
class Product {
  using Block = typename F::Block;
  static constexpr int64_t kTileRows = kTallestTile<F>;
  template <class>
  friend class Product;

 public:
  // `sources`, if given, has the row of x for each row of the result.
  Product(const LinearParams& p, int64_t rows, int threads, const int32_t* sources = nullptr)
      : p_(p), rows_(rows), cut_(choose_blocking<F>(p, rows, threads)), sources_(sources) {}

  // For a row or two, every thread encodes its own copy: that is quicker than two barriers.
  bool shares_rows() const { return rows_ > 2; }

  // Returns false if memory ran out.
  bool run(Context& context) {
    const size_t encoded = cut_.bands * cut_.tiles * cut_.height * cut_.blocks * sizeof(Block);
    const size_t bytes = encoded + rows_ * sizeof(float);
    const bool alone = !shares_rows();
    char* memory = static_cast<char*>(alone ? context.scratch_bytes(bytes) : context.shared_bytes(bytes));
    const Range mine = context.share(cut_.bands * cut_.panels);
    const Range own_rows = alone ? Range{0, rows_} : context.share(rows_);
    if (!memory) return false;
    if (alone) prefetch(input(0), p_.inputs);
    if (p_.gain) prefetch(p_.gain, p_.inputs);
    if (p_.shift) prefetch(p_.shift, p_.inputs);
    prefetch(weights(mine.begin % cut_.panels, 0), kNearAhead);
    a_ = reinterpret_cast<Block*>(memory);
    mean_terms_ = p_.mean ? reinterpret_cast<float*>(memory + encoded) : nullptr;
    for (int64_t row = own_rows.begin; row < own_rows.end; ++row) encode(row);
    if (!alone) context.barrier();

    // Memory sets the pace for so few rows, and it is the same for every thread.
    if (alone) return stream(mine), true;

    const int64_t sums = cut_.slice < cut_.blocks ? kGroupPanels * cut_.tiles * cut_.height * kPanel : 0;
    const int64_t widened = cut_.widens ? panel_bytes<F>(cut_.slice) * 2 / F::kPlanes : 0;
    float* own = sums || widened ? context.scratch<float>(sums + widened / sizeof(float)) : nullptr;
    if ((sums || widened) && !own) return false;
    float* partial = sums ? own : nullptr;
    widened_ = reinterpret_cast<char*>(own + sums);
    for (Range items; items = context.claim(cut_.bands * cut_.panels, kGroupPanels), items.begin < items.end;) {
      for (int64_t item = items.begin, count; item < items.end; item += count) {
        const int64_t panel = item % cut_.panels;
        count = std::min(cut_.panels - panel, items.end - item);
        multiply(item / cut_.panels, {panel, panel + count}, partial);
      }
    }
    return true;
  }

  // The rest are for a row or two, once they have been encoded.
  void stream(Range panels) const { rows_ == 1 ? stream<1>(panels) : stream<2>(panels); }

  template <class Other>
  void use_rows_of(const Product<Other>& other) { a_ = other.a_, mean_terms_ = other.mean_terms_; }

  // The Euclidean norm of a row in its quantized form.
  float encoded_norm(int64_t row) const {
    float squares = 0;
    for (const Block* block = a_ + row; block < a_ + cut_.blocks * rows_; block += rows_) {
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
    int count, height;  // Its rows, and those with the zero rows that pad it.
    Block* a;
  };

  Tile tile(int64_t band, int64_t index) const {
    const int64_t row = band * cut_.band_rows + index * cut_.height;
    const int count = int(std::min<int64_t>(cut_.height, std::min(rows_, (band + 1) * cut_.band_rows) - row));
    return {row, count, tile_height(count), a_ + (band * cut_.tiles + index) * cut_.height * cut_.blocks};
  }

  const float* input(int64_t row) const { return p_.x + (sources_ ? sources_[row] : row) * p_.inputs; }

  const char* weights(int64_t panel, int64_t block) const {
    return static_cast<const char*>(p_.weight) + panel * panel_bytes<F>(cut_.blocks) + block * kBlockBytes<F>;
  }

  void encode(int64_t row) const {
    const LinearParams p = p_;  // A copy, which the stores below cannot be thought to change.
    const Tile home = tile(row / cut_.band_rows, row % cut_.band_rows / cut_.height);
    const float* x = input(row);
    const Moments norm = p.norm ? moments(x, p.inputs, p.norm == kLayerNorm, p.epsilon) : Moments{0, 1};
    vf mean_term{};
    Block* out = home.a + (row - home.row);
    const char* coming = reinterpret_cast<const char*>(home.a + (cut_.height + row - home.row) * cut_.blocks);
    const auto read = [&](int64_t i, int n) __attribute__((always_inline)) {
      __builtin_prefetch(x + p.inputs + i, 0, 2);
      vf v = load(x + i, n);
      if (p.norm) v = (v - norm.mean) * norm.scale;
      if (p.gain) v *= load(p.gain + i, n);
      if (p.shift) v += load(p.shift + i, n);
      if (p.mean) mean_term += v * load(p.mean + i, n);
      if (p.columns) v *= load(p.columns + i, n);
      return pin(v), v;  // Not fused with the rotation, so that every format gets the same codes.
    };
    for (int64_t block = 0; block < cut_.blocks; block += kLanes) {
      const int count = int(std::min<int64_t>(kLanes, cut_.blocks - block));
      FloatBlock values[kLanes];
      for (int b = 0; b < count; ++b) {  // Each is rotated as it is read, which overlaps with the wait for memory.
        const int64_t start = (block + b) * kBlock;
        prefetch(coming + (block + b) * sizeof(Block), sizeof(Block));
        FloatBlock v;
        if (start + kBlock <= p.inputs) {
          FI_UNROLL for (int i = 0; i < kBlockVectors; ++i) v[i] = read(start + i * kLanes, kLanes);
        } else {
          FI_UNROLL for (vf& each : values[b]) each = vf{};
          for_vectors(p.inputs - start, [&](int64_t i, int n) {
            store(reinterpret_cast<float*>(values[b]) + i, read(start + i, n), n);
          });
          FI_UNROLL for (int i = 0; i < kBlockVectors; ++i) v[i] = values[b][i];
        }
        F::rotate(v);
        FI_UNROLL for (int i = 0; i < kBlockVectors; ++i) values[b][i] = v[i];
      }
      F::encode(values, count, out + block * home.height, home.height);
    }
    if (row == home.row + home.count - 1 && home.count < home.height)
      for (int64_t block = 0; block < cut_.blocks; ++block)
        std::fill_n(out + block * home.height + 1, home.height - home.count, Block{});
    if (mean_terms_) mean_terms_[row] = reduce_add(mean_term);
  }

  // Cuts the panels into S runs and reads them side by side; what is left over goes in fewer.
  template <int R, int S = kStreams<R>>
  void stream(Range panels) const {
    const int64_t each = (panels.end - panels.begin) / S;
    alignas(64) float c[S][R * kPanel];
    for (int64_t panel = panels.begin; panel < panels.begin + each; ++panel) {
      for (int s = 0; s < S; ++s) prefetch_finish(p_, 0, R, panel + s * each);
      multiply_tile<F, R, S>(a_, weights(panel, 0), cut_.blocks, c[0], false, {}, each * panel_bytes<F>(cut_.blocks));
      for (int s = 0; s < S; ++s) finisher(p_.activation)(p_, c[s], 0, R, panel + s * each, mean_terms_);
    }
    if constexpr (S > 1) stream<R, S / 2>({panels.begin + S * each, panels.end});
  }

  void multiply(int64_t band, Range panels, float* partial) const {
    const auto finish = finisher(p_.activation);
    const int round_lines = kRoundBytes / 64 * F::kPlanes / (1 + cut_.widens);  // Cache lines to fetch for a round.
    const int share = int(ceil_div(round_lines, cut_.tiles));
    const bool one_pass = cut_.tiles == 1 && pass_vectors<kTileRows>() * kLanes == kPanel && F::kPlanes == 1;
    alignas(64) float whole[kTileRows * kPanel];
    for (int64_t block = 0; block < cut_.blocks; block += cut_.slice) {
      const int64_t count = std::min(cut_.slice, cut_.blocks - block);
      const bool last = block + count == cut_.blocks;
      for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
        const char* next = one_pass                 ? weights(panel, block) + kStreamAhead
                           : panel + 1 < panels.end ? weights(panel + 1, block)
                           : last                   ? weights(panels.end % cut_.panels, 0)
                                                    : weights(panels.begin, block + count);
        const char* w = weights(panel, block);
        auto kernel_of = tile_kernel<F>;
        if constexpr (kWidens<F>) {
          if (cut_.widens) {
            F::widen(weights(panel, 0), cut_.blocks, block, count, widened_);
            w = widened_, kernel_of = tile_kernel<typename F::Wide>;
          }
        }
        for (int64_t index = 0, wanted = round_lines; index < cut_.tiles; ++index) {
          const Tile t = tile(band, index);
          if (t.count <= 0) break;
          const Ahead ahead{next, int(std::min<int64_t>(share, wanted))};
          next += count * F::kPlanes * kBlockBytes<F> / round_lines * ahead.count;
          wanted -= ahead.count;
          float* c = partial ? partial + ((panel - panels.begin) * cut_.tiles + index) * cut_.height * kPanel : whole;
          if (last) prefetch_finish(p_, t.row, t.count, panel);
          kernel_of(t.height)(t.a + block * t.height, w, count, c, block > 0, ahead, 0);
          if (last) finish(p_, c, t.row, t.count, panel, mean_terms_);
        }
      }
    }
  }

  const LinearParams& p_;
  const int64_t rows_;
  const Blocking cut_;
  const int32_t* sources_;
  Block* a_ = nullptr;
  float* mean_terms_ = nullptr;
  char* widened_ = nullptr;
};

// F may round the rows, and `Exact` does not. Their count has no say, or a row's result would depend on the others.
template <class F, class Exact = F>
void linear(const LinearParams& p, Context& context) {
  const int64_t rows = p.step ? p.step->count : p.rows;
  if (rows == 0) return;
  if (p.exact) Product<Exact>(p, rows, context.threads).run(context);
  else Product<F>(p, rows, context.threads).run(context);
}

// The whole team takes each expert in turn, so the work is even however the tokens are spread.
template <class F, class Exact = F>
void grouped_linear(const GroupedParams& p, Context& context) {
  const int64_t stored_rows = p.stride * (1 + p.gated);
  const int64_t bytes = stored_rows / kPanel * panel_bytes<F>(ceil_div(p.inputs, kBlock));
  for (int64_t expert = 0; expert < p.experts; ++expert) {
    const int64_t first = p.offsets[expert], rows = p.offsets[expert + 1] - first;
    if (rows == 0) continue;
    LinearParams own = p;
    own.weight = static_cast<const char*>(p.weight) + expert * bytes;
    own.out += first * p.outputs;
    if (p.scales) own.scales += expert * stored_rows;
    if (!p.sources) own.x += first * p.inputs;
    const int32_t* sources = p.sources ? p.sources + first : nullptr;
    const auto run = [&](auto product) {
      product.run(context);
      if (product.shares_rows()) context.barrier();  // The next expert's rows take the same memory.
    };
    if (p.exact) run(Product<Exact>(own, rows, context.threads, sources));
    else run(Product<F>(own, rows, context.threads, sources));
  }
}

}  // namespace
}  // namespace fi
