// The launches of one call. A vendor operator has two phases: the first checks its arguments and
// sizes its workspace, and the second launches it. Every first phase is run, and all scratch taken,
// before any launch, so a call that is refused has written nothing.
#pragma once

#include <acl/acl.h>
#include <aclnn/acl_meta.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <type_traits>
#include <variant>
#include <vector>

#include "backends/ascend/runtime.h"
#include "backends/ascend/tensor.h"

// Adds the vendor's operator aclnnNAME, with its first phase's own arguments.
#define FERRULE_ACLNN(plan, name, ...) \
  (plan).AddOperator("aclnn" #name, aclnn##name##GetWorkspaceSize, aclnn##name, __VA_ARGS__)

namespace ferrule::ascend {

using Scalar = std::variant<int64_t, float>;

// For an operator that takes a list of tensors.
struct ListOfOne {
  Tensor tensor;
};

class Plan {
 public:
  using SecondPhase = aclnnStatus (*)(void*, uint64_t, aclOpExecutor*, aclrtStream);

  explicit Plan(const Context& context);

  const Context& context() const { return context_; }
  // The device's copy, once a step may raise it.
  std::optional<Tensor>& index_flag() { return index_flag_; }

  // Dense scratch.
  Tensor Empty(const Shape& shape, aclDataType dtype);
  // Likewise, filled from the host. The runtime keeps a copy of the values, so nothing waits.
  Tensor Upload(const std::vector<int64_t>& values);

  // Tensors, scalars and shapes become the vendor's handles, which live as long as the plan.
  template <class FirstPhase, class... Arguments>
  void AddOperator(const char* name, FirstPhase first, SecondPhase second,
                   const Arguments&... arguments) {
    uint64_t workspace_bytes = 0;
    aclOpExecutor* executor = nullptr;
    Check(first(ToVendor(arguments)..., &workspace_bytes, &executor), name);
    AddLaunch(name, second, workspace_bytes, executor);
  }

  // A copy to or from pinned memory, which the host does not wait for.
  void AddCopy(void* to, const void* from, size_t bytes, aclrtMemcpyKind kind);

  void Launch();

 private:
  struct Block {
    std::byte* data;
    int64_t bytes;
    std::weak_ptr<void> lease;
  };

  aclTensor* ToVendor(const Tensor& tensor);
  aclTensor* ToVendor(const std::optional<Tensor>& tensor) {
    return tensor ? ToVendor(*tensor) : nullptr;
  }
  aclTensorList* ToVendor(const ListOfOne& list);
  aclScalar* ToVendor(const Scalar& scalar);
  aclIntArray* ToVendor(const Shape& values);  // Null if there are none.
  template <class Plain>
    requires std::is_scalar_v<Plain>
  static Plain ToVendor(Plain value) {
    return value;
  }

  template <class Handle>
  Handle* Keep(Handle* handle, const char* creator, aclnnStatus (*destroy)(const Handle*));
  void AddLaunch(const char* name, SecondPhase second, uint64_t workspace_bytes,
                 aclOpExecutor* executor);

  const Context& context_;
  std::optional<Tensor> index_flag_;
  std::vector<Block> blocks_;
  std::vector<std::shared_ptr<const void>> handles_;
  std::vector<std::function<void(void* workspace)>> steps_;
  uint64_t workspace_bytes_ = 0;  // The steps run in turn, and share it.
};

}  // namespace ferrule::ascend
