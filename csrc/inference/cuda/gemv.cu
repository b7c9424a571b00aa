// GEMV: a few rows times a matrix, at the speed of reading the matrix. Each block prepares its own copy of x in shared
// memory. Each warp then streams pairs of weight rows (a gate row and its up row, or two neighbours), and loads the
// next stretch of them before it multiplies the current one, so that the memory bus never waits for arithmetic. A
// stretch is the kDepth packs that each lane has in flight. Rows of x that are too wide for shared memory pass through
// it in slices of whole stretches.
#include "cuda/product.cuh"

namespace fi {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / kWarp;
template <class W>
constexpr int kStretch = kDepth<W> * kWarp;
constexpr int kCacheLine = 128;

__host__ FI_DEVICE constexpr int lanes_per_sum(int tokens) { return kWarp / (2 * tokens); }

// Returns the shared-memory index of a quad (4 inputs). A lane reads 1, 2 or 4 adjacent quads for one pack of weights;
// the swizzle spreads the reads of each 8 lanes over all the banks.
template <class W>
FI_DEVICE int swizzle(int quad) { return quad ^ (quad >> 3 & (kPerPack<W> / 4 - 1)); }

// Sums each of N values over the warp, and returns sum number lane / (32 / N). Each shuffle step halves the values that
// a lane carries, so 8 sums take 9 shuffles, not 40.
template <int N>
FI_DEVICE float reduce_scatter(const float (&sums)[N], int distance = kWarp / 2) {
  if constexpr (N == 1) {
    return reduce_lanes(sums[0], Sum(), 2 * distance);
  } else {
    const bool upper = threadIdx.x & distance;
    float kept[N / 2];
    FI_UNROLL
    for (int i = 0; i < N / 2; ++i) {
      const float low = sums[i], high = sums[i + N / 2];
      kept[i] = (upper ? high : low) + exchange(upper ? low : high, distance);
    }
    return reduce_scatter(kept, distance / 2);
  }
}

// Copies inputs [begin, end) of a row to shared memory and runs the prologue there. Returns their part of x . mean. A
// slice is normalised by `m`; a whole row's moments are computed here, where it is cheapest to read.
template <class W, bool kSliced, class Get>
FI_DEVICE float stage_slice(const LinearParams& p, const Team& team, Get x, Moments m, int begin, int end,
                            float4* staged) {
  const auto quad = [&](int at) -> float4& { return staged[swizzle<W>((at - begin) / 4)]; };
  const auto put = [&](const float (&v)[4], int at) { quad(at) = {v[0], v[1], v[2], v[3]}; };
  const auto get = [&](float (&v)[4], int at) {
    const float4 stored = quad(at);
    v[0] = stored.x, v[1] = stored.y, v[2] = stored.z, v[3] = stored.w;
  };
  for_quads<kPacks>(team, begin, end, x, put);
  if (!kRotated<W> && p.norm == kNoNorm) return 0;
  return prologue<W>(p, team, kSliced ? m : row_moments<1>(p, team, get), begin, end, get, put);
}

// The grid is (tiles of kTokens rows, blocks of a tile): tiles that read the same weights run side by side.
template <class W, int kTokens, bool kSliced>
__global__ void __launch_bounds__(kThreads, 2) gemv_kernel(GroupedParams p, int slice, RowFormat<W> format) {
  constexpr int kQuads = kPerPack<W> / 4, kLanesPerSum = lanes_per_sum(kTokens);
  __shared__ float mean_terms[kTokens];
  const int lane = threadIdx.x % kWarp, padded = padded_inputs(p), packs = padded / kPerPack<W>;
  const int outputs = int(p.outputs), pairs = pair_count(p), stride = gridDim.y * kWarps;
  const Tile tile(p, kTokens);
  const int first = tile.first, tokens = tile.tokens;
  if (p.experts && tokens <= 0) return;
  const auto row_of = [&](int pair, int half) {
    return WeightRow<W>(p.weight, tile.stored_row(p, pair, half), padded, format);
  };
  Pack<W> next[2][kDepth<W>] = {};
  const auto fetch = [&](int pair, int from) {
    FI_UNROLL
    for (int half = 0; half < 2; ++half) {
      const WeightRow<W> row = row_of(kGroupwise<W> ? least(pair, pairs - 1) : pair, half);
      FI_UNROLL
      for (int k = 0; k < kDepth<W>; ++k) {
        const int pack = from + lane + k * kWarp;
        // A groupwise pack takes several loads. Repeating the last valid ones is cheaper than a branch around them.
        if constexpr (kGroupwise<W>) next[half][k] = row.fetch(least(pack, packs - 1));
        else if (pair < pairs && pack < packs) next[half][k] = row.fetch(pack);
      }
    }
  };

  // The weights do not depend on the previous kernel, so their loads start while it finishes.
  const int first_pair = blockIdx.y * kWarps + threadIdx.x / kWarp;
  fetch(first_pair, 0);
  if (const int at = kStretch<W> + lane * (kCacheLine / 16); first_pair < pairs && at < packs)
    prefetch(row_of(first_pair, 0).address(at)), prefetch(row_of(first_pair, 1).address(at));
  if (const int at = (blockIdx.y * kThreads + threadIdx.x) * (kCacheLine / 4); at < p.inputs) {
    if (p.gain) prefetch(p.gain + at);
    if (p.shift) prefetch(p.shift + at);
  }
  await_inputs();
  if (tokens <= 0) return;

  float4* staged = dynamic_shared();
  const Team team(kThreads / kTokens);
  const float* x = p.x + tile.source(p, team.index) * p.inputs;
  const int inputs = team.index < tokens ? int(p.inputs) : 0, width = kSliced ? slice : padded;
  const auto get = [&](float (&v)[4], int at) { read_columns<W>(v, p, x, at, inputs - at); };
  const auto prepare = [&](Moments m, int begin, int end) {
    const float mean_term =
        stage_slice<W, kSliced>(p, team, get, m, begin, end, staged + team.index * (width / 4));
    if (team.rank == 0) mean_terms[team.index] = begin ? mean_terms[team.index] + mean_term : mean_term;
    __syncthreads();
  };

  // Sums over the staged packs [start, stop) of a pair. The last iteration fetches `next_pair` from `next_start`, and
  // then calls `after_fetch`.
  const auto multiply = [&](int pair, int start, int stop, int next_pair, int next_start, auto after_fetch) {
    float sums[2 * kTokens] = {};
    FI_ROLLED
    for (int from = start; from < stop; from += kStretch<W>) {
      Pack<W> weights[2][kDepth<W>];
      FI_UNROLL
      for (int k = 0; k < kDepth<W>; ++k) weights[0][k] = next[0][k], weights[1][k] = next[1][k];
      const bool more = from + kStretch<W> < stop;
      fetch(more ? pair : next_pair, more ? from + kStretch<W> : next_start);
      if (!more) after_fetch();
      FI_UNROLL
      for (int k = 0; k < kDepth<W>; ++k) {
        const int pack = from + lane + k * kWarp;
        if (pack >= packs) continue;
        // A group's scale and offset are applied once, to the sums over a pack.
        float level_sums[2 * kTokens] = {}, x_sums[kTokens] = {};
        FI_UNROLL
        for (int q = 0; q < kQuads; ++q) {
          FI_UNROLL
          for (int t = 0; t < kTokens; ++t) {
            const float4 x = staged[t * (width / 4) + swizzle<W>((pack - start) * kQuads + q)];
            x_sums[t] += x.x + x.y + x.z + x.w;
            FI_UNROLL
            for (int h = 0; h < 2; ++h) {
              const auto& w = format.unpack(weights[h][k]);
              float& sum = (kGroupwise<W> ? level_sums : sums)[2 * t + h];
              sum += w[4 * q] * x.x, sum += w[4 * q + 1] * x.y, sum += w[4 * q + 2] * x.z, sum += w[4 * q + 3] * x.w;
            }
          }
        }
        if constexpr (kGroupwise<W>) {
          FI_UNROLL
          for (int n = 0; n < 2 * kTokens; ++n)
            sums[n] += format.unpack(weights[n % 2][k]).apply_group(level_sums[n], x_sums[n / 2]);
        }
      }
    }
    return reduce_scatter(sums);
  };

  // `sum` loads the epilogue's operands after it has fetched its last weights, which would otherwise wait behind them.
  const auto epilogue = [&](int pair, bool is_writer, auto sum) {
    const int token = lane / (2 * kLanesPerSum), half = lane / kLanesPerSum % 2;
    const int column = p.gated ? pair : 2 * pair + half;
    const int64_t out_index = (first + token) * p.out_stride + column;
    const bool writes = is_writer && token < tokens && (p.gated ? half == 0 : column < outputs);
    float scale = 1, bias = 0, residual = 0;
    const float total = sum([&] {
      if (p.scales) scale = p.scales[tile.stored_row(p, pair, half)];
      if (p.bias) bias = p.bias[tile.stored_row(p, pair, half)];
      if (writes && p.residual) residual = p.residual[out_index];
    });
    const float value = scale_and_bias(total, scale, mean_terms[token], bias);
    const float up = p.gated ? exchange(value, kLanesPerSum) : 1;
    if (writes) p.out[out_index] = activate_and_gate(p, value, up) + residual;
  };

  if constexpr (kSliced) {
    // Each sum lands in kLanesPerSum lanes. The nth of them carries that of the warp's nth pair from slice to slice.
    const int my_pair = first_pair + lane % kLanesPerSum * stride;
    const Moments m = row_moments<kPacks>(p, team, get);
    float carried = 0;
    FI_ROLLED
    for (int begin = 0; begin < padded; begin += width) {
      if (begin) __syncthreads();  // This slice overwrites the previous one.
      const int end = least(begin + width, padded), start = begin / kPerPack<W>, stop = end / kPerPack<W>;
      prepare(m, begin, end);
      for (int pair = first_pair; pair < pairs; pair += stride) {
        const bool more = pair + stride < pairs;
        const float sum = multiply(pair, start, stop, more ? pair + stride : first_pair, more ? start : stop, [] {});
        if (pair == my_pair) carried += sum;
      }
    }
    epilogue(least(my_pair, pairs - 1), my_pair < pairs, [&](auto load_operands) { return load_operands(), carried; });
  } else {
    prepare({}, 0, padded);
    for (int pair = first_pair; pair < pairs; pair += stride)
      epilogue(pair, lane % kLanesPerSum == 0,
               [&](auto load_operands) { return multiply(pair, 0, packs, pair + stride, 0, load_operands); });
  }
}

template <class W>
void linear(const LinearParams& p, Context& context) { gemv<W>({p}, context); }

void groupwise_gemv(const GroupedParams& p, Context& context) {
  with_groupwise_tag(p.variant, [&](auto tag) { gemv<decltype(tag)>(p, context); });
}

void groupwise_linear(const LinearParams& p, Context& context) { groupwise_gemv({p}, context); }

}  // namespace

