// The operands of a fusion and their gradients, read and summed a vector at a time.
#pragma once

#include <array>

#include "cpu/sheet.h"

namespace leadnet::cpu {
namespace {

// A walk over all keys of one episode, in steps of a vector. It has a query in each lane and takes
// a step for each key, or ByKey has one query and a key in each lane.
template <class T, bool ByKey>
struct Walk {
  static constexpr int L = kLanes<T>;
  static constexpr Axis kLaneAxis = ByKey ? kKeys : kQueries;
  static constexpr int kKeysPerStep = ByKey ? L : 1;
  int64_t b, q, steps;
  int count;  // of the lanes in use; ByKey, in the last step

  // Calls f on the walks that cover `queries`.
  template <class F>
  static LEADNET_HD void each(int64_t b, Range queries, int64_t N, F f) {
    const int64_t steps = ceil_div(N, kKeysPerStep);
    for (int64_t q = queries.begin; q < queries.end; q += ByKey ? 1 : L) {
      f(Walk{b, q, steps, ByKey ? int(N - (steps - 1) * L) : lanes_left<T>(q, queries.end)});
    }
  }

  LEADNET_HD int lanes(int64_t step) const { return ByKey && step + 1 < steps ? L : count; }
  LEADNET_HD int64_t full_steps() const { return count == L ? steps : ByKey ? steps - 1 : 0; }
  LEADNET_HD int queries() const { return ByKey ? 1 : count; }
  // `x`, or `otherwise` in the lanes past the last key.
  static LEADNET_HD Vec<T> of_keys(int lanes, Vec<T> x, Vec<T> otherwise) {
    return !ByKey || lanes == L ? x : first_lanes<T>(lanes) ? x : otherwise;
  }
  // These finish a reduction over the steps, into each query's lanes.
  static LEADNET_HD Vec<T> sum_of_keys(Vec<T> x) {
    return ByKey ? across_lanes(x, [](Vec<T> a, Vec<T> b) { return a + b; }) : x;
  }
  static LEADNET_HD Vec<T> top_of_keys(Vec<T> x) {
    return ByKey ? across_lanes(x, [](Vec<T> a, Vec<T> b) { return a > b ? a : b; }) : x;
  }
  LEADNET_HD Vec<T> load_per_query(const T* from) const {
    return ByKey ? splat<Vec<T>>(*from) : load(from, count);
  }
};

// Whether walks by key gain from a copy of this operand with the keys side by side.
inline bool worth_turning(const View& view, int64_t Q) {
  return Q > 2 && view.stride[kQueries] == 0 && view.stride[kKeys] > 1;
}

inline bool worth_turning(const View& view, const AttributeArgs& a) {
  return streamed_side(a.Q, a.N) == Side::key && worth_turning(view, a.Q);
}

inline View swapped(View view, int one, int another) {
  std::swap(view.size[one], view.size[another]), std::swap(view.stride[one], view.stride[another]);
  return view;
}

// The axes of an operand, from the outermost to the innermost.
inline std::array<int, 4> axis_order(bool turned) {
  return {kEpisodes, kQueries, turned ? kAttributes : kKeys, turned ? kKeys : kAttributes};
}

// A dense layout of `view` that keeps its broadcast axes. It has no data yet.
inline View dense_like(View view, DType dtype, bool turned) {
  const auto order = axis_order(turned);
  int64_t numel = 1;
  for (int i = 3; i >= 0; --i) {
    const int axis = order[i];
    if (view.stride[axis] == 0) view.size[axis] = 1;
    view.stride[axis] = view.size[axis] > 1 ? numel : 0;
    numel *= view.size[axis];
  }
  view.dtype = dtype;
  return view;
}

// Fills `to`, which dense_like gave, in the longest runs that the strides allow.
template <class T>
void copy_dense(const View& from, const View& to, bool turned) {
  const auto order = axis_order(turned);
  int64_t run = 1, stride = 1;
  int outer = 4;
  for (; outer > 0; --outer) {
    const int axis = order[outer - 1];
    if (to.size[axis] == 1) continue;
    if (run == 1) stride = from.stride[axis];
    if (from.stride[axis] != run * stride) break;
    run *= to.size[axis];
  }
  parallel_ranges(to.numel(), kCopyCost * to.numel(), [&](Range range) {
    for (int64_t i = range.begin, end; i < range.end; i = end) {
      end = std::min(range.end, round_up(i + 1, run));
      int64_t at = i % run * stride, index = i / run;
      for (int k = outer - 1; k >= 0; index /= to.size[order[k--]]) {
        at += index % to.size[order[k]] * from.stride[order[k]];
      }
      read_row(from, at, stride, end - i, to.as<T>() + i);
    }
  });
}

// A tensor on the axes [B, Q, N, C] in type T, or a constant in place of an absent one.
template <class T>
class Operand {
 public:
  Operand(const View& view, T absent, bool turned = false) : view_(view), absent_(absent) {
    if (!view) {
      view_ = {&absent_};
    } else if (turned || view.dtype != kDType<T>) {
      view_ = dense_like(view, kDType<T>, turned);
      view_.data = converted_.reserve(view_.numel());
      copy_dense<T>(view, view_, turned);
    }
  }
  Operand(const Operand&) = delete;

