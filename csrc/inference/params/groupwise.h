// The groupwise weight formats (weights/groupwise.py): weight = row scale * (group scale * level + group offset).
//
// A stored row is a sequence of 32-bit words. Each block of 64 inputs has its runs of codes, then an fp16 scale for
// each group, and then any fp16 offsets. A run has the codes of 16 or 32 inputs:
//   8 bits        a byte for each;
//   4 to 6 bits   a word for each 8 inputs, with the first four in its low nibbles and the others in its high ones.
//                 With 5 or 6 bits, one more word follows: its byte j has the high bits of inputs j, 4 + j, 8 + j and
//                 so on, from its lowest bits up.
// A code's level is looked up in a table, or is the code less half the range of codes.
#pragma once

#include "kernel.h"

namespace fi {

enum LevelTable { kNoTable, kIq4Table, kFp4Table };

FI_SHARED constexpr int table_level(LevelTable table, int code) {
  constexpr int8_t kIq4[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113};
  constexpr int8_t kFp4[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};
  return table == kIq4Table ? kIq4[code] : kFp4[code];
}

struct GroupwiseFormat {
  int bits, group;
  bool has_offsets;
  LevelTable table;

  FI_SHARED constexpr int run_inputs() const { return group < 32 ? group : 32; }
  FI_SHARED constexpr int run_words() const { return run_inputs() * bits / 32; }
  FI_SHARED constexpr int block_groups() const { return 64 / group; }
  FI_SHARED constexpr int code_words() const { return 2 * bits; }
  FI_SHARED constexpr int block_words() const { return code_words() + block_groups() * (1 + has_offsets) / 2; }
};

constexpr int kGroupwiseVariants = 11;

// Returns the format that the params' `variant` names.
FI_SHARED constexpr GroupwiseFormat groupwise_format(int64_t variant) {
  constexpr GroupwiseFormat kFormats[kGroupwiseVariants] = {
      {4, 32, false, kNoTable},   // Q4_0; symmetric GPTQ
      {4, 32, false, kIq4Table},  // IQ4_NL, IQ4_XS
      {4, 32, false, kFp4Table},  // MXFP4
      {4, 64, true, kNoTable},    // AWQ
      {4, 32, true, kNoTable},    // Q4_1, Q4_K
      {4, 16, true, kNoTable},    // Q2_K, Q3_K
      {5, 32, true, kNoTable},    // Q5_0, Q5_1, Q5_K
      {6, 16, false, kNoTable},   // Q6_K
      {6, 16, true, kNoTable},    // Q4_K or Q5_K stacked with Q6_K
      {8, 32, false, kNoTable},   // Q8_0, FP8
      {8, 16, true, kNoTable},    // Any other mixture
  };
  return kFormats[variant];
}

}  // namespace fi
