// Linear layers on floating-point weights.
#include "cpu/conv_product.h"
#include "cpu/grouped_product.h"
#include "cpu/product.h"

namespace fi {
namespace {

#if defined(__AVX512BF16__)
using NarrowBf16 = DotBf16;
#else
using NarrowBf16 = WideBf16;
#endif

FI_KERNEL(linear_fp32, LinearParams, linear<FloatWeights<float>>);
FI_KERNEL(linear_fp16, LinearParams, linear<FloatWeights<fp16>>);
FI_KERNEL(linear_bf16, LinearParams, linear<NarrowBf16, WideBf16>);
FI_KERNEL(grouped_linear_fp32, GroupedParams, grouped_linear<FloatWeights<float>>);
FI_KERNEL(grouped_linear_fp16, GroupedParams, grouped_linear<FloatWeights<fp16>>);
FI_KERNEL(grouped_linear_bf16, GroupedParams, grouped_linear<NarrowBf16, WideBf16>);
FI_KERNEL(conv_product_fp32, ConvProductParams, conv_product<FloatWeights<float>>);
FI_KERNEL(conv_product_fp16, ConvProductParams, conv_product<FloatWeights<fp16>>);
FI_KERNEL(conv_product_bf16, ConvProductParams, conv_product<NarrowBf16, WideBf16>);

}  // namespace
}  // namespace fi