  // The operand's values for one attribute, by step.
  template <class W>
  struct Line {
    const T* data;
    int64_t per_lane, per_step;
    W walk;

    LEADNET_HD Vec<T> at(int64_t step, int lanes) const {
      const T* from = data + step * per_step;
      if (per_lane == 0) return splat<Vec<T>>(*from);
      return per_lane == 1 ? load(from, lanes) : gather(from, per_lane, lanes);
    }
    LEADNET_HD Vec<T> operator[](int64_t step) const { return at(step, walk.lanes(step)); }
    // `at` for an operand without queries.
    LEADNET_HD Vec<T> of_keys(int64_t step, int lanes) const {
      return W::kLaneAxis == kKeys ? at(step, lanes) : splat<Vec<T>>(data[step * per_step]);
    }
  };

  template <class W>
  LEADNET_HD Line<W> line(const W& walk, int64_t c) const {
    return {view_.as<T>() + view_.offset(walk.b, walk.q, 0, c), view_.stride[W::kLaneAxis],
            view_.stride[kKeys] * W::kKeysPerStep, walk};
  }
  const View& view() const { return view_; }
  void swap(int one, int another) { view_ = swapped(view_, one, another); }

 private:
  static LEADNET_HD Vec<T> gather(const T* from, int64_t stride, int count) {
    return [&]<size_t... I>(std::index_sequence<I...>) LEADNET_INLINE {
      if (count == kLanes<T>) return Vec<T>{from[int64_t(I) * stride]...};
      return Vec<T>{from[(int(I) < count ? int64_t(I) : 0) * stride]...};
    }(std::make_index_sequence<kLanes<T>>{});
  }

  View view_;
  T absent_;
  Buffer<T> converted_;
};

template <class T>
struct Operands {
  Operand<T> kappa_query, kappa_key, bias, tau, log_context;
  T inverse_temperature;

  explicit Operands(const AttributeArgs& a)
      : kappa_query(a.in.kappa_query, 1),
        kappa_key(a.in.kappa_key, 1, worth_turning(a.in.kappa_key, a)),
        bias(a.in.bias, 0, worth_turning(a.in.bias, a)),
        tau(a.in.tau, 1),
        log_context(a.in.log_context, 0, worth_turning(a.in.log_context, a)),
        inverse_temperature(
            leadnet::inverse_temperature<T>(a.in.temperature, a.fixed_temperature)) {}
};

// The gradient of an operand. It is summed in double: a broadcast operand collects many terms.
class OperandGradient {
 public:
  OperandGradient(const View& view, const Grid& grid, bool turned = false)
      : result_(view),
        view_(turned ? in_scratch(view) : view),
        sums_(view_, grid, (view.size[0] == 1) << kEpisodes | (view.size[1] == 1) << kQueries,
              true) {}

