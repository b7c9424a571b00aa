// A convolution on the GEMM's tiles. Each thread encodes the windows of a band of frames straight from x, so the
// unfolded input never exists in memory, and then multiplies that band alone.
#pragma once

#include "cpu/product.h"
#include "params/audio.h"

namespace fi {
namespace {

template <class F>
class ConvGemm {
  using Block = typename F::Block;

 public:
  ConvGemm(const ConvProductParams& p, Context& context)
      : p_(p), context_(context), group_channels_(p.channels / p.groups), group_outputs_(p.outputs / p.groups) {
    linear_.inputs = p.taps * group_channels_, linear_.outputs = p.outputs;
    linear_.weight = p.weight, linear_.bias = p.bias, linear_.scales = p.scales, linear_.columns = p.columns;
    linear_.activation = p.activation;
    blocks_ = ceil_div(linear_.inputs, kBlock);
  }

  void run() {
    // A band is held twice, as it is encoded and in tiles, and both should stay in L2 while the weights pass by.
    const int64_t max_rows = std::clamp<int64_t>(kBandBytes / 2 / (blocks_ * sizeof(Block)), kMinRows, kMaxRows);
    const int64_t min_bands = ceil_div(p_.frames, max_rows);
    const int64_t bands = p_.groups >= context_.threads ? min_bands : round_up(min_bands, context_.threads);
    const int64_t band_rows = round_up(ceil_div(p_.frames, bands), kMaxTileRows<F>);

    const size_t window_bytes = blocks_ * kBlock * sizeof(float);
    const size_t staged_bytes = p_.groups > 1 ? band_rows * staged_width() * sizeof(float) : 0;
    const size_t bytes = round_up(window_bytes + staged_bytes + band_rows * blocks_ * sizeof(Block), 64);
    char* memory = static_cast<char*>(context_.shared_bytes(bytes * context_.threads));
    if (!memory) return;
    memory += bytes * context_.thread;
    window_ = reinterpret_cast<float*>(memory), staged_ = reinterpret_cast<float*>(memory + window_bytes);
    encoded_ = reinterpret_cast<Block*>(memory + window_bytes + staged_bytes);

    const int64_t count = ceil_div(p_.frames, band_rows);
    for (Range items; items = context_.claim(count * p_.groups, 1), items.begin < items.end;) {
      const int64_t first = items.begin % count * band_rows;
      multiply({first, std::min(first + band_rows, p_.frames)}, items.begin / count);
    }
  }

 private:
  static constexpr int64_t kMinRows = 48, kMaxRows = 192;

  // A group's outputs may begin and end inside a panel.
  int64_t staged_width() const { return round_up(group_outputs_, kPanel) + kPanel; }

  // Returns the inputs of one output frame and group: in x if they lie side by side there, or else in a copy.
  const float* window(int64_t frame, int64_t group) const {
    const int64_t first = p_.start + frame * p_.stride, width = group_channels_;
    if (p_.groups == 1 && !p_.tap_scales && first >= 0 && first + p_.taps <= p_.x_frames) return p_.x + first * width;
    for (int64_t tap = 0; tap < p_.taps; ++tap) {
      float* const to = window_ + tap * width;
      if (first + tap < 0 || first + tap >= p_.x_frames) {
        std::fill_n(to, width, 0.0f);
        continue;
      }
      const float* const from = p_.x + (first + tap) * p_.channels + group * width;
      const float scale = p_.tap_scales ? p_.tap_scales[tap] : 1;
      for_vectors(width, [&](int64_t i, int n) { store(to + i, load(from + i, n) * scale, n); });
    }
    return window_;
  }

  void multiply(Range frames, int64_t group) {
    const int64_t rows = frames.end - frames.begin, first_output = group * group_outputs_;
    const Range panels{first_output / kPanel, ceil_div(first_output + group_outputs_, kPanel)};
    float* const out = p_.out + frames.begin * p_.outputs;
    LinearParams linear = linear_;
    linear.out = out, linear.out_stride = p_.outputs;
    if (p_.groups > 1) {  // The panels' other outputs belong to other groups, and must not reach `out`.
      const int64_t skipped = panels.begin * kPanel;
      linear.weight = static_cast<const char*>(p_.weight) + panels.begin * panel_bytes<F>(blocks_);
      if (p_.bias) linear.bias += skipped;
      if (p_.scales) linear.scales += skipped;
      linear.outputs = first_output + group_outputs_ - skipped, linear.out = staged_, linear.out_stride = staged_width();
    }
    Gemm<F> gemm(linear, rows, 1);
    for (int64_t row = 0; row < rows; ++row) {
      linear.x = window(frames.begin + row, group);
      gemm.encode_rows({0, 1}, encoded_ + row * blocks_);
    }
    if (!gemm.prepare_alone(context_, 0, encoded_)) return;
    gemm.multiply_alone({0, panels.end - panels.begin});
    for (int64_t row = 0; p_.groups > 1 && row < rows; ++row)
      std::copy_n(staged_ + row * staged_width() + first_output % kPanel, group_outputs_,
                  out + row * p_.outputs + first_output);
  }

  const ConvProductParams& p_;
  Context& context_;
  const int64_t group_channels_, group_outputs_;
  LinearParams linear_{};
  int64_t blocks_;
  float *window_ = nullptr, *staged_ = nullptr;
  Block* encoded_ = nullptr;
};

template <class F, class Exact = F>
void conv_product(const ConvProductParams& p, Context& context) {
  if (p.exact) ConvGemm<Exact>(p, context).run();
  else ConvGemm<F>(p, context).run();
}

}  // namespace
}  // namespace fi