template <class W>
void gemv(const GroupedParams& p, Context& context) {
  if (p.rows == 0) return;
  // In a narrow format, only GPUs without tensor cores bring several rows here. The groupwise formats spare the build
  // those kernels, and take a tile for each row.
  constexpr int kMaxTokens = kGroupwise<W> ? 1 : 4;
  // Until the experts have a row each on average, most tiles of four rows would be nearly empty.
  const int tokens = p.rows <= std::max<int64_t>(p.experts, 1) ? 1 : kMaxTokens;
  const int bytes = sizeof(float) * tokens, stretch = kStretch<W> * kPerPack<W>;
  // If they can, slices leave shared memory for a second block, which multiplies while this one stages.
  const int half_limit = context.shared_limit / 2 - 2048;
  const bool sliced = padded_inputs(p) > (context.shared_limit - kStaticShared) / bytes;
  const int width = sliced ? std::max(half_limit / bytes / stretch, 1) * stretch : padded_inputs(p);
  // Launch no more blocks than can run at once, since each repeats the prologue, and give each warp equally many pairs.
  const int64_t tiles = Tile::max_count(p, tokens), groups = ceil_div(pair_count(p), kWarps);
  const int resident = context.multiprocessors * (bytes * width <= half_limit ? 2 : 1);
  int rounds = int(ceil_div(groups, int(std::max<int64_t>(resident / tiles, 1))));
  if (sliced) rounds = std::min(rounds, lanes_per_sum(tokens));  // A warp can carry no more pairs.
  const auto kernel = sliced ? (tokens == 1 ? gemv_kernel<W, 1, true> : gemv_kernel<W, kMaxTokens, true>)
                             : (tokens == 1 ? gemv_kernel<W, 1, false> : gemv_kernel<W, kMaxTokens, false>);
  launch(kernel, {tiles, ceil_div(groups, std::max(rounds, 1))}, kThreads, bytes * width, context, p, width,
         RowFormat<W>(p.variant));
}

