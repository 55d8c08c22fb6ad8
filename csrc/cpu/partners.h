// The keys that each query of a hidden layer pairs with.
#pragma once

#include <bit>
#include <numeric>
#include <utility>

#include "cpu/rows.h"
#include "math/arguments.h"

namespace leadnet::cpu {
namespace {

// An episode's rows as whole vectors. Those that need a copy get it when they are first asked for.
template <class T>
class LazyRows {
 public:
  LazyRows(const View& view, int64_t count, int64_t width)
      : view_(view),
        count_(count),
        width_(width),
        in_place_(has_vector_rows<T>(view, width, view.stride[2])) {}

  void start(int64_t b) {
    b_ = b, missing_ = in_place_ ? 0 : count_;
    if (!in_place_) copies_.reserve(count_ * padded<T>(width_)), ready_.filled(count_, false);
  }

  Rows<T> having(const int64_t* rows, int64_t count) {
    if (in_place_) return {view_.as<T>() + view_.offset(b_), view_.stride[1]};
    const int64_t wide = padded<T>(width_);
    for (int64_t i = 0; missing_ > 0 && i < count; ++i) {
      if (std::exchange(ready_[rows[i]], true)) continue;
      read_padded(view_, view_.offset(b_, rows[i]), view_.stride[2], width_,
                  &copies_[rows[i] * wide]);
      --missing_;
    }
    return {copies_.data(), wide};
  }

 private:
  const View& view_;
  const int64_t count_, width_;
  const bool in_place_;
  int64_t b_ = 0, missing_ = 0;
  Buffer<T> copies_;
  Buffer<bool> ready_;
};

// One episode's keys, and for a query those that it pairs with.
template <class T>
class Partners {
 public:
  explicit Partners(const PairArgs& a) : a_(a), next_(a.N), found_(a.N), keys_(a.key, a.N, a.H) {}

  void start(int64_t b) {
    b_ = b;
    keys_.start(b);
    if (a_.gated) {
      std::iota(found_.data(), found_.data() + a_.N, 0), count = a_.N;
      return;
    }
    const RowLabels& labels = a_.key_labels;
    if (chains_.data() && labels.same_in_every_episode()) return;
    bits_ = std::bit_width(uint64_t(a_.N) | 1) + 1;
    chains_.filled(int64_t(1) << bits_, {0, -1});
    for (int64_t n = a_.N - 1; n >= 0; --n) {
      if (!labels.kept(b, n)) continue;
      Chain& chain = chain_of(labels(b, n));
      chain.label = labels(b, n), next_[n] = std::exchange(chain.first, n);
    }
  }

  // Finds the partners of query q, and returns its row.
  const T* select(int64_t q) {
    if (!a_.gated) {
      count = 0;
      for (int64_t n = chain_of(a_.query_labels(b_, q)).first; n >= 0; n = next_[n]) {
        found_[count++] = n;
      }
    }
    keys = keys_.having(found_.data(), count);
    return vector_rows(a_.query, a_.query.offset(b_, q), 1, 0, a_.H, a_.query.stride[2], query_)[0];
  }

  const int64_t* found() const { return found_.data(); }

  Rows<T> keys{};  // only those found may be read
  int64_t count = 0;

 private:
  // The keys of one label: next_ leads from the first to the others, in order.
  struct Chain {
    int64_t label, first;
  };

  // A label's place in a hash table that is at most half full.
  Chain& chain_of(int64_t label) const {
    uint64_t i = uint64_t(label) * 0x9e3779b97f4a7c15u >> (64 - bits_);
    while (chains_[i].first >= 0 && chains_[i].label != label) i = (i + 1) % (uint64_t(1) << bits_);
    return chains_[i];
  }

  const PairArgs& a_;
  int64_t b_ = 0;
  int bits_ = 0;
  Buffer<Chain> chains_;
  Buffer<int64_t> next_, found_;
  LazyRows<T> keys_;
  Buffer<T> query_;
};

}  // namespace
}  // namespace leadnet::cpu
