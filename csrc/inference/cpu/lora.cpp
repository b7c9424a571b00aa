// Adds each row's LoRA update to the result of a linear layer: a shrink to x A', and then an expansion by B.
//
// Many rows are shared out in tiles, which need no barrier. For a few rows the time goes to reading A and B, so the
// threads share those instead. Both ways sum in the same order, so a row's result does not depend on the others.
#include "params/lora.h"

#include "cpu/epilogue.h"
#include "cpu/moments.h"
#include "cpu/team.h"

namespace fi {
namespace {

constexpr int kStrip = kLoraStrip;
constexpr int kTileRows = kRegisters >= 32 ? 8 : 4;
constexpr int64_t kChunk = 256;  // The shrink sums this many inputs at a time, so that threads can share one strip.
constexpr int64_t kMinRowsPerThread = 8;  // With fewer, the threads share the weights and not the rows.
constexpr int64_t kPrefetchBytes = 4096;

// A format has the type of its weights, that of the inputs which they multiply, and `add_pair`. That adds the products
// of two inputs of R rows with the outputs from `column` of a strip.
struct Fp32Strips {
  using Weight = float;
  using Input = float;

  template <int R>
  static FI_INLINE void add_pair(vf (&sums)[R], const float* pair, int column, const float* x, int64_t stride) {
    FI_UNROLL for (int k = 0; k < 2; ++k) {
      const vf w = load(pair + k * kStrip + column);
      FI_UNROLL for (int r = 0; r < R; ++r) multiply_add(sums[r], splat(x[r * stride + k]), w);
    }
  }
};

#if defined(__AVX512BF16__)
struct Bf16Strips {
  using Weight = bf16;
  using Input = bf16;

  template <int R>
  static FI_INLINE void add_pair(vf (&sums)[R], const bf16* pair, int column, const bf16* x, int64_t stride) {
    const vi w = load_bits<vi>(pair + 2 * column);
    FI_UNROLL for (int r = 0; r < R; ++r) sums[r] = dot2(sums[r], w, splat(load_bits<int32_t>(x + r * stride)));
  }
};

FI_INLINE void store_inputs(bf16* to, vf v) { store_bits(to, _mm512_cvtneps_pbh(v)); }
#else
struct Bf16Strips {
  using Weight = bf16;
  using Input = float;

  template <int R>
  static FI_INLINE void add_pair(vf (&sums)[R], const bf16* pair, int column, const float* x, int64_t stride) {
    const vu bits = load_bits<vu>(pair + 2 * column);
    FI_UNROLL for (int k = 0; k < 2; ++k) {
      const vf w = (vf)(k ? bits & 0xffff0000 : bits << 16);
      FI_UNROLL for (int r = 0; r < R; ++r) multiply_add(sums[r], splat(x[r * stride + k]), w);
    }
  }
};
#endif

FI_INLINE void store_inputs(float* to, vf v) { store(to, v); }

// Calls `use(r, column, product)` with the products of R rows of `count` inputs and one strip. Two chains of sums hide
// the latency of a single row's additions.
template <class F, int R, int kChains, class Use>
FI_INLINE void multiply_strip(const typename F::Weight* strip, const typename F::Input* x, int64_t stride,
                              int64_t count, Use use) {
  for (int column = 0; column < kStrip; column += kLanes) {
    vf sums[kChains][R] = {};
    for (int64_t k = 0; k < count; k += 4) {
      const char* ahead = reinterpret_cast<const char*>(strip + k * kStrip) + kPrefetchBytes;
      FI_UNROLL for (size_t i = 0; i < 4 * kStrip * sizeof *strip; i += 64) __builtin_prefetch(ahead + i, 0, 2);
      F::add_pair(sums[0], strip + k * kStrip, column, x + k, stride);
      F::add_pair(sums[kChains - 1], strip + (k + 2) * kStrip, column, x + k + 2, stride);
    }
    FI_UNROLL for (int r = 0; r < R; ++r) use(r, column, kChains == 1 ? sums[0][r] : sums[0][r] + sums[kChains - 1][r]);
  }
}

// Returns how many lanes of the vector that begins at `at` lie before `end`.
FI_INLINE int lanes_before(int64_t end, int64_t at) { return int(std::clamp<int64_t>(end - at, 0, kLanes)); }

// Up to kTileRows of the sorted rows that have the same adapter.
struct Tile {
  const LoraMatrix* matrix;  // Null if they have no update.
  int64_t first;
  int count;

