#include <algorithm>
#include <atomic>

#include "backends/cpu/kernel.h"
#include "backends/cpu/parallel.h"
#include "ops/paged_attention/cpu_plan.h"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "ops/paged_attention/cpu.cc"
#include <hwy/foreach_target.h>

#include "ops/paged_attention/cpu_few_rows-inl.h"
#include "ops/paged_attention/cpu_many_rows-inl.h"

HWY_BEFORE_NAMESPACE();
namespace ferrule::cpu::HWY_NAMESPACE {
namespace {

template <class T>
class Attention {
 public:
  Attention(const AttentionParams& params, const AttentionPlan& plan)
      : params_(params),
        few_(params, std::max<int64_t>(plan.most_few_rows, 1)),
        many_(params, plan.most_many_rows) {}

  int64_t bytes() const { return std::max(few_.bytes(), many_.bytes()); }

  void Run(AttentionTask& task, std::byte* scratch, float* partials) const {
    Results<T> results(params_, task, partials);
    const auto attend = [&](const AttentionTask& some) HWY_ATTR {
      task.rows.size() <= kMostFewRows ? few_.Run(some, scratch, results)
                                       : many_.Run(some, scratch, results);
    };
    AttentionTask some = {task.sequence, task.rows, task.heads, task.keys};
    attend(some);
    // A value that is not finite spoils even the tokens it is hidden from, as 0 times it is NaN.
    const int64_t group = task.sequence.group;
    if (results.has_nan() && task.rows.begin / group != (task.rows.end - 1) / group) {
      for (int64_t first = task.rows.begin / group * group; first < task.rows.end; first += group) {
        some.rows = task.rows.Within({first, first + group});
        some.keys = task.keys.Within(task.sequence.KeysOf(params_, some.rows));
        attend(some);
      }
    }
    if (task.parts > 1 && ++std::atomic_ref((&task - task.part)->finished_parts) == task.parts)
      results.Merge();
  }

  // The tokens that belong to no sequence.
  void WritePadding() const {
    HWY_ALIGN static constexpr float kZeros[AttentionParams::kMostHeadSize] = {};
    const int64_t first = params_.Start(params_.sequences);
    const AttentionTask padding = {
        {.first_token = first, .group = params_.heads / params_.keys.heads}};
    const Results<T> results(params_, padding, nullptr);
    for (int64_t row = 0; row < (params_.tokens - first) * padding.sequence.group; ++row) {
      for (int64_t head = 0; head < params_.keys.heads; ++head)
        results.Write(head, row, {kZeros, kHidden, 0});
    }
  }

 private:
  const AttentionParams& params_;
  FewRowAttention<T> few_;
  ManyRowAttention<T> many_;
};

void PagedAttention(const Context& context, const AttentionParams& params) {
  AttentionPlan plan(context, params);
  const auto tasks = static_cast<int64_t>(plan.tasks.size());
  WithDataType(params.dtype, [&]<class T>(T) HWY_ATTR {
    const Attention<T> attention(params, plan);
    Team team(context, {.items = tasks,
                        .item_cost = plan.cost / std::max<int64_t>(tasks, 1),
                        .worker_bytes = attention.bytes(),
                        .shared_bytes = plan.partials * Results<T>::PartialFloats(params) *
                                        int64_t{sizeof(float)},
                        .uneven = true});
    auto* partials = reinterpret_cast<float*>(team.shared_scratch());
    team.Run([&](Worker& worker) HWY_ATTR {
      worker.ForEachItem([&](int64_t index) HWY_ATTR {
        attention.Run(plan.tasks[index], worker.scratch(), partials);
      });
    });
    attention.WritePadding();
  });
}

}  // namespace
}  // namespace ferrule::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
FERRULE_CPU_KERNEL(PagedAttention, AttentionParams)
#endif
