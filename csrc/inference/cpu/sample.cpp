// Picks tokens without sorting the vocabulary: the maxima of short runs show where the few candidates are.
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

class Row {
 public:
  Row(const float* logits, int64_t size, const SampleSettings& settings, void* scratch)
      : logits_(logits), size_(size), runs_(ceil_div(size, kRun)), settings_(settings),
        inverse_temperature_(float(std::min(1 / std::max(settings.temperature, 1e-300), 3e38))),
        candidates_(static_cast<Candidate*>(scratch)), tops_(reinterpret_cast<float*>(candidates_ + size)) {}

  static size_t scratch_bytes(int64_t size) {
    return size * sizeof(Candidate) + 2 * ceil_div(size, kRun) * sizeof(float);
  }

  int64_t pick(double uniform) {
    if (!find_tops()) return -1;
    if (settings_.temperature <= 0) {
      const int64_t start = (std::find(tops_, tops_ + runs_, largest_) - tops_) * kRun;
      return std::find(logits_ + start, logits_ + size_, largest_) - logits_;
    }
    const bool cut = settings_.top_k > 0 || settings_.top_p < 1 || settings_.min_p > 0;
    return cut ? pick_among_best(uniform) : pick_among_all(uniform);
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

  bool find_tops() {
    vf unordered{};
    for (int64_t run = 0; run < runs_; ++run) {
      vf top = splat(-kInfinity);
      for_vectors(run_size(run), [&](int64_t i, int n) {
        const vf v = first(load(logits_ + run * kRun + i, n), n, -kInfinity);
        unordered = v == v ? unordered : splat(1.0f);
        top = vmax(top, v);
      });
      tops_[run] = reduce_max(top);
      largest_ = std::max(largest_, tops_[run]);
    }
    return reduce_max(unordered) == 0 && std::isfinite(largest_);
  }

  // Makes the finite logits from `floor` up the candidates, and returns their weight.
  double collect(float floor) {
    double total = 0;
    count_ = 0;
    floor = std::max(floor, std::numeric_limits<float>::lowest());
    for (int64_t run = 0; run < runs_; ++run) {
      if (tops_[run] < floor) continue;
      for (int64_t id = run * kRun, end = id + run_size(run); id < end; ++id)
        if (logits_[id] >= floor) candidates_[count_++] = {logits_[id], int32_t(id)}, total += weight(logits_[id]);
    }
    return total;
  }

  // No more than the k-th largest logit.
  float top_k_floor(int64_t k) const {
    if (k > runs_) return -kInfinity;
    float* copy = tops_ + runs_;
    std::copy_n(tops_, runs_, copy);
    std::nth_element(copy, copy + k - 1, copy + runs_, std::greater<>());
    return copy[k - 1];
  }

  int64_t pick_among_best(double uniform) {
    const int64_t k = settings_.top_k < double(size_) ? int64_t(settings_.top_k) : 0;
    const auto before = [](Candidate a, Candidate b) { return a.logit == b.logit ? a.id < b.id : a.logit > b.logit; };
    double total = 0;
    if (k) {
      collect(top_k_floor(k));
      if (count_ > k) {
        std::nth_element(candidates_, candidates_ + k - 1, candidates_ + count_, before);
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
    std::sort(candidates_, candidates_ + count_, before);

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
  float* tops_;
};

void sample(const SampleParams& p, Context& context) {
  const Range mine = context.share(p.step ? p.step->count : p.rows);
  for (int64_t row = mine.begin; row < mine.end; ++row) {
    float* logits = p.logits + row * p.vocabulary;
    const SampleSettings& settings = p.settings[row];
    for (int i = 0; i < settings.banned_count; ++i)
      if (const int64_t id = int64_t(settings.banned[i]); id >= 0 && id < p.vocabulary) logits[id] = -kInfinity;
    if (void* scratch = context.scratch_bytes(Row::scratch_bytes(p.vocabulary)))
      p.out[row] = Row(logits, p.vocabulary, settings, scratch).pick(settings.uniform);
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

FI_KERNEL(sample_fp32, SampleParams, sample);
FI_KERNEL(scale_logits_fp32, ScaleLogitsParams, scale_logits);

}  // namespace
}  // namespace fi
