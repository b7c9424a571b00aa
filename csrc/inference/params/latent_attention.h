// Latent attention runs on the grouped GEMM, the rotary kernel and the attention kernel. These kernels move its
// activations between them. A buffer that is sorted by head has head h of token t in row h * step->count + t.
#pragma once

#include "kernel.h"
#include "params/step.h"

namespace fi {

// Copies `size` channels of each head: to `by_head` if `offsets` is not null, and otherwise from it.
struct RegroupHeadsParams {
  const Step* step;
  int64_t rows, heads, size, stride;
  float* by_token;   // [rows, heads, stride]
  float* by_head;    // [heads * rows, size], sorted by head.
  int32_t* offsets;  // [heads + 1]: receives each head's first row of `by_head`, and then the count of rows.

  FI_FIELDS(step, rows, heads, size, stride, by_token, by_head, offsets)
};

// Assembles each token's query heads and its one key head. Each has the channels that are yet to be rotated, and then
// the absorbed query or the latent after its RMSNorm.
struct LatentHeadsParams {
  const Step* step;
  int64_t rows, heads, query_size, rotary_size, latent_size;
  int64_t interleaved;      // The inputs have each pair to rotate side by side. `qkv` always has them in two halves.
  const float* queries;     // [rows, heads, query_size]: each head ends with its channels to rotate.
  const float* absorbed;    // [heads * rows, latent_size], sorted by head.
  const float* compressed;  // [rows, latent_size + rotary_size]
  const float* gain;        // [latent_size]
  float epsilon;
  float* qkv;  // [rows, heads + 1, rotary_size + latent_size]

  FI_FIELDS(step, rows, heads, query_size, rotary_size, latent_size, interleaved, queries, absorbed, compressed, gain,
            epsilon, qkv)
};

// Where one head of `qkv` comes from, and where it goes. The key is head number p.heads.
struct LatentHead {
  const float *rotary, *latent;
  float* out;
  bool is_key;

  FI_SHARED LatentHead(const LatentHeadsParams& p, int64_t t, int64_t head) {
    const int64_t size = p.rotary_size + p.latent_size;
    is_key = head == p.heads;
    latent = is_key ? p.compressed + t * size : p.absorbed + (head * p.step->count + t) * p.latent_size;
    rotary = is_key ? latent + p.latent_size : p.queries + (t * p.heads + head + 1) * p.query_size - p.rotary_size;
    out = p.qkv + (t * (p.heads + 1) + head) * size;
  }

  FI_SHARED void copy_pair(const LatentHeadsParams& p, int64_t pair) const {
    const int64_t pairs = p.rotary_size / 2;
    out[pair] = rotary[p.interleaved ? 2 * pair : pair];
    out[pairs + pair] = rotary[p.interleaved ? 2 * pair + 1 : pairs + pair];
  }
};

}  // namespace fi
