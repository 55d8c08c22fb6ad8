// The stages of the attribute op, and the buffers that pass between them.
//
// Forward:  similarity_forward -> Saved -> fusion_forward
// Backward: fusion_backward -> Pulls -> similarity_backward -> Reductions
#pragma once

#include "cuda/pair_tiles.cuh"
#include "cuda/reductions.h"
#include "math/arguments.h"

namespace leadnet::cuda {

// The saved buffer, as [B][Q + 1][N + 3][C]. A query's rows hold its similarities, its inverse
// norms and its two Normaliser parts. The extra query's hold the keys' inverse norms, then zeros.
template <class T>
struct Saved {
  const AttributeArgs& a;
  int b;

  LEADNET_DEVICE T* row(int q, int n) const {
    return static_cast<T*>(a.saved) + ((b * (a.Q + 1) + q) * (a.N + 3) + n) * a.C;
  }
  LEADNET_DEVICE T* similarities(int q, int n) const { return row(q, n); }
  LEADNET_DEVICE T* query_inverse_norms(int q) const { return row(q, int(a.N)); }
  LEADNET_DEVICE T* tops(int q) const { return row(q, int(a.N) + 1); }
  LEADNET_DEVICE T* log_sums(int q) const { return row(q, int(a.N) + 2); }
  LEADNET_DEVICE T* key_inverse_norms(int n) const { return row(int(a.Q), n); }
};

// A record holds what one query needs for one tile of keys under one attribute: a pull weight for
// each key, then minus the query's radial multiple.
constexpr int kRecord = kTileKeys + 1;
constexpr int kWarpQueries = 16;

struct Pulls {
  void* records;  // [B][key tiles][C][padded_queries][kRecord], zero where padded; null if unwanted
  void* key_sums;  // [B][parts][N][C]: parts of Σ_q g sim; null if keys are not normalised
  int padded_queries, parts;
};

LEADNET_HD bool rows_are_mapped(const AttributeArgs& a) { return a.in.query.size[2] > 1; }

LEADNET_DEVICE uint32_t dropout_key(const AttributeArgs& a, int64_t seed, int b, int c,
                                    bool of_query, int row) {
  return dropout_row_key(seed, of_query ? Side::query : Side::key,
                         (b * (of_query ? a.Q : a.N) + row) * a.C + c);
}

// Row c of the scale or of the shift. An absent one is neutral.
LEADNET_DEVICE Row map_row(const AttributeArgs& a, int c, bool of_scale) {
  const View& map = of_scale ? a.in.scale : a.in.shift;
  return map ? Row::of(map, map.offset(0, 0, c), 3) : Row::constant(of_scale);
}

// None of these takes a B, Q or N of 0, and only fusion_forward a C of 0.
void similarity_forward(Device& device, const AttributeArgs& a);
void fusion_forward(Device& device, const AttributeArgs& a);
Pulls fusion_backward(Device& device, const AttributeArgs& a, Reductions& reductions);
void similarity_backward(Device& device, const AttributeArgs& a, const Pulls& pulls,
                         Reductions& reductions);

}  // namespace leadnet::cuda
