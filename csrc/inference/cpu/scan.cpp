// The gated delta rule and Mamba-2. The rows of a state are independent, so a thread keeps a block of them in L1 and
// takes it through all of a sequence's tokens in the step. Only the states that the step asks for reach memory.
//
// The matrix form that GPUs use for prompts needs about as many multiplications, and its rounding would depend on
// where the scheduler cuts a prompt.
#include "params/scan.h"

#include "cpu/epilogue.h"
#include "cpu/moments.h"
#include "cpu/team.h"

namespace fi {
namespace {

constexpr int kBlockRows = 32;
constexpr int kRowsAtOnce = kRegisters / 8;  // They share the loads of q and k, and hide the latency of the sums.

// The weights will push a state out of the caches before it is read again, so it is written past them.
FI_INLINE void write_state(float* to, const float* from, int64_t count) {
  int64_t i = 0;
  if (reinterpret_cast<uintptr_t>(to) % sizeof(vf) == 0)
    for (; i + kLanes <= count; i += kLanes) stream(to + i, load(from + i));
  for_vectors(count - i, [&](int64_t j, int n) { store(to + i + j, load(from + i + j, n), n); });
}

// What one token does to a block of a state's rows.
struct BlockUpdate {
  const float* before;
  float *after, *state_out;  // `after` is scratch. `state_out`, if not null, receives a copy.
  const float *query, *key, *next_key;
  float decay;
  const float* updates;       // For each row, the factor on `key`.
  float *outputs, *recalled;  // For each row, its products with `query` and `next_key` after the update.
  int64_t prefetch_distance;  // From `before` to the block that this thread takes next, or 0.
};

template <int kRows, bool kDeltaRule>
FI_INLINE void update_rows(const BlockUpdate& b, int64_t row, int64_t size) {
  const float* before = b.before + row * size;
  float* after = b.after + row * size;
  vf updates[kRows], outputs[kRows], recalled[kRows];
  FI_UNROLL for (int r = 0; r < kRows; ++r) updates[r] = splat(b.updates[row + r]), outputs[r] = recalled[r] = vf{};
  for_vectors(size, [&](int64_t i, int n) __attribute__((always_inline)) {
    const vf key = load(b.key + i, n), query = load(b.query + i, n);
    const vf next_key = kDeltaRule ? load(b.next_key + i, n) : vf{};
    FI_UNROLL for (int r = 0; r < kRows; ++r) {
      const vf state = load(before + r * size + i, n) * b.decay + updates[r] * key;
      store(after + r * size + i, state, n);
      multiply_add(outputs[r], state, query);
      if constexpr (kDeltaRule) multiply_add(recalled[r], state, next_key);
    }
  });
  FI_UNROLL for (int r = 0; r < kRows; ++r) {
    b.outputs[row + r] = reduce_add(outputs[r]);
    if constexpr (kDeltaRule) b.recalled[row + r] = reduce_add(recalled[r]);
  }
  // Writing a few rows at a time overlaps with the arithmetic, and with the prefetches of the next block.
  if (b.state_out) write_state(b.state_out + row * size, after, kRows * size);
}

// There is one copy of this code, so a token's rounding is the same wherever in a step it stands.
template <bool kDeltaRule>
__attribute__((noinline)) void update_block(const BlockUpdate block, int64_t rows, int64_t size) {
  int64_t row = 0;
  for (; row + kRowsAtOnce <= rows; row += kRowsAtOnce) {
    if (block.prefetch_distance) prefetch(block.before + block.prefetch_distance + row * size, kRowsAtOnce * size);
    update_rows<kRowsAtOnce, kDeltaRule>(block, row, size);
  }
  for (; row < rows; ++row) update_rows<1, kDeltaRule>(block, row, size);
}

// Multiplies each row by `key`, with the order and the rounding of `update_rows`.
void recall(const float* state, const float* key, int64_t rows, int64_t size, float* recalled) {
  for (int64_t row = 0; row < rows; ++row) {
    vf sum{};
    const float* values = state + row * size;
    for_vectors(size, [&](int64_t i, int n) { multiply_add(sum, load(values + i, n), load(key + i, n)); });
    recalled[row] = reduce_add(sum);
  }
}

// Runs the sequence that begins at token t on the rows of one head's state from `first_row` on. `block` is scratch.
template <bool kDeltaRule>
void scan_block(const ScanParams& p, const ScanGates* gates, int64_t t, int64_t head, int64_t first_row, float* block) {
  const int64_t size = p.key_size, rows = std::min<int64_t>(kBlockRows, p.value_size - first_row);
  const int64_t key_at = head / (p.heads / p.key_heads) * size, value_at = head * p.value_size + first_row;
  const int64_t state_at = p.state_offset + value_at * size;
  const float skip = p.skips ? p.skips[head] : 0;
  const float* before = p.links[t].state_in ? p.links[t].state_in + state_at : block;
  if (before == block) std::fill_n(block, rows * size, 0.0f);
  float updates[kBlockRows], outputs[kBlockRows] = {}, recalled[kBlockRows] = {};
  if constexpr (kDeltaRule) recall(before, p.keys + t * p.qkv_stride + key_at, rows, size, recalled);

  for (; t >= 0; t = p.links[t].next, before = block) {
    const int64_t at = t * p.qkv_stride, next = p.links[t].next < 0 ? at : p.links[t].next * p.qkv_stride;
    const float* values = p.values + at + value_at;
    float* out = p.out + t * p.heads * p.value_size + value_at;
    if (next != at) {  // The tokens' rows lie too far apart for the hardware's prefetcher.
      prefetch(p.queries + next + key_at, size);
      prefetch(p.keys + next + p.qkv_stride + key_at, size);
      prefetch(p.values + next + value_at, rows);
      prefetch(out, rows);
    }
    const ScanGates gate = gates[head * p.step->count + t];
    for (int64_t i = 0; i < rows; i += kLanes)
      store(updates + i, gate.update(load(values + i, int(std::min<int64_t>(kLanes, rows - i))), load(recalled + i)));
    float* const state_out = p.links[t].state_out ? p.links[t].state_out + state_at : nullptr;
    update_block<kDeltaRule>({before, block, state_out, p.queries + at + key_at, p.keys + at + key_at,
                              p.keys + next + key_at, gate.decay, updates, outputs, recalled,
                              before == block ? 0 : rows * size},
                             rows, size);
    for_vectors(rows, [&](int64_t i, int n) {
      store(out + i, load(outputs + i) * gate.query_scale + load(values + i, n) * skip, n);
    });
  }
}

void compute_gates(const ScanParams& p, ScanGates* gates, Range items) {
  for (int64_t item = items.begin; item < items.end; ++item) {
    const int64_t t = item / p.heads, head = item % p.heads;
    const int64_t at = t * p.qkv_stride + head / (p.heads / p.key_heads) * p.key_size;
    const auto squares = [&](const float* x) {
      return p.betas ? sum_vectors(p.key_size, [&](int64_t i, int n) { return load(x + i, n) * load(x + i, n); }) : 0;
    };
    gates[head * p.step->count + t] = scan_gates(p, t, head, squares(p.queries + at), squares(p.keys + at));
  }
}

void scan(const ScanParams& params, Context& context) {
  const ScanParams p = params;  // A local copy, which the compiler knows that no store can change.
  auto* const gates = static_cast<ScanGates*>(context.shared_bytes(p.step->count * p.heads * sizeof(ScanGates)));
  float* const block = context.scratch<float>(kBlockRows * p.key_size);
  if (gates) compute_gates(p, gates, context.share(p.step->count * p.heads));
  context.barrier();
  if (!gates || !block) return;

  const int64_t blocks = ceil_div(p.value_size, kBlockRows);
  const Range mine = context.share(p.heads * blocks);
  const auto run = p.betas ? scan_block<true> : scan_block<false>;
  for (int64_t t = 0; t < p.step->count; ++t)
    for (int64_t item = mine.begin; item < mine.end && p.links[t].previous < 0; ++item)
      run(p, gates, t, item / blocks, item % blocks * kBlockRows, block);
  finish_streams();
}

void gated_norm(const GatedNormParams& params, Context& context) {
  const GatedNormParams p = params;
  const Range mine = context.share(p.step->count * p.groups);
  for (int64_t item = mine.begin; item < mine.end; ++item) {
    const int64_t t = item / p.groups, channel = item % p.groups * p.group_size;
    const float *gates = p.gates + t * p.gate_stride + channel, *gain = p.gain + channel;
    float* const x = p.x + item * p.group_size;
    if (p.links[t].is_padding) {
      std::fill_n(x, p.group_size, 0.0f);
      continue;
    }
    const auto apply_gates = [&] {
      for_vectors(p.group_size, [&](int64_t i, int n) { store(x + i, load(x + i, n) * activate<kSilu>(load(gates + i, n)), n); });
    };
    if (p.gate_first) apply_gates();
    const float scale = moments(x, p.group_size, false, p.epsilon).scale;
    for_vectors(p.group_size, [&](int64_t i, int n) { store(x + i, load(x + i, n) * scale * load(gain + i, n), n); });
    if (!p.gate_first) apply_gates();
  }
}

FI_KERNEL(scan_fp32, ScanParams, scan);
FI_KERNEL(gated_norm_fp32, GatedNormParams, gated_norm);

}  // namespace
}  // namespace fi
