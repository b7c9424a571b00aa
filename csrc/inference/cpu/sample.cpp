// The sampler. It never sorts the vocabulary: the maxima of short runs of logits show where the few candidates are.
#include "params/sample.h"

#include <cmath>
#include <functional>

#include "cpu/simd.h"
#include "cpu/team.h"

namespace fi {
namespace {

constexpr int64_t kRun = 128;

struct Candidate {
  float logit;
  int32_t id;
};

bool ranks_before(Candidate a, Candidate b) { return a.logit == b.logit ? a.id < b.id : a.logit > b.logit; }

// One row of logits. A token's weight is its probability divided by that of the likeliest token.
class Row {
 public:
  Row(const float* logits, int64_t size, const SampleSettings& settings, void* scratch)
      : logits_(logits), size_(size), runs_(ceil_div(size, kRun)), settings_(settings),
        inverse_temperature_(float(std::min(1 / std::max(settings.temperature, 1e-300), 3e38))),
        candidates_(static_cast<Candidate*>(scratch)), run_maxima_(reinterpret_cast<float*>(candidates_ + size)) {}

  static size_t scratch_bytes(int64_t size) {
    return size * sizeof(Candidate) + 2 * ceil_div(size, kRun) * sizeof(float);
  }

  int64_t pick() {
    if (!find_run_maxima()) return -1;
    if (settings_.temperature <= 0) {
      const int64_t start = (std::find(run_maxima_, run_maxima_ + runs_, largest_) - run_maxima_) * kRun;
      return std::find(logits_ + start, logits_ + size_, largest_) - logits_;
    }
    const bool cut = settings_.top_k > 0 || settings_.top_p < 1 || settings_.min_p > 0;
    return cut ? pick_among_best(settings_.uniform) : pick_among_all(settings_.uniform);
  }

  // Writes the log probability of `token` and then those of the `count` likeliest tokens, and the ids of the latter.
  void write_logprobs(int64_t token, int64_t count, float* logprobs, int32_t* ids) {
    find_run_maxima();
    const float log_total = float(std::log(total_weight()));
    logprobs[0] = logits_[token] - largest_ - log_total;
    if (count == 0) return;
    collect(top_k_floor(count));
    for (int32_t id = 0; count_ < count && id < size_; ++id)  // Too few logits are finite.
      if (!(logits_[id] > -kInfinity)) candidates_[count_++] = {-kInfinity, id};
    std::partial_sort(candidates_, candidates_ + count, candidates_ + count_, ranks_before);
    for (int64_t i = 0; i < count; ++i)
      logprobs[1 + i] = candidates_[i].logit - largest_ - log_total, ids[i] = candidates_[i].id;
  }

 private:
  int64_t run_size(int64_t run) const { return std::min(kRun, size_ - run * kRun); }
  double weight(float logit) const { return std::exp((logit - largest_) * inverse_temperature_); }

  double run_weight(int64_t run) const {
    const float* x = logits_ + run * kRun;
    vf sum{};
    for_vectors(run_size(run), [&](int64_t i, int n) {
      sum += first(vexp((load(x + i, n) - largest_) * inverse_temperature_), n, 0);
    });
    return reduce_add(sum);
  }

  double total_weight() const {
    double total = 0;
    for (int64_t run = 0; run < runs_; ++run) total += run_weight(run);
    return total;
  }

  // Finds the maximum of each run, and of the row. Returns false if the row has a NaN or no finite maximum.
  bool find_run_maxima() {
    vf unordered{};
    for (int64_t run = 0; run < runs_; ++run) {
      vf top = splat(-kInfinity);
      for_vectors(run_size(run), [&](int64_t i, int n) {
        const vf v = first(load(logits_ + run * kRun + i, n), n, -kInfinity);
        unordered = v == v ? unordered : splat(1.0f);
        top = vmax(top, v);
      });
      run_maxima_[run] = reduce_max(top);
      largest_ = std::max(largest_, run_maxima_[run]);
    }
    return reduce_max(unordered) == 0 && std::isfinite(largest_);
  }

