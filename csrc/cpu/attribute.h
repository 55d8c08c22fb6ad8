// The attribute op: the similarity stage and the fusion stage, spread over threads.
#pragma once

#include "cpu/fusion.h"
#include "cpu/similarity_backward.h"
#include "cpu/similarity_forward.h"

namespace leadnet::cpu {
namespace {

inline bool has_entries(const AttributeArgs& a) { return a.B > 0 && a.Q > 0 && a.N > 0 && a.C > 0; }

// The sheet of a chunk: part of `whole` if there is one, otherwise `scratch`.
template <class T>
Sheet<T> sheet_for(const AttributeArgs& a, void* whole, int64_t b, Range queries,
                   Buffer<T>& scratch) {
  if (whole) return Sheet<T>::of(a, whole, b, queries.begin);
  const int64_t columns = padded<T>(queries.size());
  const int64_t used = streamed_side(a.Q, a.N) == Side::key ? queries.size() : columns;
  return Sheet<T>::laid_out(a, scratch.reserve(Sheet<T>::per_column(a) * used), queries.begin,
                            columns);
}

template <class T>
void attribute_forward(const AttributeArgs& a) {
  if (!has_entries(a)) {
    if (a.saved) std::fill_n(static_cast<T*>(a.saved), a.saved_size(), T(0));
    return fill(a.out, -INFINITY);
  }
  const AttributePlan<T> plan(a, 1);
  const Maps<T> maps(a);
  const Operands<T> operands(a);
  Buffer<T> between_stages;
  void* whole = a.saved || !plan.staged() ? a.saved : between_stages.reserve(a.saved_size());

  parallel(plan.grid.count(), [&](int64_t part) {
    SimilarityForward<T> similarities(a, maps, plan, part);
    FusionStage<T> fusion(a, operands);
    Buffer<T> scratch;
    const Range keys = plan.grid.range(part, kKeys);
    plan.each_chunk(plan.grid, part, [&](int64_t b, Range queries) {
      const Sheet<T> sheet = sheet_for(a, whole, b, queries, scratch);
      plan.each_tile(b, queries, keys, [&](const Tile& tile) { similarities.run(tile, sheet); });
      if (!plan.staged()) fusion.forward(b, queries, sheet);
    });
  });
  if (!plan.staged()) return;
  const Grid grid = plan.fusion_grid();
  parallel(grid.count(), [&](int64_t part) {
    FusionStage<T> fusion(a, operands);
    plan.each_chunk(grid, part, [&](int64_t b, Range queries) {
      fusion.forward(b, queries, Sheet<T>::of(a, whole, b, queries.begin));
    });
  });
}

template <class T>
void attribute_backward(const AttributeArgs& a) {
  const AttributeTensors& g = a.grad;
  if (!has_entries(a)) {
    for (const View* view : {&g.query, &g.key, &g.scale, &g.shift, &g.kappa_query, &g.kappa_key,
                             &g.bias, &g.tau, &g.log_context, &g.temperature}) {
      fill(*view, 0);
    }
    return;
  }
  const AttributePlan<T> plan(a, 2);
  const Grid fusion_grid = plan.fusion_grid();
  const Maps<T> maps(a);
  const Operands<T> operands(a);
  const Operand<T> grad_out(a.out, 0);
  const OperandGradients operand_sums(a, fusion_grid);
  const FeatureGradients<T> feature_sums(a, plan);
  const bool features = g.query || g.key || g.scale || g.shift;
  Buffer<T> between_stages;
  void* whole = plan.staged() ? between_stages.reserve(a.saved_size()) : nullptr;

  if (plan.staged()) {
    parallel(fusion_grid.count(), [&](int64_t part) {
      FusionStage<T> fusion(a, operands);
      plan.each_chunk(fusion_grid, part, [&](int64_t b, Range queries) {
        fusion.backward(b, queries, Sheet<T>::of(a, a.saved, b, queries.begin), grad_out,
                        Sheet<T>::of(a, whole, b, queries.begin), operand_sums, part);
      });
    });
  }
  parallel(plan.grid.count(), [&](int64_t part) {
    SimilarityBackward<T> similarities(a, maps, feature_sums, plan, part);
    FusionStage<T> fusion(a, operands);
    Buffer<T> scratch;
    const Range keys = plan.grid.range(part, kKeys);
    plan.each_chunk(plan.grid, part, [&](int64_t b, Range queries) {
      const Sheet<T> saved = Sheet<T>::of(a, a.saved, b, queries.begin),
                     grad = sheet_for(a, whole, b, queries, scratch);
      if (!plan.staged()) fusion.backward(b, queries, saved, grad_out, grad, operand_sums, part);
      if (!features) return;
      plan.each_tile(b, queries, keys,
                     [&](const Tile& tile) { similarities.run(tile, saved, grad); });
    });
  });
  operand_sums.finish();
  feature_sums.finish();
}

}  // namespace
}  // namespace leadnet::cpu