  int height() const { return count <= 2 ? count : count <= 4 ? 4 : kTileRows; }
};

// Calls `body` with the tile's height as a constant.
template <class Body>
FI_INLINE void with_height(const Tile& tile, Body body) {
  switch (tile.height()) {
    case 1: return body(std::integral_constant<int, 1>());
    case 2: return body(std::integral_constant<int, 2>());
    case 4: return body(std::integral_constant<int, 4>());
    default: return body(std::integral_constant<int, kTileRows>());
  }
}

// One thread's part of the update.
template <class F>
class Lora {
  using Weight = typename F::Weight;
  using Input = typename F::Input;

 public:
  Lora(const LoraParams& p, Context& context)
      : p_(p),
        context_(context),
        padded_(round_up(p.inputs, kStrip)),
        x_stride_(round_up(padded_, 128) + 32),  // Rows a multiple of 4 KB apart would compete for one set of L1.
        chunks_(ceil_div(padded_, kChunk)),
        panels_(ceil_div(p.width, kPanel)) {}

  void run() {
    const int64_t rows = p_.step->count, row_partials = chunks_ * p_.max_rank;
    const bool shares_rows = context_.threads == 1 || rows >= kMinRowsPerThread * context_.threads;
    float* shared = shares_rows ? nullptr : static_cast<float*>(context_.shared_bytes(rows * row_partials * 4));
    float* own = context_.scratch<float>(kTileRows * (row_partials + x_stride_ + p_.max_rank));
    const bool has_memory = own && (shared || shares_rows);
    if (has_memory) {
      x_ = reinterpret_cast<Input*>(own + kTileRows * row_partials);
      low_rank_ = x_ + kTileRows * x_stride_;
    }
    if (!shares_rows) return share_weights({0, has_memory ? rows : 0}, shared);
    for (Range part; has_memory && (part = context_.claim(ceil_div(rows, kTileRows), 4), part.begin < part.end);) {
      for_tiles({part.begin * kTileRows, std::min(part.end * kTileRows, rows)}, [&](const Tile& tile) {
        if (tile.matrix) shrink(tile, {0, shrink_items(tile)}, own);
        expand(tile, {0, panels_}, own);
      });
    }
  }

 private:
  void share_weights(Range rows, float* partials) const {
    const Range panels = context_.share(panels_);
    const auto partials_of = [&](const Tile& tile) { return partials + tile.first * chunks_ * p_.max_rank; };
    for_tiles(rows, [&](const Tile& tile) {
      if (tile.matrix) prefetch_start(a_strip(tile, context_.share(shrink_items(tile)).begin));
    });
    for_tiles(rows, [&](const Tile& tile) {
      if (!tile.matrix) return;
      shrink(tile, context_.share(shrink_items(tile)), partials_of(tile));
      prefetch(tile.matrix->starts + 2 * panels.begin, 2 * (panels.end - panels.begin));
      prefetch_start(b_strip(tile, 2 * panels.begin));
    });
    context_.barrier();
    for_tiles(rows, [&](const Tile& tile) { expand(tile, panels, partials_of(tile)); });
  }

  static void prefetch_start(const Weight* weights) { prefetch(weights, kPrefetchBytes / sizeof(Weight)); }

