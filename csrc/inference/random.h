// Dropout's random numbers: a function of the seed, the row and the column, so that no back end, thread count or launch
// shape changes them. ops/dropout.py computes the same numbers in torch.
#pragma once

#include <cstdint>

#include "kernel.h"

namespace fi {

// A keyed permutation of 32-bit words; `Word` is uint32_t or a vector of them. Philox would take twenty widening
// multiplications, which cost SIMD units more than the softmax does. The constants are from Wellons' hash prospector.
template <class Word>
FI_SHARED Word scramble(Word x, uint32_t first_key, uint32_t second_key) {
  x += first_key;
  x = (x ^ (x >> 16)) * 0x21f0aaadu ^ second_key;
  x = (x ^ (x >> 15)) * 0x735a2d97u;
  return x ^ (x >> 15);
}

struct RowRandom {
  uint32_t first_key, second_key;

  // `row` counts the rows of the contiguous output.
  FI_SHARED RowRandom(const int64_t* seed, int64_t row)
      : first_key(scramble(uint32_t(row), uint32_t(seed[0]), uint32_t(seed[1] ^ (row >> 32)))),
        second_key(scramble(first_key, uint32_t(seed[1]), uint32_t(seed[0]))) {}

  // Returns a uniform integer in [0, 2^24).
  template <class Word>
  FI_SHARED Word draw(Word column) const { return scramble(column, first_key, second_key) >> 8; }
};

}  // namespace fi
