#include "ops/sample/sample.h"

#include <algorithm>

#include "core/operands.h"
#include "core/overlap.h"
#include "core/system_seed.h"
#include "ops/dispatch.h"

namespace ferrule {
namespace {

using enum SampleParams::Role;

View ReadSetting(const char* name, const ferrule_tensor* tensor, DTypes types, const View& out) {
  View view = OptionalView(name, tensor);
  RequireType(view, types);
  if (view.elements == 1) {
    std::ranges::fill(view.strides, 0);
  } else {
    RequireShape(view, out.dims(), ", one value a row, or a single value");
  }
  return view;
}

void Sample(const Context& context, const ferrule_sample_args& args) {
  const View logits = RequiredView("logits", args.logits);
  const View out = RequiredView("out", args.out);
  RequireType(logits, kDataTypes);
  RequireType(out, {FERRULE_I64});
  const int64_t vocabulary = logits.rank == 0 ? 0 : logits.shape[logits.rank - 1];
  if (vocabulary < 1 || vocabulary > SampleParams::kMostTokens) {
    RefuseShape(logits, "[..., vocabulary] with 1 to ", SampleParams::kMostTokens, " tokens");
  }
  RequireShape(out, logits.dims().first(logits.rank - 1), ", one token for each row of logits");
  const View temperature = ReadSetting("temperature", args.temperature_tensor, kFloatingTypes, out);
  const View top_k = ReadSetting("top_k", args.top_k_tensor, kIndexTypes, out);
  const View top_p = ReadSetting("top_p", args.top_p_tensor, kFloatingTypes, out);
  const View seed =
      ReadSetting("seed", args.fresh_seed != 0 ? nullptr : args.seed_tensor, kIndexTypes, out);
  const View offset = ReadSetting("offset", args.offset_tensor, kIndexTypes, out);
  RequireOwnMemory(out, {&logits, &temperature, &top_k, &top_p, &seed, &offset});

  const std::array views = {&out, &logits, &temperature, &top_k, &top_p, &seed, &offset};
  SampleParams params;
  params.rows = OuterAxes(views, out.rank);
  params.vocabulary = vocabulary;
  params.given = {args.temperature, args.top_k, args.top_p == 0 ? 1 : args.top_p, args.seed,
                  args.offset};
  params.has_own_seeds = seed.elements > 1;
  CheckSettings(params.given);
  if (out.elements == 0) return;
  for (int role = 0; role < kRoles; ++role) params.operands[role] = AlongRow(*views[role]);
  params.fresh = args.fresh_seed != 0 && (temperature.present || args.temperature != 0);
  if (params.fresh) params.given.seed = SystemSeed();
  RunOnBackend(context, params);
}

}  // namespace

void CheckSettings(const SampleParams::Settings& settings) {
  if (!settings.TemperatureIsValid()) {
    Refuse(FERRULE_INVALID_ARGUMENT, "temperature is ", settings.temperature,
           ", expected a finite number, 0 or more");
  }
  if (!settings.TopKIsValid()) {
    Refuse(FERRULE_INVALID_ARGUMENT, "top_k is ", settings.top_k, ", expected -1 or more");
  }
  if (!settings.TopPIsValid()) {
    Refuse(FERRULE_INVALID_ARGUMENT, "top_p is ", settings.top_p,
           ", expected more than 0 and at most 1");
  }
}

}  // namespace ferrule

ferrule_status ferrule_sample(const ferrule_context* context, const ferrule_sample_args* args) {
  return ferrule::Dispatch("sample", context, args, ferrule::Sample);
}
