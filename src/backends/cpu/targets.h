// Which of the compiled SIMD targets the kernels run on.
#pragma once

#include <string_view>

namespace ferrule::cpu {

// Best first. Null past the last.
const char* AvailableTarget(int index);
const char* CurrentTarget();
void ChooseTarget(std::string_view name);

}  // namespace ferrule::cpu
