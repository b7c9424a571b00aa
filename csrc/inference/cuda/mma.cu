// GEMM on the tensor cores, for up to 64 rows in each block. The weights go from memory to registers, are widened
// there, and never touch shared memory. A sum may take its terms in any order, so each lane multiplies the adjacent
// weights that it has loaded, and the prologue stores the inputs to match.
// A warp takes 8 pairs of weight rows. Where that would leave multiprocessors idle, the warps of a block split the
// inputs (split-K within a block), so no sum crosses blocks and the results are bitwise reproducible.
#include "cuda/product.cuh"
#include "cuda/staging.cuh"

namespace fi {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / kWarp;
constexpr int kPairs = 8, kTokens = 8;  // One `mma`'s shape: the pairs' halves are its rows, and tokens its columns.

// Returns how many blocks fit in the registers of a multiprocessor.
template <class W>
__host__ FI_DEVICE constexpr int resident_blocks(int parts) { return parts <= int(sizeof(W)) ? 2 : 1; }

// The grid is (tiles of kParts * kTokens rows, blocks of a tile): tiles that read the same weights run side by side.
template <class W, int kParts>
__global__ void __launch_bounds__(kThreads, resident_blocks<W>(kParts))
    mma_kernel(StagedParams p, int splits, RowFormat<W> format) {
  using T = Operand<W>;
  // Chunks of x for each turn. In one turn, each of a weight row's 4 lanes takes one pack.
  constexpr int kChunks = kPerPack<W> / kPerPack<T>;
  constexpr int kBatchedLoads = kParts < 4 ? 8 : 16;
  const int warp = threadIdx.x / kWarp, group = threadIdx.x % kWarp / 4, quad = threadIdx.x % 4;
  const int padded = padded_inputs(p), turns = padded / (4 * kPerPack<W>), pairs = pair_count(p);
  const int block_pairs = kWarps / splits * kPairs, first_pair = blockIdx.y * block_pairs;
  const Tile tile(p, kParts * kTokens);
  const int warp_pair = first_pair + warp / splits * kPairs, my_pair = least(warp_pair + group, pairs - 1);
  const int first_turn = warp_pair < pairs && tile.tokens > 0 ? warp % splits * kDepth<W> : turns;
  const WeightRow<W> rows[2] = {{p.weight, tile.stored_row(p, my_pair, 0), padded, format},
                                {p.weight, tile.stored_row(p, my_pair, 1), padded, format}};
  Pack<W> next[kDepth<W>][2];
  const auto fetch = [&](int from) {
    FI_UNROLL
    for (int n = 0; n < 2 * kDepth<W>; ++n)
      next[n / 2][n % 2] = from + n / 2 < turns ? rows[n % 2].fetch(4 * (from + n / 2) + quad) : Pack<W>{};
  };
  fetch(first_turn);  // Overlaps with the prologue kernel.
  await_inputs();
  if (tile.tokens <= 0) return;

  int x_offsets[kParts];
  FI_UNROLL
  for (int part = 0; part < kParts; ++part) x_offsets[part] = 4 * tile.source(p, part * kTokens + group) + quad;
  float sums[kParts][4] = {};
  FI_ROLLED
  for (int from = first_turn; from < turns; from += splits * kDepth<W>) {
    Pack<W> weights[kDepth<W>][2];
    FI_UNROLL
    for (int k = 0; k < kDepth<W>; ++k) weights[k][0] = next[k][0], weights[k][1] = next[k][1];
    fetch(from + splits * kDepth<W>);
    __syncwarp();  // The compiler moves no load across this, so the fetch above stays early.
    FI_UNROLL
    for (int n = 0; n < kDepth<W> * kChunks; ++n) {
      // The loads of x between two branches are issued together. Past the last turn the weights are zeros.
      if (n && n * kParts % kBatchedLoads == 0 && from + n / kChunks >= turns) break;
      const int chunk = least(from + n / kChunks, turns - 1) * kChunks + n % kChunks;
      const Pack<T>* inputs = static_cast<const Pack<T>*>(p.staged) + chunk * p.x_rows * 4;
      const Pack<W>(&w)[2] = weights[n / kChunks];
      uint32_t a[2][4];
      FI_UNROLL
      for (int i = 0; i < 8; ++i) a[i / 4][i % 4] = operands(format.unpack(w[i % 2]), n % kChunks * 4 + i / 2);
      FI_UNROLL
      for (int part = 0; part < kParts; ++part) {
        const Pack<T> x = inputs[x_offsets[part]];
        mma<T>(sums[part], a[0], x.words[0], x.words[1]);
        mma<T>(sums[part], a[1], x.words[2], x.words[3]);
      }
    }
  }

  float2* partial = reinterpret_cast<float2*>(dynamic_shared());  // [warp, token, pair]
  const auto at = [&](int warp, int token, int pair) { return (warp * kParts * kTokens + token) * kPairs + pair; };
  FI_UNROLL
  for (int n = 0; n < 2 * kParts; ++n)
    partial[at(warp, n / 2 * kTokens + 2 * quad + n % 2, group)] = {sums[n / 2][n % 2], sums[n / 2][2 + n % 2]};
  __syncthreads();
  const int column = threadIdx.x % block_pairs, pair = first_pair + column;
  if (pair >= pairs) return;
  float scale[2], bias[2];
  FI_UNROLL
  for (int half = 0; half < 2; ++half) {
    scale[half] = p.scales ? p.scales[tile.stored_row(p, pair, half)] : 1;
    bias[half] = p.bias ? p.bias[tile.stored_row(p, pair, half)] : 0;
  }
  const int output = p.gated ? pair : 2 * pair, count = p.gated ? 1 : least(2, int(p.outputs) - output);
  FI_ROLLED
  for (int token = threadIdx.x / block_pairs; token < least(tile.tokens, kParts * kTokens);
       token += kThreads / block_pairs) {
    const int64_t out_index = (tile.first + token) * p.out_stride + output;
    const RowTerms terms = p.terms[tile.source(p, token)];
    float v[2] = {}, residual[2] = {};
    if (p.residual) residual[0] = p.residual[out_index], residual[1] = p.residual[out_index + count - 1];
    FI_ROLLED
    for (int split = 0; split < splits; ++split) {
      const float2 part = partial[at(column / kPairs * splits + split, token, column % kPairs)];
      v[0] += part.x, v[1] += part.y;
    }
    FI_UNROLL
    for (int half = 0; half < 2; ++half)
      v[half] = scale_and_bias(v[half] * terms.scale, scale[half], terms.mean, bias[half]);
    p.out[out_index] = activate_and_gate(p, v[0], p.gated ? v[1] : 1) + residual[0];
    if (count == 2) p.out[out_index + 1] = activate(v[1], p.activation) + residual[1];
  }
}

template <class W>
void mma_linear(const StagedParams& p, Context& context) {
  if (!context.has_mma<Operand<W>>()) return gemv<W>(p, context);
  if (p.rows == 0) return;
  // Few experts have more than twice their share of the rows.
  const int64_t expected_rows = p.experts ? 2 * p.rows / p.experts : p.rows;
  const int parts = expected_rows <= 8 ? 1 : expected_rows <= 16 ? 2 : expected_rows <= 32 ? 4 : 8;
  const int64_t tiles = Tile::max_count(p, parts * kTokens);
  const int64_t max_resident = context.multiprocessors * resident_blocks<W>(parts);
  int splits = 1;
  const auto blocks = [&] { return ceil_div(pair_count(p), kWarps / splits * kPairs); };
  while (splits < kWarps && splits * kDepth<W> * 4 * kPerPack<W> < p.inputs && 4 * tiles * blocks() < 3 * max_resident)
    splits *= 2;
  const auto kernel = parts == 1   ? mma_kernel<W, 1>
                      : parts == 2 ? mma_kernel<W, 2>
                      : parts == 4 ? mma_kernel<W, 4>
                                   : mma_kernel<W, 8>;
  stage<W>(p, true, context);
  launch(kernel, {tiles, blocks()}, kThreads, sizeof(float2) * kWarps * parts * kTokens * kPairs, context, p, splits,
         RowFormat<W>(p.variant));
}

void groupwise_mma_linear(const StagedParams& p, Context& context) {
  with_groupwise_tag(p.variant, [&](auto tag) { mma_linear<decltype(tag)>(p, context); });
}

FI_KERNEL(mma_linear_fp16, StagedParams, mma_linear<fp16>);
FI_KERNEL(mma_linear_bf16, StagedParams, mma_linear<bf16>);
FI_KERNEL(mma_linear_int8, StagedParams, mma_linear<int8_t>);
FI_KERNEL(mma_linear_int8_split, StagedParams, mma_linear<int8_t>);
FI_KERNEL(mma_linear_int4, StagedParams, mma_linear<Nibble>);
FI_KERNEL(mma_linear_groupwise, StagedParams, groupwise_mma_linear);

}  // namespace
}  // namespace fi