  // One part's access to the sums.
  struct Sink {
    double* sums;
    const View& view;

    explicit operator bool() const { return sums != nullptr; }
    bool by_key() const { return sums && view.size[kKeys] > 1; }

    // Adds the gradients of one step. Those of an operand without keys may be summed over the steps
    // first, and come as step 0.
    template <class W, class V>
    LEADNET_HD void add(const W& walk, int64_t step, int64_t c, V g) const {
      add_lanes(sums + view.offset(walk.b, walk.q, step * W::kKeysPerStep, c),
                view.stride[W::kLaneAxis], walk.lanes(step), g);
    }
    template <class W, class V>
    LEADNET_HD void add_steps(const W& walk, int64_t c, const V* g) const {
      double* const to = sums + view.offset(walk.b, walk.q, 0, c);
      const int64_t per_lane = view.stride[W::kLaneAxis];
      const int64_t per_step = view.stride[kKeys] * W::kKeysPerStep;
      for (int64_t i = 0; i < walk.steps; ++i) {
        add_lanes(to + i * per_step, per_lane, walk.lanes(i), g[i]);
      }
    }

   private:
    template <class V>
    static LEADNET_HD void add_lanes(double* to, int64_t stride, int count, V g) {
      using T = ScalarOf<V>;
      if (stride == 0) {
        *to += sum_lanes(first_lanes<T>(count) ? g : V{});
      } else if (stride == 1 && count == kLanes<T>) {
        const auto wide = __builtin_convertvector(g, Vec<double, kLanes<T>>);
        for (int i = 0; i < kLanes<T>; i += kLanes<double>) {
          store(to + i, load(to + i) + load(reinterpret_cast<const double*>(&wide) + i));
        }
      } else {
        each_lane<T>(count, [&](int i) LEADNET_INLINE { to[i * stride] += g[i]; });
      }
    }
  };

  Sink of(int64_t part) const { return {sums_.of(part), view_}; }

  void finish() const {
    sums_.finish();
    if (view_.data == result_.data) return;
    with_storage(result_, [&]<class S>(S* to) {
      for (int64_t b = 0; b < view_.size[kEpisodes]; ++b) {
        for (int64_t n = 0; n < view_.size[kKeys]; ++n) {
          const double* from = view_.as<double>() + view_.offset(b, 0, n);
          for (int64_t c = 0; c < view_.size[kAttributes]; ++c) {
            *to++ = S(from[c * view_.stride[kAttributes]]);
          }
        }
      }
    });
  }

 private:
  View in_scratch(const View& view) {
    View turned = dense_like(view, DType::f64, true);
    turned.data = scratch_.reserve(view.numel());
    return turned;
  }

  const View& result_;
  Buffer<double> scratch_;
  const View view_;
  PartialSums<double> sums_;
};

struct OperandGradients {
  OperandGradient kappa_query, kappa_key, bias, tau, log_context, temperature;

  OperandGradients(const AttributeArgs& a, const Grid& grid)
      : kappa_query(a.grad.kappa_query, grid),
        kappa_key(a.grad.kappa_key, grid, worth_turning(a.grad.kappa_key, a)),
        bias(a.grad.bias, grid, worth_turning(a.grad.bias, a)),
        tau(a.grad.tau, grid),
        log_context(a.grad.log_context, grid, worth_turning(a.grad.log_context, a)),
        temperature(a.grad.temperature, grid) {}

  void finish() const {
    for (const auto* g : {&kappa_query, &kappa_key, &bias, &tau, &log_context, &temperature})
      g->finish();
  }
};

}  // namespace
}  // namespace leadnet::cpu
