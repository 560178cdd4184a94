// A device's kernels list themselves as their module loads.
#pragma once

#include <cstring>
#include <typeinfo>
#include <utility>

#include "core/backend.h"

namespace ferrule {

class ListedKernel {
 public:
  ListedKernel(const std::type_info& params, Backend::Kernel kernel) noexcept
      : params_(params), kernel_(kernel), next_(std::exchange(latest_, this)) {}
  ListedKernel(const ListedKernel&) = delete;
  ListedKernel& operator=(const ListedKernel&) = delete;

  // By name, as the library and the module each have their own copy of a type's description.
  static Backend::Kernel Find(const std::type_info& params) {
    for (const ListedKernel* listed = latest_; listed != nullptr; listed = listed->next_) {
      if (std::strcmp(listed->params_.name(), params.name()) == 0) return listed->kernel_;
    }
    return nullptr;
  }

 private:
  static inline const ListedKernel* latest_ = nullptr;

  const std::type_info& params_;
  Backend::Kernel kernel_;
  const ListedKernel* next_;
};

}  // namespace ferrule
