#include "executor.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <string>

struct aclOpExecutor {
  std::string first_phase;
  acl_double::Operands operands;
  acl_double::Work work;
};

namespace acl_double {

aclTensor Operands::Take(const aclTensor* tensor, std::vector<const std::byte*>& own,
                         const std::vector<const std::byte*>& others) {
  aclTensor copy = Value(tensor);
  Require(std::ranges::count(others, copy.data) == 0, "an output must not be an input");
  own.push_back(copy.data);
  if (!copy.IsDense()) workspace_bytes += copy.count() * SizeOf(copy.dtype);
  return copy;
}

aclTensor Operands::Input(const aclTensor* tensor) { return Take(tensor, inputs_, outputs_); }
aclTensor Operands::Output(const aclTensor* tensor) { return Take(tensor, outputs_, inputs_); }

aclnnStatus FirstPhase(const char* function, uint64_t* workspace_bytes, aclOpExecutor** executor,
                       const std::function<Work(Operands&)>& prepare) {
  return Attempt(function, [&] {
    auto made = std::make_unique<aclOpExecutor>(function);
    made->work = prepare(made->operands);
    *workspace_bytes = made->operands.workspace_bytes;
    Enrol(*executor = made.release());
  });
}

aclnnStatus SecondPhase(const char* function, void* workspace, uint64_t workspace_bytes,
                        aclOpExecutor* executor, aclrtStream stream) {
  const aclnnStatus status = Attempt(function, [&] {
    RequireAlive(executor);
    Require(executor->first_phase == std::string(function) + "GetWorkspaceSize",
            "an executor must be its own operator's");
    Require(workspace_bytes >= executor->operands.workspace_bytes, "the workspace is too small");
    std::ranges::for_each(executor->operands.handles, RequireAlive);
    ++tally().launches;
    Enqueue(stream, [=, work = executor->work] {
      if (workspace_bytes > 0)
        std::memset(Backing(workspace, workspace_bytes), -1, workspace_bytes);
      work();
    });
  });
  aclDestroyAclOpExecutor(executor);
  return status;
}

}  // namespace acl_double

aclnnStatus aclDestroyAclOpExecutor(aclOpExecutor* executor) {
  return acl_double::Destroy(executor);
}
