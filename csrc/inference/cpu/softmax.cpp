// Masked softmax. Each row is read once, into a buffer that stays in L1, and only over the keys that its query sees.
#include "params/softmax.h"

#include "cpu/rows.h"
#include "random.h"

namespace fi {
namespace {

// alibi + mask as one row of floats, with -inf for excluded keys. Most masks serve every query of a head, so the row
// is kept until either operand moves.
class Bias {
 public:
  Bias(const SoftmaxParams& p, float* row, float* spare) : p_(p), row_(row), spare_(spare) {}

  // Returns the bias row, valid at least over `span`, which starts at a multiple of kLanes. It is null if there is
  // neither a mask nor ALiBi.
  FI_INLINE const float* at(const RowIndex& index, Range span) {
    if (!p_.mask && !p_.alibi) return nullptr;
    const int64_t mask = index.offset(p_.mask_batch, p_.mask_head, p_.mask_query);
    const int64_t alibi = index.offset(p_.alibi_batch, p_.alibi_head, 0);
    if (p_.mask_query) build(mask, alibi, span);
    else if (mask != mask_ || alibi != alibi_) build(mask_ = mask, alibi_ = alibi, {0, p_.keys});
    return row_;
  }

 private:
  __attribute__((noinline)) void build(int64_t mask, int64_t alibi, Range span) {
    const int64_t count = span.end - span.begin;
    float* row = row_ + span.begin;
    const bool has_alibi = p_.alibi;
    if (has_alibi) to_float_row(row, p_.alibi, p_.alibi_type, alibi + span.begin, count);
    if (!p_.mask) return;
    const auto base = [&](int64_t i) { return has_alibi ? load(row + i) : vf{}; };
    if (p_.mask_type == kBool) {
      const uint8_t* flags = static_cast<const uint8_t*>(p_.mask) + mask + span.begin;
      for_vectors(count, [&](int64_t i, int n) {
        store(row + i, load_flags(flags + i, n) ? splat(-kInfinity) : base(i));
      });
      return;
    }
    const float* values = spare_;
    const float floor = p_.mask_floor;
    if (p_.mask_type == kFp32) values = static_cast<const float*>(p_.mask) + mask + span.begin;
    else to_float_row(spare_, p_.mask, p_.mask_type, mask + span.begin, count);
    for_vectors(count, [&](int64_t i, int n) {
      const vf value = load(values + i, n);
      store(row + i, value <= floor ? splat(-kInfinity) : base(i) + value);
    });
  }

  const SoftmaxParams& p_;
  float* row_;
  float* spare_;
  int64_t mask_ = -1, alibi_ = -1;
};

// Writes whole vectors of logits over `span`, with -inf outside `visible`, and returns the largest that is not NaN.
template <class T>
FI_INLINE float read_logits(float* logits, const T* scores, const float* bias, float scale, Range span, Range visible) {
  const auto logit = [&](int64_t i, int n) {
    const vf score = load(scores + i, n);
    if (!bias) return score * scale;
    const vf added = load(bias + i);
    return added == -kInfinity ? added : score * scale + added;  // An excluded key's score may be NaN.
  };
  const int64_t last = (span.end - 1) / kLanes * kLanes;
  vf head = logit(span.begin, int(std::min<int64_t>(kLanes, span.end - span.begin)));
  vf tail = logit(last, int(span.end - last));
  const vf none = splat(-kInfinity);
  head = iota() < int(visible.begin - span.begin) ? none : head;
  tail = iota() < int(visible.end - last) ? (last == span.begin ? head : tail) : none;
  vf largest = vmax(tail, last == span.begin ? none : vmax(head, none));
  store(logits + span.begin, head);
  store(logits + last, tail);
  for (int64_t i = span.begin + kLanes; i < last; i += kLanes) {
    const vf v = logit(i, kLanes);
    store(logits + i, v);
    largest = vmax(v, largest);
  }
  return reduce_max(largest);
}

// Replaces the logits by exp(logit - largest), and returns their sum. This loop is compute-bound, so it also prefetches
// the next row's scores and output, which the core would otherwise wait for.
template <class T>
FI_INLINE float exponentiate(float* logits, Range span, float largest, const T* next_scores, T* next_out) {
  vf total{};
  for (int64_t block = span.begin; block < span.end; block += kSumBlock) {
    vf sum{};
    for (int64_t i = block, end = std::min(block + kSumBlock, span.end); i < end; i += kLanes) {
      __builtin_prefetch(next_scores + i);
      __builtin_prefetch(next_out + i, 1);
      const vf e = vexp(load(logits + i) - largest);
      store(logits + i, e);
      sum += e;
    }
    total += sum;
  }
  return reduce_add(total);
}

void apply_dropout(const SoftmaxParams& p, float* weights, Range span, int64_t row) {
  const RowRandom random(p.seed, row);
  const int32_t below = int32_t(p.drop_below);
  for (int64_t i = span.begin; i < span.end; i += kLanes) {
    const vi draws = (vi)random.draw((vu)iota() + uint32_t(i));
    store(weights + i, draws < below ? vf{} : load(weights + i));
  }
}

template <class T>
void softmax_rows(const SoftmaxParams& p, Range rows, float* logits, Bias& bias) {
  const int64_t keys = p.keys;
  RowIndex next(rows.begin, p.heads, p.queries);
  const auto scores_at = [&](const RowIndex& at) {
    return static_cast<const T*>(p.scores) + at.offset(p.scores_batch, p.scores_head, p.scores_query);
  };
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    const RowIndex index = next;
    const bool more = row + 1 < rows.end;
    if (more) next.advance();
    T* out = static_cast<T*>(p.out) + row * keys;
    const Range visible = visible_key_range(index.i2, p.queries, keys, p.causal, p.window);
    if (visible.end == 0) {
      fill(out, keys, 0);
      continue;
    }
    const Range span{visible.begin / kLanes * kLanes, std::min(round_up(visible.end, kLanes), keys)};
    const float largest = read_logits(logits, scores_at(index), bias.at(index, span), p.scale, span, visible);
    const float sum =
        exponentiate(logits, span, largest == -kInfinity ? 0 : largest, scores_at(next), more ? out + keys : out);
    const float factor = sum == 0 ? 0 : (p.seed ? p.keep_scale : 1) / sum;
    if (p.seed) apply_dropout(p, logits, span, row);
    const float outside = 0 * factor;  // NaN if the row has a NaN.
    if (span.begin) fill(out, span.begin, outside);
    const float* weights = logits + span.begin;
    write_row(out + span.begin, span.end - span.begin, [&](int64_t i) { return load(weights + i) * factor; });
    if (span.end < keys) fill(out + span.end, keys - span.end, outside);
  }
}

template <class T>
void softmax(const SoftmaxParams& p, Context& context) {
  const int64_t padded = round_up(p.keys, 16), rows = p.batch * p.heads * p.queries;
  float* logits = context.scratch<float>(2 * padded);
  if (!logits) return;
  Bias bias(p, logits + padded, logits);
  // Causal rows differ in cost, so the threads claim chunks of rows dynamically.
  const int64_t chunk = ceil_div(rows, 8 * context.threads);
  for (int64_t begin; (begin = context.ticket() * chunk) < rows;)
    softmax_rows<T>(p, {begin, std::min(begin + chunk, rows)}, logits, bias);
}

FI_FLOAT_KERNELS(softmax, SoftmaxParams, softmax);

}  // namespace
}  // namespace fi