  template <class Visit>
  void for_tiles(Range rows, Visit visit) const {
    for (int64_t first = rows.begin, end; first < rows.end; first = end) {
      const LoraMatrix* adapter = p_.sorted_rows[first].adapter;
      const int64_t limit = std::min(rows.end, first + kTileRows);
      for (end = first + 1; end < limit && p_.sorted_rows[end].adapter == adapter;) ++end;
      visit(Tile{adapter && adapter[p_.matrix].rank ? adapter + p_.matrix : nullptr, first, int(end - first)});
    }
  }

  int64_t row_of(const Tile& tile, int r) const { return p_.sorted_rows[tile.first + std::min(r, tile.count - 1)].row; }

  // An item of the shrink is one chunk of one strip.
  int64_t shrink_items(const Tile& tile) const { return tile.matrix->rank / kStrip * chunks_; }

  const Weight* a_strip(const Tile& tile, int64_t item) const {
    return static_cast<const Weight*>(tile.matrix->a) + (item / chunks_ * padded_ + item % chunks_ * kChunk) * kStrip;
  }
  const Weight* b_strip(const Tile& tile, int64_t strip) const {
    return static_cast<const Weight*>(tile.matrix->b) + strip * tile.matrix->window * kStrip;
  }

  // Normalises the `columns` of one row of x. It is never inlined, so that every tile rounds alike.
  __attribute__((noinline)) void encode(const float* x, Range columns, Input* out) const {
    const LoraParams p = p_;
    const Moments norm = p.norm ? moments(x, p.inputs, p.norm == kLayerNorm, p.epsilon) : Moments{0, 1};
    const int64_t end = std::min(columns.end, p.inputs);
    for_vectors(end - columns.begin, [&](int64_t offset, int n) {
      const int64_t i = columns.begin + offset;
      vf v = load(x + i, n);
      if (p.norm) v = (v - norm.mean) * norm.scale;
      if (p.gain) v *= load(p.gain + i, n);
      if (p.shift) v += load(p.shift + i, n);
      store_inputs(out + i, first(v, n, 0));
    });
    for (int64_t i = round_up(end, kLanes); i < columns.end; i += kLanes) store_inputs(out + i, vf{});
  }

  // Writes the sums of `items` to `partials`, which is [tile.count][chunks][max_rank].
  void shrink(const Tile& tile, Range items, float* partials) const {
    if (items.begin == items.end) return;
    Range columns{0, padded_};
    if (items.begin / chunks_ == (items.end - 1) / chunks_)
      columns = {items.begin % chunks_ * kChunk, std::min(((items.end - 1) % chunks_ + 1) * kChunk, padded_)};
    for (int r = 0; r < tile.height(); ++r) encode(p_.x + row_of(tile, r) * p_.inputs, columns, x_ + r * x_stride_);
    with_height(tile, [&](auto height) {
      for (int64_t item = items.begin; item < items.end; ++item) {
        const int64_t chunk = item % chunks_, start = chunk * kChunk;
        float* out = partials + chunk * p_.max_rank + item / chunks_ * kStrip;
        multiply_strip<F, height, 2>(a_strip(tile, item), x_ + start, x_stride_, std::min(kChunk, padded_ - start),
                                     [&](int r, int column, vf product) {
                                       if (r < tile.count) store(out + r * chunks_ * p_.max_rank + column, product);
                                     });
      }
    });
  }

  void expand(const Tile& tile, Range panels, const float* partials) const {
    if (panels.begin == panels.end || (!tile.matrix && p_.only_adds())) return;
    for (int r = 0; tile.matrix && r < tile.height(); ++r) {
      const float* row = partials + std::min(r, tile.count - 1) * chunks_ * p_.max_rank;
      for (int64_t i = 0; i < tile.matrix->rank; i += kLanes) {
        vf sum{};
        for (int64_t chunk = 0; chunk < chunks_; ++chunk) sum += load(row + chunk * p_.max_rank + i);
        store_inputs(low_rank_ + r * p_.max_rank + i, sum);
      }
    }
    with_height(tile, [&](auto height) {
      if (p_.only_adds()) add<height>(tile, panels);
      else activate<height>(tile, panels);
    });
  }