  // Makes the finite logits from `floor` up the candidates, and returns their weight.
  double collect(float floor) {
    double total = 0;
    count_ = 0;
    floor = std::max(floor, std::numeric_limits<float>::lowest());
    for (int64_t run = 0; run < runs_; ++run) {
      if (run_maxima_[run] < floor) continue;
      for (int64_t id = run * kRun, end = id + run_size(run); id < end; ++id)
        if (logits_[id] >= floor) candidates_[count_++] = {logits_[id], int32_t(id)}, total += weight(logits_[id]);
    }
    return total;
  }

  // Returns a lower bound on the k-th largest logit.
  float top_k_floor(int64_t k) const {
    if (k > runs_) return -kInfinity;
    float* copy = run_maxima_ + runs_;
    std::copy_n(run_maxima_, runs_, copy);
    std::nth_element(copy, copy + k - 1, copy + runs_, std::greater<>());
    return copy[k - 1];
  }

  int64_t pick_among_best(double uniform) {
    const int64_t k = settings_.top_k < double(size_) ? int64_t(settings_.top_k) : 0;
    double total = 0;
    if (k) {
      collect(top_k_floor(k));
      if (count_ > k) {
        std::nth_element(candidates_, candidates_ + k - 1, candidates_ + count_, ranks_before);
        const auto below = [kth = candidates_[k - 1].logit](Candidate c) { return c.logit < kth; };
        count_ = std::remove_if(candidates_, candidates_ + count_, below) - candidates_;
      }
      for (int64_t i = 0; i < count_; ++i) total += weight(candidates_[i].logit);
    } else {  // Reaches further down until the nucleus, or all that min-p allows, is inside.
      total = total_weight();
      for (float depth = 4; depth < 200; depth *= 1.5f) {
        const double found = collect(largest_ - depth / inverse_temperature_);
        if (found >= settings_.top_p * total || std::exp(-depth) < settings_.min_p) break;
      }
    }
    std::sort(candidates_, candidates_ + count_, ranks_before);

    double kept = weight(candidates_[0].logit);
    int64_t count = 1;
    for (; count < count_ && (settings_.top_p >= 1 || kept < settings_.top_p * total); ++count) {
      if (weight(candidates_[count].logit) < settings_.min_p) break;
      kept += weight(candidates_[count].logit);
    }
    double left = uniform * kept;
    int64_t i = 0;
    while (i + 1 < count && (left -= weight(candidates_[i].logit)) >= 0) ++i;
    return candidates_[i].id;
  }

  int64_t pick_among_all(double uniform) const {
    double left = uniform * total_weight();
    int64_t chosen = 0;
    for (int64_t run = 0; run < runs_; ++run) {
      const double held = run_weight(run);
      if (held > 0) chosen = run;
      if (left < held) break;
      left -= held;
    }
    int64_t last_possible = 0;  // Rounding may leave a sliver past the end of the run.
    for (int64_t id = chosen * kRun, end = id + run_size(chosen); id < end && left >= 0; ++id)
      if (const double held = weight(logits_[id]); held > 0) last_possible = id, left -= held;
    return last_possible;
  }

