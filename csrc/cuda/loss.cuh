// What both directions of the triplet loss share.
#pragma once

#include "cuda/anchors.cuh"
#include "cuda/kernels.h"

namespace leadnet::cuda {

template <class T>
struct LossParameters {
  LossArgs a;
  Window<T> window;

  explicit LossParameters(const LossArgs& a)
      : a(a), window(Window<T>::of_hinges(a.kind, T(a.margin))) {}

  // This block's anchor.
  LEADNET_DEVICE Anchor<T> anchor() const {
    const DistanceArgs& pairs = a.pairs;
    return {Row::at(pairs.distances, kDType<T>, blockIdx.x * pairs.M), pairs.labels, int(pairs.M),
            pairs.labels(0, blockIdx.x), int(blockIdx.x)};
  }
};

}  // namespace leadnet::cuda
