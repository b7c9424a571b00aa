// Gathers token embeddings out of the panels that a tied head multiplies by, and adds the position and type rows.
#include "params/embedding.h"

#include "cpu/groupwise.h"
#include "cpu/team.h"

namespace fi {
namespace {

// Reads one block of an embedding row. W is the stored element type, and G elements are adjacent for each output. G ==
// 8 means split int8, whose 8 inputs are stored as nibbles in two planes.
template <class W, int G>
void embedding_block(const EmbeddingParams& p, int64_t id, int64_t start, vf (&out)[kBlockVectors]) {
  const int64_t panel_start = id / kPanel * round_up(p.width, kBlock);
  const W* panel = static_cast<const W*>(p.weight) + panel_start * kPanel;
  W row[kBlock];
  for (int i = 0; i < kBlock; i += G) {
    if constexpr (G == 8) {
      const W* lane = panel + (start + i) / 2 * kPanel + id % kPanel * 4;
      const W* low_lane = lane + round_up(p.width, kBlock) / 2 * kPanel;
      const uint32_t high = load_bits<uint32_t>(lane), low = load_bits<uint32_t>(low_lane);
      store_bits(row + i, (high << 4 & 0xf0f0f0f0) | (low & 0x0f0f0f0f));
      store_bits(row + i + 4, (high & 0xf0f0f0f0) | (low >> 4 & 0x0f0f0f0f));
    } else {
      std::memcpy(row + i, panel + (start + i) * kPanel + id % kPanel * G, G * sizeof(W));
    }
  }
  if constexpr (std::is_same_v<W, uint8_t>) {
    float values[kBlock];
    for (int i = 0; i < kBlock; ++i) values[i] = row[i];
    for (int i = 0; i < kBlockVectors; ++i) out[i] = (load(values + i * kLanes) - 128.0f) * (p.scales[id] / 8);
    hadamard(out);
  } else {
    for (int i = 0; i < kBlockVectors; ++i) out[i] = load(row + i * kLanes);
  }
}

// The tile's own code unpacks the row, together with its neighbours in the panel.
void groupwise_block(const EmbeddingParams& p, int64_t id, int64_t start, vf (&out)[kBlockVectors]) {
  float values[kBlock];
  with_groupwise(p.variant, [&](auto format) {
    using F = decltype(format);
    const char* panel = static_cast<const char*>(p.weight) + id / kPanel * panel_bytes<F>(ceil_div(p.width, kBlock));
    const char* block = panel + start / kBlock * kBlockBytes<F> + id % kPanel / kLanes * sizeof(vi);
    F::decode(block, id % kLanes, values);
  });
  for (int i = 0; i < kBlockVectors; ++i) out[i] = load(values + i * kLanes) * p.scales[id];
}

template <auto read_block>
void embedding(const EmbeddingParams& p, Context& context) {
  const int64_t blocks = ceil_div(p.width, kBlock);
  const Range my_range = context.share(p.step->count * blocks);
  for (int64_t item = my_range.begin; item < my_range.end; ++item) {
    const Token& token = p.tokens[item / blocks];
    const int64_t start = item % blocks * kBlock;
    const bool looked_up = p.holds(token.id);
    const int64_t id = token.id - p.first_id;
    float* out = p.out + item / blocks * p.width;
    vf embedded[kBlockVectors];
    if (looked_up) read_block(p, id, start, embedded);
    for_vectors(std::min(kBlock, p.width - start), [&](int64_t offset, int n) {
      const int64_t i = start + offset;
      vf v = looked_up ? embedded[offset / kLanes] : p.keeps_out(token.id) ? load(out + i, n) : vf{};
      if (looked_up && p.columns) v *= load(p.columns + i, n);
      if (looked_up && p.mean && p.scales[id] > 0) v += load(p.mean + i, n);
      if (looked_up) v *= p.scale;
      if (p.positions) v += load(p.positions + token.position * p.width + i, n);
      if (p.types) v += load(p.types + token.type * p.width + i, n);
      store(out + i, v, n);
    });
  }
}

FI_KERNEL(embedding_fp32, EmbeddingParams, embedding<embedding_block<float, 1>>);
FI_KERNEL(embedding_fp16, EmbeddingParams, embedding<embedding_block<fp16, 1>>);
FI_KERNEL(embedding_bf16, EmbeddingParams, embedding<embedding_block<bf16, 2>>);
FI_KERNEL(embedding_int8, EmbeddingParams, embedding<embedding_block<uint8_t, 4>>);
FI_KERNEL(embedding_int8_split, EmbeddingParams, embedding<embedding_block<uint8_t, 8>>);
FI_KERNEL(embedding_groupwise, EmbeddingParams, embedding<groupwise_block>);

}  // namespace
}  // namespace fi
