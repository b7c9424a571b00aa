// Masking only moves bits, so the two 16-bit types share their kernels.
#include "params/mask.h"

#include <cstring>

#include "cuda/pack.cuh"

namespace fi {
namespace {

constexpr int kThreads = 128;

template <class T>
Bits<T> bits_of(float value) {
  const T rounded = from_float<T>(value);
  Bits<T> bits;
  std::memcpy(&bits, &rounded, sizeof bits);
  return bits;
}

// The position of this thread's pack in a [rows, width] tensor.
template <class B>
struct PackIndex {
  int64_t row, column;
  int count;

  FI_DEVICE explicit PackIndex(int64_t width) {
    const int64_t packs = ceil_div(width, kPerPack<B>), item = int64_t(blockIdx.x) * kThreads + threadIdx.x;
    row = item / packs, column = (item - row * packs) * kPerPack<B>;
    count = narrow(width - column);
  }
  static Grid grid(int64_t rows, int64_t width) { return {ceil_div(rows * ceil_div(width, kPerPack<B>), kThreads)}; }
};

template <class B, class Element>
FI_DEVICE Pack<B> assemble(Element element) {
  Pack<B> pack{};
  FI_UNROLL
  for (int i = 0; i < kPerPack<B>; ++i) pack.words[i / pack.kPerWord] |= uint32_t(element(i)) << pack.shift(i);
  return pack;
}

template <class B>
__global__ void fill_kernel(FillParams p, B value) {
  constexpr int N = kPerPack<B>;
  const PackIndex<B> at(p.width);
  await_inputs();
  if (at.row >= p.size0 * p.size1 * p.size2) return;
  const RowIndex index(at.row, p.size1, p.size2);
  const B* x = static_cast<const B*>(p.x) + index.offset(p.x_stride0, p.x_stride1, p.x_stride2);
  const uint8_t* mask = p.mask + index.offset(p.mask_stride0, p.mask_stride1, p.mask_stride2);
  const auto kept = load<N>(x + at.column, at.count);
  const auto flags = load<N>(mask + at.column, p.mask_stride3 ? at.count : 0);
  const bool whole_row = !p.mask_stride3 && *mask;
  const auto result = assemble<B>([&](int i) { return whole_row || flags.bits(i) ? value : kept.bits(i); });
  store(static_cast<B*>(p.out) + at.row * p.width + at.column, result, at.count);
}

template <class B>
__global__ void attention_mask_kernel(AttentionMaskParams p, B hidden) {
  const PackIndex<B> at(p.keys);
  await_inputs();
  if (at.row >= p.batch * p.queries) return;
  const VisibleKeys visible(at.row % p.queries, p.queries, p.keys, p.causal, p.window);
  const int begin = narrow(visible.begin - at.column), end = narrow(visible.end - at.column);
  const auto keep = load<kPerPack<B>>(p.keep + at.row / p.queries * p.keys + at.column, at.count);
  const auto result = assemble<B>([&](int i) { return keep.bits(i) && i >= begin && i < end ? B(0) : hidden; });
  store(static_cast<B*>(p.out) + at.row * p.keys + at.column, result, at.count);
}

// Returns the end of [start, start + width), clipped to `size`. No intermediate can overflow.
FI_DEVICE int64_t span_end(int64_t start, int64_t width, int64_t size) {
  if (width <= 0 || start >= size) return 0;
  return start < 0 ? least(start + width, size) : start + least(width, size - start);
}

// One warp for each bin of each sample.
template <class B>
__global__ void spans_kernel(SpansParams p, B value) {
  const Team team(kWarp);
  const int64_t sample = team.row() / p.bins, bin = team.row() % p.bins;
  await_inputs();
  if (sample >= p.batch) return;
  B* line = static_cast<B*>(p.x) + sample * p.batch_stride + bin * p.bin_stride;
  const auto fill = [&](int64_t begin, int64_t end) {
    if (begin >= end) return;
    for (int64_t frame = begin + team.rank; frame < end; frame += kWarp) line[frame * p.frame_stride] = value;
  };
  for (int64_t i = sample * p.freq_spans; i < (sample + 1) * p.freq_spans; ++i)
    if (bin >= p.freq_starts[i] && bin < span_end(p.freq_starts[i], p.freq_widths[i], p.bins)) return fill(0, p.frames);
  const int64_t length = p.lengths ? least(most<int64_t>(p.lengths[sample], 0), p.frames) : p.frames;
  for (int64_t i = sample * p.time_spans; i < (sample + 1) * p.time_spans; ++i)
    fill(most<int64_t>(p.time_starts[i], 0), span_end(p.time_starts[i], p.time_widths[i], length));
}

template <class T>
void mask(const FillParams& p, Context& context) {
  const Grid grid = PackIndex<Bits<T>>::grid(p.size0 * p.size1 * p.size2, p.width);
  launch(fill_kernel<Bits<T>>, grid, kThreads, 0, context, p, bits_of<T>(p.value));
}

template <class T>
void mask_attention(const AttentionMaskParams& p, Context& context) {
  const Grid grid = PackIndex<Bits<T>>::grid(p.batch * p.queries, p.keys);
  launch(attention_mask_kernel<Bits<T>>, grid, kThreads, 0, context, p, bits_of<T>(p.hidden));
}

template <class T>
void mask_spans(const SpansParams& p, Context& context) {
  const Grid grid{ceil_div(p.batch * p.bins, kThreads / kWarp)};
  launch(spans_kernel<Bits<T>>, grid, kThreads, 0, context, p, bits_of<T>(p.value));
}

FI_FLOAT_KERNELS(mask, FillParams, mask);
FI_FLOAT_KERNELS(mask_attention, AttentionMaskParams, mask_attention);
FI_FLOAT_KERNELS(mask_spans, SpansParams, mask_spans);

}  // namespace
}  // namespace fi
