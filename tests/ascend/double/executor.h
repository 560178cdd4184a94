// The two phases that every operator has.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "tensor.h"

namespace acl_double {

using In = const aclTensor*;
using Out = aclTensor*;
using Number = const aclScalar*;
using Work = std::function<void()>;

// What a first phase is given. Its handles must stay alive until the second.
class Operands {
 public:
  aclTensor Input(const aclTensor* tensor);
  std::optional<aclTensor> OptionalInput(const aclTensor* tensor) {
    return tensor != nullptr ? std::optional(Input(tensor)) : std::nullopt;
  }
  // Refuses one that is also an input: no document says that it may be.
  aclTensor Output(const aclTensor* tensor);
  template <class Handle>
  Handle Value(const Handle* handle) {
    RequireAlive(handle);
    handles.push_back(handle);
    return *handle;
  }

  std::vector<const void*> handles;
  // The vendor makes dense copies of strided tensors, in the workspace.
  uint64_t workspace_bytes = 0;

 private:
  aclTensor Take(const aclTensor* tensor, std::vector<const std::byte*>& own,
                 const std::vector<const std::byte*>& others);

  std::vector<const std::byte*> inputs_;
  std::vector<const std::byte*> outputs_;
};

// `prepare` checks the arguments, and returns the work for the stream.
aclnnStatus FirstPhase(const char* function, uint64_t* workspace_bytes, aclOpExecutor** executor,
                       const std::function<Work(Operands&)>& prepare);
aclnnStatus SecondPhase(const char* function, void* workspace, uint64_t workspace_bytes,
                        aclOpExecutor* executor, aclrtStream stream);

}  // namespace acl_double

// Defines aclnnNAME's second phase, and opens its first.
#define ACL_DOUBLE_DEFINE(name, ...)                                                \
  aclnnStatus aclnn##name(void* workspace, uint64_t bytes, aclOpExecutor* executor, \
                          aclrtStream stream) {                                     \
    return SecondPhase(__func__, workspace, bytes, executor, stream);               \
  }                                                                                 \
  aclnnStatus aclnn##name##GetWorkspaceSize(__VA_ARGS__, uint64_t* workspace_bytes, \
                                            aclOpExecutor** executor)