  const float* logits_;
  int64_t size_, runs_, count_ = 0;
  const SampleSettings& settings_;
  float inverse_temperature_, largest_ = -kInfinity;
  Candidate* candidates_;
  float* run_maxima_;
};

Range own_rows(const LogitsParams& p, Context& context) { return context.share(p.step ? p.step->count : p.rows); }

void sample(const SampleParams& p, Context& context) {
  const Range mine = own_rows(p, context);
  for (int64_t row = mine.begin; row < mine.end; ++row)
    if (void* scratch = context.scratch_bytes(Row::scratch_bytes(p.vocabulary)))
      p.out[row] = Row(p.logits + row * p.vocabulary, p.vocabulary, p.settings[row], scratch).pick();
}

// Calls use(id, index) for each of the ids that lies in the vocabulary.
template <class Use>
void for_valid_ids(const int32_t* ids, int64_t count, int64_t vocabulary, Use use) {
  for (int64_t index = 0; index < count; ++index)
    if (ids[index] >= 0 && ids[index] < vocabulary) use(ids[index], index);
}

// `counts` has room for the vocabulary. Only the history's entries are touched, so it is never cleared as a whole.
void apply_penalties(float* logits, int64_t vocabulary, const SampleSettings& settings, int32_t* counts) {
  constexpr int32_t kPenalized = -1;
  const auto for_history = [&](auto use) { for_valid_ids(settings.history, settings.history_length, vocabulary, use); };
  for_history([&](int32_t id, int64_t) { counts[id] = 0; });
  for_history([&](int32_t id, int64_t index) { counts[id] += index >= settings.prompt_length; });
  for_history([&](int32_t id, int64_t) {
    if (counts[id] != kPenalized) logits[id] = penalized(logits[id], counts[id], settings), counts[id] = kPenalized;
  });
}

// A grammar allows either nearly all tokens or very few, so most words of its mask have 32 equal bits.
void apply_mask(float* logits, int64_t vocabulary, const SampleSettings& settings) {
  for (int64_t first = 0; first < vocabulary; first += 32) {
    const int64_t last = std::min(first + 32, vocabulary);
    const uint32_t allowed = settings.mask[first / 32];
    if (allowed == 0)
      std::fill(logits + first, logits + last, -kInfinity);
    else if (~allowed)
      for (int64_t id = first; id < last; ++id) logits[id] = is_allowed(settings, id) ? logits[id] : -kInfinity;
  }
}

void process_logits(const ProcessLogitsParams& p, Context& context) {
  const Range mine = own_rows(p, context);
  int32_t* const counts = context.scratch<int32_t>(p.vocabulary);
  for (int64_t row = mine.begin; counts && row < mine.end; ++row) {
    const SampleSettings& settings = p.settings[row];
    float* const logits = p.out + row * p.vocabulary;
    if (p.out != p.logits) std::copy_n(p.logits + row * p.vocabulary, p.vocabulary, logits);
    apply_penalties(logits, p.vocabulary, settings, counts);
    for_valid_ids(settings.bias_ids, settings.bias_count, p.vocabulary,
                  [&](int32_t id, int64_t index) { logits[id] = biased(logits[id], settings.bias_values[index]); });
    for_valid_ids(settings.banned_ids, settings.banned_count, p.vocabulary,
                  [&](int32_t id, int64_t) { logits[id] = -kInfinity; });
    if (settings.mask) apply_mask(logits, p.vocabulary, settings);
  }
}

void logprobs(const LogprobsParams& p, Context& context) {
  const Range mine = own_rows(p, context);
  SampleSettings unscaled{};
  unscaled.temperature = 1;
  for (int64_t row = mine.begin; row < mine.end; ++row) {
    const int64_t count = std::min(p.settings[row].top_logprobs, p.vocabulary);
    void* scratch = context.scratch_bytes(Row::scratch_bytes(p.vocabulary));
    if (count < 0 || p.token_ids[row] < 0 || !scratch) continue;
    Row(p.logits + row * p.vocabulary, p.vocabulary, unscaled, scratch)
        .write_logprobs(p.token_ids[row], count, p.logprobs + row * (1 + kMaxTopLogprobs),
                        p.top_ids + row * kMaxTopLogprobs);
  }
}

void scale_logits(const ScaleLogitsParams& p, Context& context) {
  const Range mine = context.share((p.step ? p.step->count : p.rows) * p.vocabulary);
  float* x = p.logits + mine.begin;
  const float scale = p.scale, cap = p.soft_cap;
  for_vectors(mine.end - mine.begin, [&](int64_t i, int n) {
    const vf scaled = load(x + i, n) * scale;
    store(x + i, cap > 0 ? soft_capped(scaled, cap) : scaled, n);
  });
}

FI_KERNEL(process_logits_fp32, ProcessLogitsParams, process_logits);
FI_KERNEL(sample_fp32, SampleParams, sample);
FI_KERNEL(logprobs_fp32, LogprobsParams, logprobs);
FI_KERNEL(scale_logits_fp32, ScaleLogitsParams, scale_logits);

}  // namespace
}  // namespace fi
