// Exact aliasing checks: interleaved slices of one buffer pass, a single shared byte does not.
#pragma once

#include <initializer_list>

#include "core/view.h"

namespace ferrule {

// Refuses an output that overlaps itself or any of `others`. It may be exactly `in_place`.
void RequireOwnMemory(const View& output, std::initializer_list<const View*> others,
                      const View* in_place = nullptr);

}  // namespace ferrule
