// From the output's gradient to the pull weights of the rows, and to the gradients of κ, bias, τ,
// context and temperature.
//
// A block writes each entry's part of every wanted gradient to a scratch plane, then sums each
// plane over the axes that its operand broadcasts. Scratch is shared memory, or where one query
// does not fit there, a slice of a workspace that stays in cache.
#include "cuda/fusion.cuh"

namespace leadnet::cuda {
namespace {

enum Field {
  kKappaQuery,
  kKappaKey,
  kBias,
  kTau,
  kContext,
  kTemperature,
  kProduct,
  kWeight,
  kFields
};

// Leaves room for five blocks on a Hopper multiprocessor.
constexpr int kScratchBytes = 44 * 1024;

struct Sum {
  View to;  // dense [B][Q or tiles][N or 1][C or 1]; null if this field is not summed
  bool by_query, by_key, by_attribute;
};

struct Parameters {
  AttributeArgs a;
  FusionPlan plan;
  Pulls pulls;
  int plane[kFields];  // -1 if the field is not wanted
  int planes;
  Sum sums[kWeight];
  int items;
  void* workspace;
  int64_t scratch_size;
};

template <class T>
struct Scratch {
  const Parameters& p;
  T* data;

  LEADNET_DEVICE int64_t entries() const { return p.plan.queries * p.a.N * p.a.C; }
  LEADNET_DEVICE bool wants(int field) const { return p.plane[field] >= 0; }
  LEADNET_DEVICE T* plane(int field) const { return data + p.plane[field] * entries(); }
  // Per query and key, then per query and attribute.
  LEADNET_DEVICE T* logit_tops() const { return data + p.planes * entries(); }
  LEADNET_DEVICE T* scaled_gradients() const { return logit_tops() + p.plan.queries * p.a.N; }
  LEADNET_DEVICE T* summed_shares() const { return scaled_gradients() + p.plan.queries * p.a.N; }
};

template <Fusion F, class T>
LEADNET_DEVICE T share_of(const Queries<F, T>& queries, const Scratch<T>& scratch,
                          const Entry<F, T>& entry, int r, int n, int c) {
  Logit<F, T> logit;
  if constexpr (F == Fusion::sum) return queries.operand(queries.a.out, r, n, 0, 0);
  logit.total.top = scratch.logit_tops()[r * queries.N + n];
  return logit.share(entry, queries.normaliser(r, c),
                     scratch.scaled_gradients()[r * queries.N + n]);
}

template <Fusion F, class T>
LEADNET_DEVICE void sum_shares(const Queries<F, T>& queries, const Scratch<T>& scratch) {
  queries.fold_logits([&](int r, int n, const Logit<F, T>& logit) {
    scratch.logit_tops()[r * queries.N + n] = logit.total.top;
    scratch.scaled_gradients()[r * queries.N + n] =
        logit.scaled_gradient(queries.operand(queries.a.out, r, n, 0, 0));
  });
  __syncthreads();
  queries.template fold_normalisers<T>(
      [&](T& sum, int r, int n, int c) {
        sum += share_of(queries, scratch, queries.entry(r, n, c), r, n, c);
      },
      [&](int r, int c, T sum) { scratch.summed_shares()[r * queries.C + c] = sum; });
  __syncthreads();
}

template <Fusion F, class T>
LEADNET_DEVICE void fill_planes(const Queries<F, T>& queries, const Scratch<T>& scratch) {
  const int N = queries.N, C = queries.C;
  const Saved<T> saved = queries.saved();
  spread(queries.count * C, N, [&](int i, Share share) {
    const int r = i / C, c = i % C, q = queries.first + r;
    const T query_inverse = saved.query_inverse_norms(q)[c];
#pragma unroll 1
    for (int n = share.first; n < N; n += share.step) {
      const auto put = [&](int field, T value) {
        if (scratch.wants(field)) scratch.plane(field)[(r * N + n) * C + c] = value;
      };
      const T sim = saved.similarities(q, 0)[n * C + c];
      const T key_inverse = saved.key_inverse_norms(0)[n * C + c];
      T g;
      if constexpr (F == Fusion::none) {
        g = queries.operand(queries.a.out, r, n, c, 0);
      } else {
        const Entry<F, T> entry = queries.entry(r, n, c);
        const T summed =
            F == Fusion::sum ? 0 : scratch.summed_shares()[r * C + (F == Fusion::paper ? 0 : c)];
        const EntryGradient<T> grad = entry_gradient(
            entry, queries.normaliser(r, c), share_of(queries, scratch, entry, r, n, c), summed);
        g = grad.sim;
        put(kKappaQuery, grad.kappa_query);
        put(kKappaKey, grad.kappa_key);
        put(kBias, grad.bias);
        put(kContext, grad.log_context);
        put(kTemperature, grad.temperature);
        if (scratch.wants(kTau)) {
          put(kTau, tau_gradient<F>(grad.gate, queries.operand(queries.a.in.tau, r, n, 0, 1)));
        }
      }
      put(kProduct, g * sim);
      put(kWeight, pull_weight(queries.a.metric, g, query_inverse, key_inverse));
    }
  });
  __syncthreads();
}

template <Fusion F, class T>
LEADNET_DEVICE void sum_plane(const Queries<F, T>& queries, const T* plane, const Sum& sum,
                              int tiles) {
  const int N = queries.N, C = queries.C;
  const int per_query = (sum.by_key ? N : 1) * (sum.by_attribute ? C : 1);
  const int length = N * C / per_query, step = sum.by_attribute ? C : 1;
  const int repeats = sum.by_query ? 1 : queries.count;
  const int64_t slice = sum.by_query ? queries.b * queries.a.Q + queries.first
                                     : int64_t{queries.b} * tiles + queries.tile;
  fold(
      sum.by_query ? queries.count * per_query : per_query, length, shared_memory<char>(),
      [&](int i, Share share) {
        const T* from = plane + i / per_query * N * C + i % per_query * (sum.by_attribute ? 1 : C);
        T total = 0;
        for (int r = 0; r < repeats; ++r, from += N * C) {
          T part = 0;
          for (int k = share.first; k < length; k += share.step) part += from[k * step];
          total += part;
        }
        return total;
      },
      [&](int i, T total) { sum.to.store(slice * per_query + i, total); });
}

template <Fusion F, class T>
LEADNET_DEVICE void write_records(const Queries<F, T>& queries, const Scratch<T>& scratch,
                                  const Pulls& pulls) {
  const int N = queries.N, C = queries.C, key_tiles = parts_of(N, kTileKeys);
  const bool last = queries.first + queries.count == queries.a.Q;
  const int rows = last ? pulls.padded_queries - queries.first : queries.count;
  spread(key_tiles * C, rows, [&](int step, Share share) {
    const int n = step / C * kTileKeys, c = step % C;
    T* records = static_cast<T*>(pulls.records) +
                 (int64_t{queries.b} * key_tiles * C + step) * pulls.padded_queries * kRecord;
    for (int r = share.first; r < rows; r += share.step) {
      const int q = queries.first + r;
      Pack<T, 2> record[kRecord / 2] = {};
      if (r < queries.count) {
        const bool normalised = normalises_query(queries.a.metric);
        T products = 0;
#pragma unroll
        for (int j = 0; j < kTileKeys; ++j) {
          if (n + j >= N) continue;
          record[j / 2][j % 2] = scratch.plane(kWeight)[(r * N + n + j) * C + c];
          if (normalised) products += scratch.plane(kProduct)[(r * N + n + j) * C + c];
        }
        record[kTileKeys / 2][kTileKeys % 2] =
            -radial(products, queries.saved().query_inverse_norms(q)[c]);
      }
#pragma unroll
      for (int i = 0; i < kRecord / 2; ++i) record[i].write(records + int64_t{q} * kRecord + 2 * i);
    }
  });
}

template <Fusion F, class T>
__global__ void __launch_bounds__(kFusionThreads, sizeof(T) == 4 ? 3 : 1)
    unfuse(const __grid_constant__ Parameters p) {
  const Scratch<T> scratch{p, p.workspace
                                  ? static_cast<T*>(p.workspace) + blockIdx.x * p.scratch_size
                                  : shared_memory<T>() + kFoldBytes / sizeof(T)};
  for (unsigned item = blockIdx.x; item < unsigned(p.items); item += gridDim.x) {
    const Queries<F, T> queries(p.a, p.plan, item);
    if constexpr (F == Fusion::per_attribute || F == Fusion::paper) sum_shares(queries, scratch);
    fill_planes(queries, scratch);
#pragma unroll 1
    for (int field = 0; field < kWeight; ++field) {
      if (p.sums[field].to) sum_plane(queries, scratch.plane(field), p.sums[field], p.plan.tiles);
    }
    if (p.pulls.records) write_records(queries, scratch, p.pulls);
    __syncthreads();
  }
}

// The blocks sum over keys, attributes and their own queries; `reductions` does the rest.
Sum plan_sum(const AttributeArgs& a, const View& grad, int tiles, Reductions& reductions) {
  Sum sum{{}, grad.size[1] > 1, grad.size[2] > 1, grad.size[3] > 1};
  const int64_t episodes = grad.size[0], parts = sum.by_query ? 1 : tiles;
  sum.to = reductions.parts(grad, a.accumulator, a.B / episodes * parts, episodes);
  return sum;
}

}  // namespace

Pulls fusion_backward(Device& device, const AttributeArgs& a, Reductions& reductions) {
  const AttributeTensors& g = a.grad;
  const View grads[kProduct] = {g.kappa_query, g.kappa_key,   g.bias,
                                g.tau,         g.log_context, g.temperature};
  const bool rows = g.query || g.key || g.scale || g.shift, fused = a.fusion != Fusion::none;
  const bool radial = rows && normalises_key(a.metric);
  int plane[kFields], planes = 0;
  for (int field = 0; field < kFields; ++field) {
    const bool wanted = field == kWeight    ? rows
                        : field == kProduct ? radial
                                            : fused && grads[field];
    plane[field] = wanted ? planes++ : -1;
  }
  const int element = bytes_of(a.accumulator);
  const int64_t per_query = planes * a.N * a.C + 2 * a.N + a.C;
  Parameters p{a, FusionPlan(device, a, kScratchBytes / element / per_query)};
  std::copy(plane, plane + kFields, p.plane);
  p.planes = planes;
  for (int field = 0; field < kProduct; ++field) {
    if (fused) {
      p.sums[field] = plan_sum(a, grads[field], p.plan.tiles, reductions);
    } else {
      reductions.parts(grads[field], a.accumulator, 0);
    }
  }
  p.pulls = {nullptr, nullptr, int(round_up(a.Q, kWarpQueries)), p.plan.tiles};
  if (rows) {
    p.pulls.records = device.workspace<char>(a.B * ceil_div(a.N, kTileKeys) * a.C *
                                             p.pulls.padded_queries * kRecord * element);
  }
  if (radial) {
    p.pulls.key_sums = device.workspace<char>(a.B * p.plan.tiles * a.N * a.C * element);
    p.sums[kProduct] = {View{p.pulls.key_sums, a.accumulator}, false, true, true};
  }

  p.items = narrow("the number of queries in a batch", a.B * p.plan.tiles);
  p.scratch_size = p.plan.queries * per_query;
  const int64_t scratch_bytes = p.scratch_size * element;
  const bool fits = scratch_bytes <= kScratchBytes;
  const int blocks = fits ? p.items : std::min(p.items, 4 * device.multiprocessors());
  if (!fits) p.workspace = device.workspace<char>(blocks * scratch_bytes);
  with_accumulator(a.accumulator, [&](auto zero) {
    const auto run = [&](auto fusion) {
      device.launch(unfuse<decltype(fusion)::value, decltype(zero)>, blocks, p.plan.threads,
                    kFoldBytes + (fits ? scratch_bytes : 0), p);
    };
    fused ? with_fusion(a.fusion, run) : run(std::integral_constant<Fusion, Fusion::none>{});
  });
  return p.pulls;
}

}  // namespace leadnet::cuda
