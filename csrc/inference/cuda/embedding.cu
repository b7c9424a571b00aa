// The embedding lookup, with one warp for each 128 channels of each token.
#include "params/embedding.h"

#include "cuda/weight_rows.cuh"

namespace fi {
namespace {

// Reads 4 weights of a groupwise row, without the row's scale.
template <class W>
FI_DEVICE void read_groupwise(float (&v)[4], const void* matrix, int64_t id, int padded, const RowFormat<W>& format,
                              int at) {
  const int pack = at / kPerPack<W>;
  const auto levels = format.unpack(WeightRow<W>(matrix, id, padded, format, pack % kBlockPacks).fetch(pack));
  FI_UNROLL
  for (int i = 0; i < kPerPack<W>; ++i)  // A pack's indices must be known at compile time.
    if (i / 4 == at % kPerPack<W> / 4) v[i % 4] = levels.apply_group(levels[i], 1);
}

template <class W>
__global__ void embedding_kernel(EmbeddingParams p, RowFormat<W> format) {
  const int64_t row = blockIdx.x;
  await_inputs();
  if (row >= rows_in(p.step, p.rows)) return;
  const Token token = p.tokens[row];
  const int at = (blockIdx.y * kWarp + threadIdx.x) * 4, remaining = int(p.width) - at;
  float* out = p.out + row * p.width + at;
  float v[4] = {}, term[4];
  const auto add = [&](const float* from) {
    read(term, from + at, remaining);
    FI_UNROLL
    for (int i = 0; i < 4; ++i) v[i] += term[i];
  };
  const auto multiply = [&](float factor) {
    FI_UNROLL
    for (int i = 0; i < 4; ++i) v[i] *= factor;
  };
  if (p.holds(token.id)) {
    const int64_t id = token.id - p.first_id;
    const int padded = ceil_div(int(p.width), kBlock) * kBlock;
    if constexpr (kGroupwise<W>) {
      if (remaining > 0) read_groupwise(v, p.weight, id, padded, format, at);
      multiply(p.scales[id]);
    } else {
      read(v, static_cast<const W*>(p.weight) + id * padded + at, padded - at);
    }
    if constexpr (std::is_same_v<W, int8_t>) {
      hadamard(v);
      multiply(p.scales[id]);
      if (p.columns) {
        read(term, p.columns + at, remaining);
        FI_UNROLL
        for (int i = 0; i < 4; ++i) v[i] *= term[i];
      }
      if (p.mean && p.scales[id] > 0) add(p.mean);
    }
    multiply(p.scale);
  } else if (p.keeps_out(token.id)) {
    read(v, out, remaining);
  }
  if (p.positions) add(p.positions + token.position * p.width);
  if (p.types) add(p.types + token.type * p.width);
  write(out, v, remaining);
}

template <class W>
void embedding(const EmbeddingParams& p, Context& context) {
  launch(embedding_kernel<W>, {p.rows, ceil_div(p.width, 4 * kWarp)}, kWarp, 0, context, p, RowFormat<W>(p.variant));
}

void groupwise_embedding(const EmbeddingParams& p, Context& context) {
  with_groupwise_tag(p.variant, [&](auto tag) { embedding<decltype(tag)>(p, context); });
}

FI_FLOAT_KERNELS(embedding, EmbeddingParams, embedding);
FI_KERNEL(embedding_int8, EmbeddingParams, embedding<int8_t>);
FI_KERNEL(embedding_int8_split, EmbeddingParams, embedding<int8_t>);
FI_KERNEL(embedding_groupwise, EmbeddingParams, groupwise_embedding);

}  // namespace
}  // namespace fi
