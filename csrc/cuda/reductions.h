// Sums across blocks without atomics: each block writes its own partial result, and one last launch
// adds up those of all the op's outputs.
#pragma once

#include "cuda/device.h"

namespace leadnet::cuda {

class Reductions {
 public:
  // out[outer][inner] = Σ parts[outer][length][inner]
  struct Job {
    const void* parts;
    DType accumulator;
    View out;
    int64_t length, inner;
    int columns;  // outputs per block
    int64_t end_block;
  };
  struct Jobs {
    Job job[10];
  };

  explicit Reductions(Device& device) : device_(device) {}

  // Where to write `length` parts of each of the `outer` slices of a dense `out`: `out` itself if
  // there is one part. With no parts, `out` becomes zero. A null `out` stays null.
  View parts(const View& out, DType accumulator, int64_t length, int64_t outer = 1) {
    return length == 1 ? out : buffered_parts(out, accumulator, length, outer);
  }
  // The same, but always in the accumulator's type, so that a block can add to its part.
  View buffered_parts(const View& out, DType accumulator, int64_t length, int64_t outer = 1);

  void run() const;

 private:
  Device& device_;
  Jobs jobs_{};
  int count_ = 0;
  int64_t blocks_ = 0;
};

}  // namespace leadnet::cuda
