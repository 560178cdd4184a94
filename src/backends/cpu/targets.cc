#include "backends/cpu/targets.h"

#include <hwy/targets.h>

#include <cstdint>
#include <string>

#include "core/error.h"

namespace ferrule::cpu {
namespace {

// Highway gives each target a bit, the better target the lower.
int64_t Best(int64_t targets) noexcept { return targets & -targets; }

// With one target compiled there is nothing to choose, and nothing to link from Highway.
void DispatchToBestOf([[maybe_unused]] int64_t targets) {
#if (HWY_TARGETS & (HWY_TARGETS - 1)) != 0
  hwy::GetChosenTarget().Update(targets);
#endif
}

int64_t DetectTargets() noexcept {
  int64_t supported = HWY_SUPPORTED_TARGETS;
  // Highway reserves this target for AMD, but it asks for nothing that Sapphire Rapids lacks.
  if ((supported & HWY_AVX3_SPR) != 0) supported |= HWY_AVX3_ZEN4;
  DispatchToBestOf(supported);
  return supported & HWY_TARGETS;
}

const int64_t available = DetectTargets();
int64_t current = Best(available);

const char* NameOf(int64_t target) {
  switch (target) {
    case HWY_AVX3_ZEN4:
      return "AVX512_BF16";
    case HWY_AVX3:
      return "AVX512";
    case HWY_NEON_WITHOUT_AES:
      return "NEON";
    default:
      return hwy::TargetName(target);
  }
}

}  // namespace

const char* AvailableTarget(int index) {
  for (int64_t left = available; left != 0; left -= Best(left)) {
    if (index-- == 0) return NameOf(Best(left));
  }
  return nullptr;
}

const char* CurrentTarget() { return NameOf(current); }

void ChooseTarget(std::string_view name) {
  std::string names;
  for (int64_t left = available; left != 0; left -= Best(left)) {
    if (name == NameOf(Best(left))) {
      current = Best(left);
      DispatchToBestOf(left);
      return;
    }
    names += (names.empty() ? "" : ", ") + std::string(NameOf(Best(left)));
  }
  Refuse(FERRULE_UNSUPPORTED, "name is '", name, "', expected one that runs here: ", names);
}

}  // namespace ferrule::cpu
