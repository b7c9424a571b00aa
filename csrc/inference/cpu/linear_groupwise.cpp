// Linear layers on the codes of quantized checkpoints.
#include "cpu/grouped_product.h"
#include "cpu/groupwise.h"
#include "cpu/product.h"

namespace fi {
namespace {

void groupwise_linear(const LinearParams& p, Context& context) {
  with_groupwise(p.variant, [&](auto format) { linear<decltype(format)>(p, context); });
}

void groupwise_experts(const GroupedParams& p, Context& context) {
  with_groupwise(p.variant, [&](auto format) { grouped_linear<decltype(format)>(p, context); });
}

FI_KERNEL(linear_groupwise, LinearParams, groupwise_linear);
FI_KERNEL(grouped_linear_groupwise, GroupedParams, groupwise_experts);

}  // namespace
}  // namespace fi
