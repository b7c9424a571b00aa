// The experts' GEMMs. An expert has too few rows and panels to be worth a team and its barriers, so the panels of all
// the experts form one list of work, and each thread multiplies its runs of that list alone.
#pragma once

#include <optional>

#include "cpu/product.h"

namespace fi {
namespace {

// Reading a panel from memory takes about as long as multiplying it by this many rows.
constexpr int64_t kReadCostRows = 4;
// A thread claims at most the work of this many average panels at a time.
constexpr int64_t kMaxClaimedPanels = 32;

// One thread's part of a grouped product.
template <class F>
class GroupedGemm {
  using Block = typename F::Block;

 public:
  GroupedGemm(const GroupedParams& p, Context& context)
      : p_(p), context_(context), panels_(ceil_div(p.outputs, p.gated ? kPanel / 2 : kPanel)) {}

  void run() {
    int64_t used_experts = 0, total_cost = 0, most_rows = 0;
    for (int64_t expert = 0; expert < p_.experts; ++expert)
      used_experts += rows(expert) > 0, total_cost += cost(expert), most_rows = std::max(most_rows, rows(expert));
    if (used_experts == 0) return;

    // The work is cut into items of equal cost, one for each panel.
    const int64_t items = used_experts * panels_;
    const auto costs = [&](Range part) {
      return Range{part.begin * total_cost / used_experts, part.end * total_cost / used_experts};
    };
    // So few rows are memory-bound, and every thread gets the same bandwidth, so a static split is enough.
    if (most_rows <= 2) return multiply(costs(context_.share(items)));
    if (p_.sources) encode_tokens();
    for (Range part; part = context_.claim(items, kMaxClaimedPanels), part.begin < part.end;) multiply(costs(part));
  }

 private:
  int64_t rows(int64_t expert) const { return p_.offsets[expert + 1] - p_.offsets[expert]; }

  // Returns the cost of one of the expert's panels.
  int64_t cost(int64_t expert) const { return rows(expert) ? rows(expert) + kReadCostRows : 0; }

  // Normalises, rotates and rounds each token once, for all of its experts.
  void encode_tokens() {
    const int64_t tokens = 1 + *std::max_element(p_.sources, p_.sources + p_.offsets[p_.experts]);
    encoded_ = static_cast<Block*>(context_.shared_bytes(tokens * ceil_div(p_.inputs, kBlock) * sizeof(Block)));
    if (encoded_) Gemm<F>(p_, tokens, 1).encode_rows(context_.share(tokens), encoded_);
    context_.barrier();
  }

  // With all panels laid end to end, each as long as its cost, multiplies those that begin within `costs`.
  void multiply(Range costs) {
    for (int64_t expert = 0, start = 0; expert < p_.experts && start < costs.end; start += cost(expert++) * panels_) {
      if (rows(expert) == 0 || start + cost(expert) * panels_ <= costs.begin) continue;
      const auto panel_at = [&](int64_t at) {
        return std::min(ceil_div(std::max<int64_t>(at - start, 0), cost(expert)), panels_);
      };
      const Range panels{panel_at(costs.begin), panel_at(costs.end)};
      if (panels.begin < panels.end && prepare(expert, panels.begin)) gemm_->multiply_alone(panels);
    }
  }

  // Makes `gemm_` that of `expert`, unless it already is. Returns false if memory ran out.
  bool prepare(int64_t expert, int64_t first_panel) {
    if (expert == prepared_expert_) return true;
    const int64_t first_row = p_.offsets[expert], first_output = expert * p_.stride * (1 + p_.gated);
    const int64_t skipped_bytes = first_output / kPanel * panel_bytes<F>(ceil_div(p_.inputs, kBlock));
    expert_params_ = p_;
    expert_params_.weight = static_cast<const char*>(p_.weight) + skipped_bytes;
    expert_params_.out += first_row * p_.outputs;
    if (p_.scales) expert_params_.scales += first_output;
    if (p_.bias) expert_params_.bias += first_output;
    if (!p_.sources) expert_params_.x += first_row * p_.inputs;
    gemm_.emplace(expert_params_, rows(expert), 1, p_.sources ? p_.sources + first_row : nullptr);
    prepared_expert_ = gemm_->prepare_alone(context_, first_panel, encoded_) ? expert : -1;
    return prepared_expert_ == expert;
  }

  const GroupedParams& p_;
  Context& context_;
  const int64_t panels_;      // Panels in one expert.
  Block* encoded_ = nullptr;  // The tokens, if the team has encoded them.
  int64_t prepared_expert_ = -1;
  LinearParams expert_params_;
  std::optional<Gemm<F>> gemm_;
};

template <class F, class Exact = F>
void grouped_linear(const GroupedParams& p, Context& context) {
  if (p.exact) GroupedGemm<Exact>(p, context).run();
  else GroupedGemm<F>(p, context).run();
}

}  // namespace
}  // namespace fi
