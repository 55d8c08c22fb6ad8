// What each kernel is given. ops/ checks the tensors, allocates the outputs and fills these in.
//
// `accumulator` is f32 or f64; plain pointers are dense, on the device, and of that type unless
// typed. Any size may be 0. A kernel writes every element of every output, and of each gradient
// whose view is not null. Gradients have their input's dtype.
#pragma once

#include "math/average.h"
#include "math/dropout.h"
#include "math/fusion.h"
#include "math/gate.h"
#include "math/left_out.h"
#include "math/similarity.h"
#include "math/triplet.h"
#include "math/view.h"

namespace leadnet {

// From a 0-d tensor if there is one.
template <class T>
LEADNET_HD T inverse_temperature(const View& temperature, double fixed) {
  return 1 / (temperature ? temperature.load<T>(0) : T(fixed));
}

struct AttributeTensors {
  View query, key;    // [B, Q or N, C, D]; C is broadcast unless the rows are already mapped
  View scale, shift;  // [1, 1, C, D]; never a scale with mapped rows
  // All on the axes [B, Q, N, C]:
  View kappa_query, kappa_key, bias, tau, log_context, temperature;
};

struct AttributeArgs {
  int64_t B, Q, N, C, D;
  DType accumulator;
  Metric metric;
  Fusion fusion;
  double fixed_temperature;  // used when there is no temperature tensor
  Dropout dropout;
  AttributeTensors in;
  // [B, Q, N, 1], or [B, Q, N, C] under Fusion::none. Forward: the dense output, in the
  // accumulator's type. Backward: its gradient.
  View out;
  // saved_size() accumulators that the forward passes to the backward, in the back end's own
  // layout. Null if no backward will follow.
  void* saved;
  AttributeTensors grad;  // backward only

  LEADNET_HD int64_t saved_size() const { return B * C * (N + 3) * (Q + 1); }
};

// A kept label outside 0..N-1 is an error on the CPU, and makes its episode's means NaN on CUDA.
struct PrototypeArgs {
  int64_t B, M, N, D;
  DType accumulator;
  View support;  // [B, M, D]
  RowLabels rows;
  View mean;       // [B, N, D]. Forward: dense, accumulator. Backward: its gradient.
  int64_t* count;  // [B, N]; the backward reads it
  View grad_support;
  bool totals;  // forward only: `mean` receives the sums
};

// A kept label outside 0..N-1 is an error on the CPU, and gives NaN on CUDA.
struct LeftOutArgs {
  int64_t B, M, N, C, E;
  DType accumulator;
  Metric metric;
  double fixed_temperature;
  View similarity;           // [B, M, N, C]
  View support, prototypes;  // [B, M or N, C, E]
  View temperature;          // 0-d
  RowLabels rows, count;     // count is [B, N]
  View out;                  // [B, M, C]. Forward: dense, accumulator. Backward: its gradient.
  View grad_similarity, grad_support, grad_temperature;
  void* shares;  // if not null, [B, M, C, E]: each row's part in the gradient of its prototype
};

// distances[b, m, r] between unit rows. Rows that are not kept count as zero rows.
struct DistanceArgs {
  int64_t B, M, R, D;
  DType accumulator;
  Distance distance;
  View rows, refs;   // [B, M, D], [B, R, D]
  bool self;         // refs is rows
  RowLabels labels;  // only the mask is read, and only if `self`
  void* distances;
};

// Two steps: count_triplets fills `ends` and returns the total, or any number above `limit` as
// soon as it knows; list_triplets writes what Window::lists accepts, sorted.
struct MineArgs {
  int64_t M, R;
  DType accumulator;
  Kind kind;
  double margin;
  View distances;  // [M, R]
  RowLabels anchors, refs;
  bool self;  // the references are the anchors, so a row is not its own positive
  int64_t limit;
  int64_t* ends;  // [M]: the number of triplets up to and including each anchor
  int64_t *anchor, *positive, *negative;
};

// The mean hinge over Window::of_hinges. Any NaN distance makes the loss and its gradient NaN.
struct LossArgs {
  DistanceArgs pairs;  // B = 1. The forward fills the distances; the backward reads them.
  Kind kind;
  double margin;
  View loss;       // 0-d. Forward: accumulator. Backward: its gradient.
  int64_t* count;  // the number of hinges; the backward reads it
  View grad_rows;
};

// Semi-hard triplets among the kept rows, by Window::holds. An episode with a NaN distance on the
// diagonal has NaN sums, counts of 0 and NaN gradients. So has one, on CUDA, with a kept label
// outside 0..G-1 under one_vs_rest; on the CPU that is an error.
struct PoolArgs {
  DistanceArgs pairs;  // The forward fills the distances; the backward reads them.
  int64_t G, H;
  DType accumulator;  // the tables'; pairs.accumulator is the embeddings'
  double margin;
  bool one_vs_rest;
  View tables[3];  // anchor, positive, negative: [B, M, H]
  View pooled;     // [B, G, H]. Forward: dense, accumulator. Backward: its gradient.
  int64_t* count;  // [B, G]; forward only
  View grad_tables[3];
};

// relu(query[q] + key[n]), summed over the kept keys with the query's label, or if `gated`
// weighed, for every key, into sigmoid(weight · hidden + bias).
struct PairArgs {
  int64_t B, Q, N, H;
  DType accumulator;
  bool gated;
  View query, key;                     // [B, Q or N, H]
  View weight, bias;                   // if gated: [1, 1, H], and 0-d or absent
  RowLabels query_labels, key_labels;  // unless gated
  View out;        // [B, Q, N] if gated, else [B, Q, H]. Forward: dense, accumulator. Backward: its
                   // gradient.
  void* slope;     // if gated, the sigmoid's, [B, Q, N]; the backward reads it
  int64_t* count;  // unless gated, [B, Q]; forward only
  View grad_query, grad_key, grad_weight, grad_bias;
};

struct AverageTensors {
  View similarity;   // [B, Q, N, C]
  View values;       // [B, 1, N, V]
  View bias;         // broadcasts to [B, Q, N, C]
  View temperature;  // 0-d
};

struct AverageArgs {
  int64_t B, Q, N, C, V;
  DType accumulator;
  double fixed_temperature;
  AverageTensors in, grad;
  View out;  // [B, Q, C, V]. Forward: dense, accumulator, not empty. Backward: its gradient.
};

}  // namespace leadnet
