// From saved similarities to logits: κ, temperature, bias, τ, the softmax and the context.
#include "cuda/fusion.cuh"

namespace leadnet::cuda {
namespace {

constexpr int kEntriesPerBlock = 16 * kFusionThreads;

struct Parameters {
  AttributeArgs a;
  FusionPlan plan;
};

template <Fusion F, class T>
__global__ void __launch_bounds__(kFusionThreads, sizeof(T) == 4 ? 3 : 2)
    fuse(const __grid_constant__ Parameters p) {
  const Queries<F, T> queries(p.a, p.plan, blockIdx.x);
  if constexpr (F != Fusion::sum) {
    queries.template fold_normalisers<LogSumExp<T>>(
        [&](LogSumExp<T>& total, int r, int n, int c) {
          total.add(queries.entry(r, n, c).normaliser_term());
        },
        [&](int r, int first, const LogSumExp<T>& total) {
          const auto normaliser = Normaliser<T>::of(total);
          for (int c = first; c < queries.C; c += queries.normalisers_per_query()) {
            queries.saved().tops(queries.first + r)[c] = normaliser.top;
            queries.saved().log_sums(queries.first + r)[c] = normaliser.log_sum;
          }
        });
    __syncthreads();
  }
  queries.fold_logits([&](int r, int n, const Logit<F, T>& logit) {
    p.a.out.as<T>()[p.a.out.offset(queries.b, queries.first + r, n)] =
        logit.value(queries.normaliser(r, 0));
  });
}

}  // namespace

void fusion_forward(Device& device, const AttributeArgs& a) {
  const FusionPlan plan(device, a, kEntriesPerBlock / (a.N * std::max<int64_t>(a.C, 1)));
  with_accumulator(a.accumulator, [&](auto zero) {
    with_fusion(a.fusion, [&](auto fusion) {
      device.launch(fuse<decltype(fusion)::value, decltype(zero)>, a.B * plan.tiles, plan.threads,
                    kFoldBytes, Parameters{a, plan});
    });
  });
}

}  // namespace leadnet::cuda
