// leadnet::unit_distances, mine_triplets, triplet_loss and triplet_pool, and their backwards.
#pragma once

#include "ops/tensors.h"

namespace leadnet::ops {

inline DistanceArgs parse_pairs(const Call& call, const Tensor& rows, const Optional& refs,
                                int64_t distance) {
  DistanceArgs a{};
  a.B = call.batch();
  a.M = extent("embeddings", rows, 2);
  a.R = refs ? extent("ref_embeddings", *refs, 2) : a.M;
  a.D = extent("embeddings", rows, 1);
  a.distance = enumerator("distance", distance, Distance::cosine);
  a.rows = call.exact("embeddings", rows, {a.B, a.M, a.D});
  a.refs = refs ? call.exact("ref_embeddings", *refs, {a.B, a.R, a.D}) : a.rows;
  a.self = !refs;
  a.accumulator = accumulator_of({&a.rows, &a.refs});
  return a;
}

inline Tensor new_distances(const Call& call, DistanceArgs& a) {
  Tensor distances = call.empty({a.B, a.M, a.R}, scalar_type(a.accumulator));
  a.distances = distances.data_ptr();
  return distances;
}

inline void use_distances(const Call& call, DistanceArgs& a, const Tensor& distances) {
  a.distances = call.dense("distances", distances, scalar_type(a.accumulator), a.B * a.M * a.R);
}

template <class Backend>
Tensor unit_distances(Tensor rows, Optional refs, int64_t distance) {
  const Call call(rows, 2);
  DistanceArgs a = parse_pairs(call, rows, refs, distance);
  Tensor distances = new_distances(call, a);
  Backend(rows).unit_distances(a);
  return distances;
}

template <class Backend>
std::tuple<Tensor, Tensor, Tensor> mine_triplets(Tensor distances, Tensor labels,
                                                 Optional ref_labels, double margin, int64_t kind,
                                                 int64_t limit) {
  require(distances.dim() == 2, "distances", "must be a matrix");
  const Call call(distances, 2);
  MineArgs a{};
  a.M = distances.size(0);
  a.R = distances.size(1);
  a.kind = enumerator("kind", kind, Kind::easy);
  a.margin = margin;
  a.distances = call.exact("distances", distances, {a.M, a.R});
  a.accumulator = accumulator_of({&a.distances});
  a.anchors = call.row_labels(labels, std::nullopt, a.M);
  a.refs = call.row_labels(ref_labels.value_or(labels), std::nullopt, a.R);
  a.self = !ref_labels;
  require(!a.self || a.M == a.R, "distances", "must be square without ref_labels");
  a.limit = limit;
  Tensor ends = call.flat(a.M, ScalarType::Long);
  a.ends = static_cast<int64_t*>(ends.data_ptr());

  Backend backend(distances);
  const int64_t total = backend.count_triplets(a);
  if (total > limit) {
    throw std::invalid_argument(
        "more than " + std::to_string(limit) + " triplets qualify: too many to list in memory." +
        " Mine fewer rows of embeddings at a time, narrow the margin, or use triplet_loss," +
        " which never lists them");
  }
  const auto column = [&](int64_t*& data) {
    Tensor indices = call.flat(total, ScalarType::Long);
    data = static_cast<int64_t*>(indices.data_ptr());
    return indices;
  };
  std::tuple out{column(a.anchor), column(a.positive), column(a.negative)};
  if (total > 0) backend.list_triplets(a);
  return out;
}

inline LossArgs parse_loss(const Call& call, const Tensor& embeddings, const Tensor& labels,
                           double margin, int64_t kind, int64_t distance) {
  require(embeddings.dim() == 2, "embeddings", "must be a matrix");
  LossArgs a{};
  a.pairs = parse_pairs(call, embeddings, std::nullopt, distance);
  a.pairs.labels = call.row_labels(labels, std::nullopt, a.pairs.M);
  a.kind = enumerator("kind", kind, Kind::easy);
  a.margin = margin;
  return a;
}

template <class Backend>
std::tuple<Tensor, Tensor, Tensor> triplet_loss(Tensor embeddings, Tensor labels, double margin,
                                                int64_t kind, int64_t distance) {
  const Call call(embeddings, 2);
  LossArgs a = parse_loss(call, embeddings, labels, margin, kind, distance);
  Tensor loss = call.scalar(scalar_type(a.pairs.accumulator));
  Tensor count = call.scalar(ScalarType::Long), distances = new_distances(call, a.pairs);
  a.loss = call.exact("loss", loss, {});
  a.count = static_cast<int64_t*>(count.data_ptr());
  Backend(embeddings).loss_forward(a);
  return {loss, count, distances};
}

template <class Backend>
std::vector<Tensor> triplet_loss_backward(Tensor grad, int64_t needs, Tensor count,
                                          Tensor distances, Tensor embeddings, Tensor labels,
                                          double margin, int64_t kind, int64_t distance) {
  const Call call(embeddings, 2);
  LossArgs a = parse_loss(call, embeddings, labels, margin, kind, distance);
  use_distances(call, a.pairs, distances);
  a.loss = call.exact("grad", grad, {});
  a.count = call.dense<int64_t>("count", count, ScalarType::Long, 1);
  std::vector<Tensor> grads;
  a.grad_rows = call.gradient(grads, needs & 1, embeddings, {1, a.pairs.M, a.pairs.D});
  if (a.grad_rows) Backend(embeddings).loss_backward(a);
  return grads;
}

inline PoolArgs parse_pool(const Call& call, const Tensor (&tables)[3], const Tensor& embeddings,
                           const Tensor& labels, const Optional& mask, double margin,
                           int64_t one_vs_rest) {
  require(one_vs_rest >= 0, "one_vs_rest", "must not be negative");
  PoolArgs a{};
  a.pairs = parse_pairs(call, embeddings, std::nullopt, int64_t(Distance::unit_euclidean));
  a.pairs.labels = call.row_labels(labels, mask, a.pairs.M);
  a.one_vs_rest = one_vs_rest > 0;
  a.G = a.one_vs_rest ? one_vs_rest : 1;
  a.H = extent("anchor", tables[0], 1);
  a.margin = margin;
  const char* names[3] = {"anchor", "positive", "negative"};
  for (int i = 0; i < 3; ++i) {
    a.tables[i] = call.exact(names[i], tables[i], {a.pairs.B, a.pairs.M, a.H});
  }
  a.accumulator = accumulator_of({&a.tables[0], &a.tables[1], &a.tables[2]});
  return a;
}

template <class Backend>
std::tuple<Tensor, Tensor, Tensor> triplet_pool(Tensor anchor, Tensor positive, Tensor negative,
                                                Tensor embeddings, Tensor labels, Optional mask,
                                                double margin, int64_t one_vs_rest) {
  const Call call(embeddings, 2);
  const Tensor tables[3] = {anchor, positive, negative};
  PoolArgs a = parse_pool(call, tables, embeddings, labels, mask, margin, one_vs_rest);
  const Sizes shape = {a.pairs.B, a.G, a.H};
  Tensor pooled = call.empty(shape, scalar_type(a.accumulator));
  Tensor count = call.empty({a.pairs.B, a.G}, ScalarType::Long);
  Tensor distances = new_distances(call, a.pairs);
  a.pooled = call.exact("pooled", pooled, shape);
  a.count = static_cast<int64_t*>(count.data_ptr());
  Backend(embeddings).pool_forward(a);
  return {pooled, count, distances};
}

template <class Backend>
std::vector<Tensor> triplet_pool_backward(Tensor grad, int64_t needs, Tensor /*count*/,
                                          Tensor distances, Tensor anchor, Tensor positive,
                                          Tensor negative, Tensor embeddings, Tensor labels,
                                          Optional mask, double margin, int64_t one_vs_rest) {
  const Call call(embeddings, 2);
  const Tensor tables[3] = {anchor, positive, negative};
  PoolArgs a = parse_pool(call, tables, embeddings, labels, mask, margin, one_vs_rest);
  use_distances(call, a.pairs, distances);
  a.pooled = call.exact("grad", grad, {a.pairs.B, a.G, a.H});
  std::vector<Tensor> grads;
  for (int i = 0; i < 3; ++i) {
    a.grad_tables[i] = call.gradient(grads, needs >> i & 1, tables[i], {a.pairs.B, a.pairs.M, a.H});
  }
  Backend(embeddings).pool_backward(a);
  return grads;
}

}  // namespace leadnet::ops