  // Calls `use(r, column, update)` for one strip of outputs. Returns false if the tile has no update there.
  template <int R, class Use>
  FI_INLINE bool update_strip(const Tile& tile, int64_t strip, Use use) const {
    if (!tile.matrix || tile.matrix->starts[strip] < 0) return false;
    multiply_strip<F, R, 1>(b_strip(tile, strip), low_rank_ + tile.matrix->starts[strip], p_.max_rank,
                            tile.matrix->window, use);
    return true;
  }

  template <int R>
  __attribute__((noinline)) void add(const Tile tile, Range panels) const {
    const int64_t outputs = p_.outputs;
    float* rows[R];
    for (int r = 0; r < R; ++r) rows[r] = p_.out + row_of(tile, r) * outputs;
    for (int64_t at = panels.begin * kPanel; at < std::min(panels.end * kPanel, outputs); at += kStrip) {
      update_strip<R>(tile, at / kStrip, [&](int r, int column, vf update) __attribute__((always_inline)) {
        float* out = rows[r] + at + column;
        if (r >= tile.count) return;
        if (at + kStrip <= outputs) return store(out, load(out) + update);
        if (const int n = lanes_before(outputs, at + column)) store(out, load(out, n) + update, n);
      });
    }
  }

  // The linear kernel's own epilogue finishes the rows, so that one without an update gets the bits that it has there.
  template <int R>
  __attribute__((noinline)) void activate(const Tile tile, Range panels) const {
    LinearParams linear{};
    linear.outputs = linear.out_stride = p_.outputs, linear.out = p_.out, linear.residual = p_.residual;
    linear.activation = p_.activation, linear.gated = p_.gated;
    const auto epilogue = select_epilogue(linear);
    const int64_t width = p_.width, first_row = row_of(tile, 0);
    const bool adjacent = row_of(tile, tile.count - 1) == first_row + tile.count - 1;  // A tile's rows ascend.
    const float* rows[R];
    for (int r = 0; r < R; ++r) rows[r] = p_.sums + row_of(tile, r) * width;
    alignas(64) float sums[R][kPanel];
    for (int64_t panel = panels.begin; panel < panels.end; ++panel) {
      for (int half = 0; half < kPanel; half += kStrip) {
        const int64_t at = panel * kPanel + half;
        const auto read = [&](int r, int column) __attribute__((always_inline)) {
          if (at + kStrip <= width) return load(rows[r] + at + column);
          const int n = lanes_before(width, at + column);
          return n ? load(rows[r] + at + column, n) : vf{};
        };
        const auto with_update = [&](int r, int column, vf update) __attribute__((always_inline)) {
          store(sums[r] + half + column, read(r, column) + update);
        };
        if (update_strip<R>(tile, at / kStrip, with_update)) continue;
        for (int r = 0; r < R; ++r)
          for (int column = 0; column < kStrip; column += kLanes) store(sums[r] + half + column, read(r, column));
      }
      if (adjacent) epilogue(linear, sums[0], first_row, tile.count, panel, nullptr);
      else for (int r = 0; r < tile.count; ++r) epilogue(linear, sums[r], row_of(tile, r), 1, panel, nullptr);
    }
  }

  const LoraParams& p_;
  Context& context_;
  const int64_t padded_, x_stride_, chunks_, panels_;
  Input* x_ = nullptr;         // [kTileRows][x_stride_]: a tile's normalised inputs.
  Input* low_rank_ = nullptr;  // [kTileRows][max_rank]: a tile's x A'.
};

template <class F>
void lora(const LoraParams& p, Context& context) { Lora<F>(p, context).run(); }

FI_KERNEL(lora_fp32, LoraParams, lora<Fp32Strips>);
FI_KERNEL(lora_bf16, LoraParams, lora<Bf16Strips>);

}  // namespace
}  // namespace fi