template void gemv<fp16>(const GroupedParams&, Context&);
template void gemv<bf16>(const GroupedParams&, Context&);
template void gemv<int8_t>(const GroupedParams&, Context&);
template void gemv<Nibble>(const GroupedParams&, Context&);
template void gemv<Groupwise<kNibbleCodes>>(const GroupedParams&, Context&);
template void gemv<Groupwise<kTableCodes>>(const GroupedParams&, Context&);
template void gemv<Groupwise<kWideCodes>>(const GroupedParams&, Context&);

namespace {

FI_FLOAT_KERNELS(linear, LinearParams, linear);
FI_KERNEL(linear_int8, LinearParams, linear<int8_t>);
FI_KERNEL(linear_int8_split, LinearParams, linear<int8_t>);  // Only panels are split.
FI_KERNEL(linear_int4, LinearParams, linear<Nibble>);
FI_KERNEL(linear_groupwise, LinearParams, groupwise_linear);
FI_FLOAT_KERNELS(grouped_linear, GroupedParams, gemv);
FI_KERNEL(grouped_linear_int8, GroupedParams, gemv<int8_t>);
FI_KERNEL(grouped_linear_int4, GroupedParams, gemv<Nibble>);
FI_KERNEL(grouped_linear_groupwise, GroupedParams, groupwise_gemv);

}  // namespace
}  // namespace fi
