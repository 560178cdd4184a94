#include "backends/ascend/plan.h"

#include <algorithm>
#include <cstring>
#include <tuple>

#include "backends/device_context.h"
#include "core/error.h"

namespace ferrule::ascend {
namespace {

constexpr int64_t kAlignment = 32;

struct DestroyExecutor {
  void operator()(aclOpExecutor* executor) const { aclDestroyAclOpExecutor(executor); }
};
using Executor = std::unique_ptr<aclOpExecutor, DestroyExecutor>;

// CANN asks for 32 spare bytes after each piece of a pool, past a whole number of 32s.
std::byte* Borrow(const Context& context, int64_t bytes) {
  return static_cast<std::byte*>(BorrowScratch(context, RoundUp(bytes, kAlignment) + kAlignment));
}

aclTensor* Create(const Tensor& tensor) {
  // The vendor takes an aligned address, and the rest as an offset.
  const auto skew = static_cast<int64_t>(reinterpret_cast<uintptr_t>(tensor.data) % kAlignment);
  const int64_t offset = skew / SizeOf(tensor.dtype);
  const int64_t storage = offset + tensor.span();
  Shape strides = DenseStrides(tensor.shape);
  for (int64_t axis = 0; axis < tensor.rank(); ++axis) {
    if (tensor.shape[axis] > 1) strides[axis] = tensor.strides[axis];
  }
  return aclCreateTensor(tensor.shape.data(), tensor.rank(), tensor.dtype, strides.data(), offset,
                         ACL_FORMAT_ND, &storage, 1, tensor.data - skew);
}

}  // namespace

Plan::Plan(const Context& context) : context_(context) {
  if (context.allocate_scratch == nullptr) {
    Refuse(FERRULE_INVALID_ARGUMENT,
           "context.allocate_scratch is null, expected a callback, as Ascend needs one");
  }
}

Tensor Plan::Empty(const Shape& shape, aclDataType dtype) {
  const int64_t bytes = RoundUp(Product(shape) * SizeOf(dtype), kAlignment);
  // A much larger block is left for a tensor that needs it.
  auto block = std::ranges::find_if(blocks_, [&](const Block& old) {
    return old.lease.expired() && bytes <= old.bytes && old.bytes <= 4 * bytes;
  });
  if (block == blocks_.end()) block = blocks_.insert(block, {Borrow(context_, bytes), bytes});
  const auto lease = std::make_shared<std::monostate>();
  block->lease = lease;
  return {block->data, dtype, shape, DenseStrides(shape), lease};
}

Tensor Plan::Upload(const std::vector<int64_t>& values) {
  struct alignas(64) Line {  // As both ends of a queued copy must be.
    std::byte bytes[64];
  };
  const size_t bytes = values.size() * sizeof(int64_t);
  const auto lines = std::make_shared<std::vector<Line>>(CeilDiv(bytes, sizeof(Line)));
  std::memcpy(lines->data(), values.data(), bytes);
  handles_.push_back(lines);
  Tensor tensor = Empty({std::ssize(values)}, ACL_INT64);
  AddCopy(tensor.data, lines->data(), bytes, ACL_MEMCPY_HOST_TO_BUF_TO_DEVICE);
  return tensor;
}

template <class Handle>
Handle* Plan::Keep(Handle* handle, const char* creator, aclnnStatus (*destroy)(const Handle*)) {
  CheckHandle(handle, creator);
  handles_.push_back(std::shared_ptr<Handle>(handle, destroy));
  return handle;
}

aclTensor* Plan::ToVendor(const Tensor& tensor) {
  return Keep(Create(tensor), "aclCreateTensor", aclDestroyTensor);
}

aclTensorList* Plan::ToVendor(const ListOfOne& list) {
  std::unique_ptr<const aclTensor, decltype(&aclDestroyTensor)> owner(Create(list.tensor),
                                                                      aclDestroyTensor);
  const aclTensor* tensor = owner.get();
  CheckHandle(tensor, "aclCreateTensor");
  aclTensorList* handle = aclCreateTensorList(&tensor, 1);
  if (handle != nullptr) std::ignore = owner.release();  // A list destroys its tensors.
  return Keep(handle, "aclCreateTensorList", aclDestroyTensorList);
}

aclScalar* Plan::ToVendor(const Scalar& scalar) {
  const aclDataType dtype = std::holds_alternative<float>(scalar) ? ACL_FLOAT : ACL_INT64;
  return Keep(std::visit([&](auto value) { return aclCreateScalar(&value, dtype); }, scalar),
              "aclCreateScalar", aclDestroyScalar);
}

aclIntArray* Plan::ToVendor(const Shape& values) {
  if (values.empty()) return nullptr;
  return Keep(aclCreateIntArray(values.data(), values.size()), "aclCreateIntArray",
              aclDestroyIntArray);
}

void Plan::AddLaunch(const char* name, SecondPhase second, uint64_t workspace_bytes,
                     aclOpExecutor* executor) {
  workspace_bytes_ = std::max(workspace_bytes_, workspace_bytes);
  // The second phase frees the executor, whether or not it succeeds.
  steps_.emplace_back([=, this, owner = std::make_shared<Executor>(executor)](void* workspace) {
    Check(second(workspace_bytes > 0 ? workspace : nullptr, workspace_bytes, owner->release(),
                 context_.stream),
          name);
  });
}

void Plan::AddCopy(void* to, const void* from, size_t bytes, aclrtMemcpyKind kind) {
  steps_.emplace_back([=, this](void* /*workspace*/) {
    Check(aclrtMemcpyAsync(to, bytes, from, bytes, kind, context_.stream), "aclrtMemcpyAsync");
  });
}

void Plan::Launch() {
  void* workspace = workspace_bytes_ > 0 ? Borrow(context_, workspace_bytes_) : nullptr;
  for (const auto& step : steps_) step(workspace);
}

}  // namespace ferrule::ascend
