// The operands of a fusion and their gradients, read and summed with a query in each lane.
#pragma once

#include <utility>

#include "cpu/sheet.h"

namespace leadnet::cpu {
namespace {

// A vector of queries of one episode.
struct Lanes {
  int64_t b, q;
  int count;
};

// A tensor on the axes [B, Q, N, C] in type T, or a constant in place of an absent one.
template <class T>
class Operand {
 public:
  Operand(const View& view, T absent) : absent_(absent) {
    if (!view) return;
    view_ = view, data_ = view.as<T>();
    if (view.dtype == kDType<T>) return;
    int64_t size[4], numel = 1;
    for (int axis = 3; axis >= 0; --axis) {
      size[axis] = view.stride[axis] ? view.size[axis] : 1;
      view_.stride[axis] = view.stride[axis] ? numel : 0;
      numel *= size[axis];
    }
    data_ = converted_.reserve(numel);
    for (int64_t b = 0; b < size[0]; ++b) {
      for (int64_t q = 0; q < size[1]; ++q) {
        for (int64_t n = 0; n < size[2]; ++n) {
          read_row(view, view.offset(b, q, n), view.stride[3], size[3],
                   &converted_[view_.offset(b, q, n)]);
        }
      }
    }
  }
  Operand(const Operand&) = delete;

  // The operand's values for one attribute, by key.
  struct Line {
    const T* data;
    int64_t per_query, per_key;
    int count;

    LEADNET_HD Vec<T> operator[](int64_t n) const {
      const T* from = data + n * per_key;
      return per_query == 0 ? splat<Vec<T>>(*from) : gather(from, per_query, count);
    }
  };

  Line line(Lanes at, int64_t c) const {
    return {data_ + view_.offset(at.b, at.q, 0, c), view_.stride[kQueries], view_.stride[kKeys],
            at.count};
  }

 private:
  static LEADNET_HD Vec<T> gather(const T* from, int64_t stride, int count) {
    return [&]<size_t... I>(std::index_sequence<I...>) LEADNET_INLINE {
      if (count == kLanes<T>) return Vec<T>{from[int64_t(I) * stride]...};
      return Vec<T>{from[(int(I) < count ? int64_t(I) : 0) * stride]...};
    }(std::make_index_sequence<kLanes<T>>{});
  }

  View view_;
  T absent_;
  const T* data_ = &absent_;
  Buffer<T> converted_;
};

template <class T>
struct Operands {
  Operand<T> kappa_query, kappa_key, bias, tau, log_context;
  T inverse_temperature;

  explicit Operands(const AttributeArgs& a)
      : kappa_query(a.in.kappa_query, 1),
        kappa_key(a.in.kappa_key, 1),
        bias(a.in.bias, 0),
        tau(a.in.tau, 1),
        log_context(a.in.log_context, 0),
        inverse_temperature(
            leadnet::inverse_temperature<T>(a.in.temperature, a.fixed_temperature)) {}
};

// The gradient of an operand. It is summed in double: a broadcast operand collects many terms.
class OperandGradient {
 public:
  OperandGradient(const View& view, const Grid& grid)
      : view_(view),
        sums_(view, grid, (view.size[0] == 1) << kEpisodes | (view.size[1] == 1) << kQueries,
              true) {}

  // One part's access to the sums.
  struct Sink {
    double* sums;
    const View& view;

    explicit operator bool() const { return sums != nullptr; }
    bool by_key() const { return sums && view.size[kKeys] > 1; }

    template <class V>
    LEADNET_HD void add(Lanes at, int64_t n, int64_t c, V g) const {
      double* to = sums + view.offset(at.b, at.q, n, c);
      const int64_t stride = view.stride[kQueries];
      if (stride == 0) {
        *to += sum_lanes(first_lanes<ScalarOf<V>>(at.count) ? g : V{});
      } else {
        each_lane<ScalarOf<V>>(at.count, [&](int i) LEADNET_INLINE { to[i * stride] += g[i]; });
      }
    }

    // For an operand that does not depend on the query.
    template <class V>
    LEADNET_HD void add_by_key(Lanes at, int64_t c, const V* g, int64_t n_keys) const {
      double* to = sums + view.offset(at.b, 0, 0, c);
      const int64_t stride = view.stride[kKeys];
      const auto valid = first_lanes<ScalarOf<V>>(at.count);
      for (int64_t n = 0; n < n_keys; ++n) to[n * stride] += sum_lanes(valid ? g[n] : V{});
    }
  };

  Sink of(int64_t part) const { return {sums_.of(part), view_}; }
  void finish() const { sums_.finish(); }

 private:
  const View& view_;
  PartialSums<double> sums_;
};

struct OperandGradients {
  OperandGradient kappa_query, kappa_key, bias, tau, log_context, temperature;

  OperandGradients(const AttributeTensors& grad, const Grid& grid)
      : kappa_query(grad.kappa_query, grid),
        kappa_key(grad.kappa_key, grid),
        bias(grad.bias, grid),
        tau(grad.tau, grid),
        log_context(grad.log_context, grid),
        temperature(grad.temperature, grid) {}

  void finish() const {
    for (const auto* g : {&kappa_query, &kappa_key, &bias, &tau, &log_context, &temperature})
      g->finish();
  }
};

}  // namespace
}  // namespace leadnet::cpu
