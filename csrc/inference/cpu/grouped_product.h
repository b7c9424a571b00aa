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
// An expert with more rows is taken in several groups, since each thread encodes a group's rows in memory of its own.
constexpr int64_t kMaxGroupRows = 256;

// Rows of `out` that belong to one expert.
struct RowGroup {
  int64_t expert, first_row, rows;

  int64_t panel_cost() const { return rows + kReadCostRows; }
};

// One thread's part of a grouped product.
template <class F>
class GroupedGemm {
  using Block = typename F::Block;

 public:
  GroupedGemm(const GroupedParams& p, Context& context)
      : p_(p), context_(context), panels_(ceil_div(p.outputs, p.gated ? kPanel / 2 : kPanel)) {}

  void run() {
    int64_t groups = 0, total_cost = 0, most_rows = 0;
    for_groups([&](RowGroup group) {
      ++groups, total_cost += group.panel_cost(), most_rows = std::max(most_rows, group.rows);
    });
    if (groups == 0) return;

    // The work is cut into items of equal cost, one for each panel.
    const int64_t items = groups * panels_;
    const auto costs = [&](Range part) {
      return Range{part.begin * total_cost / groups, part.end * total_cost / groups};
    };
    // So few rows are memory-bound, and every thread gets the same bandwidth, so a static split is enough.
    if (most_rows <= 2) return multiply(costs(context_.share(items)));
    if (p_.sources) encode_tokens();
    for (Range part; part = context_.claim(items, kMaxClaimedPanels), part.begin < part.end;) multiply(costs(part));
  }

 private:
  template <class Visit>
  void for_groups(Visit visit) const {
    for (int64_t expert = 0; expert < p_.experts; ++expert)
      for (int64_t row = p_.offsets[expert], end = p_.offsets[expert + 1], rows; row < end; row += rows) {
        rows = even_part(end - row, kMaxGroupRows);
        visit(RowGroup{expert, row, rows});
      }
  }

  // Normalises, rotates and rounds each token once, for all of its experts.
  void encode_tokens() {
    const int64_t tokens = 1 + *std::max_element(p_.sources, p_.sources + p_.offsets[p_.experts]);
    encoded_ = static_cast<Block*>(context_.shared_bytes(tokens * ceil_div(p_.inputs, kBlock) * sizeof(Block)));
    if (encoded_) Gemm<F>(p_, tokens, 1).encode_rows(context_.share(tokens), encoded_);
    context_.barrier();
  }

  // With all panels laid end to end, each as long as its cost, multiplies those that begin within `costs`.
  void multiply(Range costs) {
    int64_t start = 0;
    for_groups([&](RowGroup group) {
      const auto panel_at = [&](int64_t at) {
        return std::min(ceil_div(std::max<int64_t>(at - start, 0), group.panel_cost()), panels_);
      };
      const int64_t end = start + group.panel_cost() * panels_;
      if (start < costs.end && end > costs.begin) {
        const Range panels{panel_at(costs.begin), panel_at(costs.end)};
        if (panels.begin < panels.end && prepare(group, panels.begin)) gemm_->multiply_alone(panels);
      }
      start = end;
    });
  }

  // Makes `gemm_` that of `group`, unless it already is. Returns false if memory ran out.
  bool prepare(RowGroup group, int64_t first_panel) {
    if (group.first_row == prepared_row_) return true;
    const int64_t first_row = group.first_row, first_output = group.expert * p_.stride * (1 + p_.gated);
    const int64_t skipped_bytes = first_output / kPanel * panel_bytes<F>(ceil_div(p_.inputs, kBlock));
    expert_params_ = p_;
    expert_params_.weight = static_cast<const char*>(p_.weight) + skipped_bytes;
    expert_params_.out += first_row * p_.out_stride;
    if (p_.scales) expert_params_.scales += first_output;
    if (p_.bias) expert_params_.bias += first_output;
    if (!p_.sources) expert_params_.x += first_row * p_.inputs;
    gemm_.emplace(expert_params_, group.rows, 1, p_.sources ? p_.sources + first_row : nullptr);
    prepared_row_ = gemm_->prepare_alone(context_, first_panel, encoded_) ? first_row : -1;
    return prepared_row_ == first_row;
  }

  const GroupedParams& p_;
  Context& context_;
  const int64_t panels_;      // Panels in one expert.
  Block* encoded_ = nullptr;  // The tokens, if the team has encoded them.
  int64_t prepared_row_ = -1;  // The first row of the group that `gemm_` is for.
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
