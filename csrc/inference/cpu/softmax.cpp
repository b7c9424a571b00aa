// Masked softmax. Each row is read once, into a buffer that stays in L1, and only over the keys that its query sees.
#include "params/softmax.h"

#include "cpu/lanes.h"
#include "cpu/rows.h"
#include "random.h"

namespace fi {
namespace {

constexpr int64_t kGroupKeys = 2048;  // The logits of a group of rows, which stay in L1.

FI_INLINE int64_t mask_offset(const SoftmaxParams& p, const RowIndex& index) {
  return index.offset(p.mask_batch, p.mask_head, p.mask_query);
}

// alibi + mask as one row of floats, with -inf for excluded keys. Most masks serve every query of a head, so the row
// is kept until either operand moves.
class Bias {
 public:
  Bias(const SoftmaxParams& p, float* row, float* spare) : p_(p), row_(row), spare_(spare) {}

  // Returns the bias row, valid at least over `span`, which starts at a multiple of kLanes.
  FI_INLINE const float* at(const RowIndex& index, Range span) {
    const int64_t mask = mask_offset(p_, index), alibi = index.offset(p_.alibi_batch, p_.alibi_head, 0);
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

// Writes whole pairs of logits over `span`, with -inf outside `visible`. Returns each lane's largest that is not NaN.
// `bias` is a row or nullptr, and excludes a key by a value at or below `floor`.
template <class T, class BiasRow>
FI_INLINE vf read_logits(float* logits, const T* scores, float scale, BiasRow bias, float floor, Range span,
                         Range visible) {
  const auto logit = [&](int64_t i, int n) __attribute__((always_inline)) {
    const vf score = load(scores + i, n);
    if constexpr (std::is_null_pointer_v<BiasRow>) {
      return score * scale;
    } else {
      const vf added = load(bias + i, n);
      return added <= floor ? splat(-kInfinity) : score * scale + added;  // An excluded key's score may be NaN.
    }
  };
  const auto logit_at_edge = [&](int64_t i) __attribute__((always_inline)) {
    if (i >= visible.end) return splat(-kInfinity);
    const vf v = first(logit(i, int(std::min<int64_t>(kLanes, span.end - i))), int(visible.end - i), -kInfinity);
    return iota() < int(visible.begin - i) ? splat(-kInfinity) : v;
  };
  vf largest = splat(-kInfinity), other_largest = largest;
  int64_t i = span.begin;
  const auto keep = [&](vf a, vf b) __attribute__((always_inline)) {
    store(logits + i, a), store(logits + i + kLanes, b);
    largest = vmax(a, largest), other_largest = vmax(b, other_largest), i += kPair;
  };
  if (i < visible.begin) keep(logit_at_edge(i), logit_at_edge(i + kLanes));
  while (i + kPair <= visible.end) keep(logit(i, kLanes), logit(i + kLanes, kLanes));
  if (i < visible.end) keep(logit_at_edge(i), logit_at_edge(i + kLanes));
  return vmax(largest, other_largest);
}

// e^x for x up to 0, to the precision that a result of type T needs: within 1e-5 for a 16-bit type.
template <class T>
FI_INLINE vf exp_for(vf x) {
  if (sizeof(T) == 4) return vexp(x);
  const vf power = x * kLog2E;
#if defined(__AVX512F__)
  const vf fraction = _mm512_reduce_ps(power, _MM_FROUND_TO_NEG_INF | _MM_FROUND_NO_EXC);
  vf p = fraction * 1.34268051e-2f + 5.22422802e-2f;  // 2^fraction within 3e-6.
  p = p * fraction + 2.41280296e-1f;
  p = p * fraction + 6.93044833e-1f;
  p = p * fraction + 1.0f;
  return _mm512_maskz_scalef_ps(_mm512_cmp_ps_mask(power, splat(-126.0f), _CMP_NLT_UQ), p, power);
#else
  return vexp2(power);
#endif
}

// Replaces the logits by exp(logit - largest), and returns each lane's sum. This loop is compute-bound, so it also
// prefetches the scores and the output of a later row, which the core would otherwise wait for.
template <bool kStreams, class T>
FI_INLINE vf exponentiate(float* logits, Range span, float largest, const T* later_scores, const T* later_out) {
  vf total{};
  for (int64_t block = span.begin; block < span.end; block += kSumBlock) {
    vf sum{};
    for (int64_t i = block, end = std::min(block + kSumBlock, span.end); i < end; i += kPair) {
      prefetch_pair(later_scores + i);
      if (!kStreams) prefetch_pair(later_out + i);
      const vf a = exp_for<T>(load(logits + i) - largest), b = exp_for<T>(load(logits + i + kLanes) - largest);
      store(logits + i, a), store(logits + i + kLanes, b);
      sum += a + b;
    }
    total += sum;
  }
  return total;
}

void apply_dropout(const SoftmaxParams& p, float* weights, Range span, int64_t row) {
  const RowRandom random(p.seed, row);
  const int32_t below = int32_t(p.drop_below);
  for (int64_t i = span.begin; i < span.end; i += kLanes) {
    const vi draws = (vi)random.draw((vu)iota() + uint32_t(i));
    store(weights + i, draws < below ? vf{} : load(weights + i));
  }
}

// Each pass takes a group of up to kLanes rows, so that they share their reductions and their division, whose latency
// would otherwise be most of a short row's cost. `logits` has room for a group, in rows of whole pairs.
template <class T, bool kStreams>
void softmax_rows(const SoftmaxParams p, Range rows, int64_t group_rows, float* logits, Bias& bias) {
  const int64_t keys = p.keys, stride = round_up(keys, kPair);
  // A mask with a row for each query would be converted for one use only.
  constexpr int64_t kType = std::is_same_v<T, float> ? kFp32 : std::is_same_v<T, fp16> ? kFp16 : kBf16;
  const bool reads_mask_directly = p.mask_query && p.mask_type == kType && !p.alibi;
  const auto scores_at = [&](const RowIndex& at) {
    return static_cast<const T*>(p.scores) + at.offset(p.scores_batch, p.scores_head, p.scores_query);
  };
  RowIndex index(rows.begin, p.heads, p.queries);
  for (int64_t first_row = rows.begin; first_row < rows.end; first_row += group_rows) {
    const int count = int(std::min(group_rows, rows.end - first_row));
    T* const out = static_cast<T*>(p.out) + first_row * keys;
    Range spans[kLanes];
    vf per_row[kLanes];
    FI_UNROLL for (vf& v : per_row) v = vf{};
    for (int r = 0; r < count; ++r, index.advance()) {
      const Range visible = visible_key_range(index.i2, p.queries, keys, p.causal, p.window);
      const Range span = spans[r] = {visible.begin / kPair * kPair, std::min(round_up(visible.end, kPair), keys)};
      const auto read = [&](auto bias_row, float floor) __attribute__((always_inline)) {
        return read_logits(logits + r * stride, scores_at(index), p.scale, bias_row, floor, span, visible);
      };
      if (!p.mask && !p.alibi) per_row[r] = read(nullptr, 0);
      else if (!reads_mask_directly) per_row[r] = read(bias.at(index, span), -kInfinity);
      else per_row[r] = read(static_cast<const T*>(p.mask) + mask_offset(p, index), p.mask_floor);
    }
    const vf maxima = max_each(per_row), shifts = maxima == -kInfinity ? vf{} : maxima;
    RowIndex later = index;
    for (int r = 0; r < count; ++r, later.advance())
      per_row[r] =
          exponentiate<kStreams>(logits + r * stride, spans[r], shifts[r], scores_at(later), out + (count + r) * keys);
    const vf sums = sum_each(per_row), factors = sums == 0 ? vf{} : (p.seed ? p.keep_scale : 1) / sums;
    for (int r = 0; r < count; ++r) {
      const Range span = spans[r];
      const float factor = factors[r], outside = 0 * factor;  // NaN if the row has a NaN.
      float* weights = logits + r * stride;
      if (p.seed) apply_dropout(p, weights, span, first_row + r);
      T* row = out + r * keys;
      if (span.begin) fill<kStreams>(row, span.begin, outside);
      write_row<kStreams>(row + span.begin, span.end - span.begin,
                          [&](int64_t i) { return load(weights + span.begin + i) * factor; });
      if (span.end < keys) fill<kStreams>(row + span.end, keys - span.end, outside);
    }
  }
  if (kStreams) finish_streams();
}

template <class T>
void softmax(const SoftmaxParams& p, Context& context) {
  const int64_t stride = round_up(p.keys, kPair), rows = p.batch * p.heads * p.queries;
  const int64_t group_rows = std::clamp<int64_t>(kGroupKeys / stride, 1, kLanes);
  float* logits = context.scratch<float>((group_rows + 2) * stride);
  if (!logits) return;
  Bias bias(p, logits + group_rows * stride, logits + (group_rows + 1) * stride);
  const bool streams = p.out != p.scores && bypasses_cache(static_cast<T*>(p.out), rows, p.keys);
  const auto run = streams ? softmax_rows<T, true> : softmax_rows<T, false>;
  // Causal rows differ in cost, so the threads claim chunks of rows dynamically.
  const int64_t chunk = round_up(ceil_div(rows, 8 * context.threads), group_rows);
  for (int64_t begin; (begin = context.ticket() * chunk) < rows;)
    run(p, {begin, std::min(begin + chunk, rows)}, group_rows, logits, bias);
}

FI_FLOAT_KERNELS(softmax, SoftmaxParams, softmax);

}  // namespace
}  // namespace fi
