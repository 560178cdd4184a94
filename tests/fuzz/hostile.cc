#include "hostile.h"

#include <numeric>
#include <random>
#include <ranges>

#include "elements.h"

namespace {

enum class Harm : uint8_t { kDraft, kScalar, kStride, kValue, kAlias, kDescriptor };

// Changes what the operator is asked to do. Every tensor still gets all its memory.
void SpoilDraft(Draft& draft, Choices& choose) {
  if (draft.tensors.empty()) return;
  const auto tensor = draft.tensors.begin() + choose.Below(std::ssize(draft.tensors));
  Shape& shape = tensor->shape;
  const auto axis = shape.begin() + choose.Below(std::ssize(shape) + 1);
  const int64_t kind = choose.Below(7);
  if (kind == 0) draft.tensors.erase(tensor);
  if (kind == 1) tensor->dtype = static_cast<int32_t>(FERRULE_F32 + choose.Below(FERRULE_BOOL));
  if (kind == 2) shape.insert(axis, choose.Among({1, 2}));
  if (kind <= 2 || axis == shape.end()) return;
  const int64_t length = *axis;
  if (kind == 3) shape.erase(axis);
  if (kind == 4 && length < 2000)
    *axis = std::max<int64_t>(length + choose.Among({1, -1, -9999}), 0);
  if (kind < 5) return;
  // In all tensors at once, which often leaves the call valid: an axis vanishes, and another
  // may then grow beyond any memory.
  const int64_t other = shape[choose.Below(std::ssize(shape))];
  const int64_t huge = int64_t{1} << choose.Among({20, 31, 32, 40, 55, 62});
  for (Draft::Tensor& each : draft.tensors) {
    std::ranges::replace(each.shape, length, 0);
    if (kind == 6 && other != 0 && IsEmpty(each.shape))
      std::ranges::replace(each.shape, other, huge);
  }
}

void SpoilScalar(Draft& draft, Choices& choose) {
  if (draft.scalars.empty()) return;
  auto& [name, value] = *std::next(draft.scalars.begin(), choose.Below(std::ssize(draft.scalars)));
  const bool is_real =
      std::string_view("eps dropout_prob scale softcap temperature top_p").contains(name);
  if (name == "approximate" || name == "kv_cache_dtype") {
    value = choose.Among({"auto", "fp8", "fp8_e5m2", "", "%s%n"});
  } else if (is_real) {
    value = choose.Among({"nan", "inf", "-inf", "-1", "0", "1e300", "1e-300", "1e38", "1e-38"});
  } else {
    value = choose.Among(
        {"-1", "0", "1", "8", "-9", "2147483648", "9223372036854775807", "-9223372036854775808"});
  }
}

// Axes in any order, with gaps and steps of either sign. Empty tensors and axes of 1 take anything.
Shape DrawStrides(const Shape& shape, Choices& choose) {
  Shape order(shape.size());
  std::ranges::iota(order | std::views::reverse, 0);
  const bool dense = !choose.OneIn(2);
  if (!dense) std::shuffle(order.begin(), order.end(), std::minstd_rand(choose.Below(4) + 1));
  if (!dense && choose.OneIn(2)) std::ranges::sort(order, std::greater());
  Shape strides(shape.size());
  int64_t span = 1;
  for (const int64_t axis : order) {
    if (IsEmpty(shape) || shape[axis] == 1) {
      strides[axis] = choose.Among<int64_t>({1, 0, -5, INT64_MAX, INT64_MIN});
      continue;
    }
    if (!dense && choose.OneIn(3)) span += choose.Among<int64_t>({1, 8, span < 1000 ? span : 3});
    strides[axis] = !dense && choose.OneIn(5) ? -span : span;
    span *= shape[axis];
  }
  return strides;
}

// In bytes from the first element.
std::pair<int64_t, int64_t> Extent(const Call::Tensor& tensor) {
  if (IsEmpty(tensor.shape)) return {0, 0};
  int64_t low = 0;
  int64_t high = 1;
  for (size_t axis = 0; axis < tensor.shape.size(); ++axis)
    (tensor.strides[axis] < 0 ? low : high) += (tensor.shape[axis] - 1) * tensor.strides[axis];
  return {low * SizeOf(tensor.view.dtype), high * SizeOf(tensor.view.dtype)};
}

void Fill(const Draft::Tensor& drawn, const Call::Tensor& tensor, bool spoiled, Choices& choose) {
  std::minstd_rand random(choose.Below(256) + 1);
  const int64_t odd_one =
      spoiled ? choose.Below(std::clamp<int64_t>(Count(drawn.shape), 1, 65536)) : -1;
  const double odd =
      spoiled ? choose.Among<double>({NAN, INFINITY, -INFINITY, -1, 0, 0x1p31, 0x1p32, 77}) : 0;
  int64_t index = 0;
  ForEachElement(tensor, [&](char* address) {
    const double value =
        drawn.value ? drawn.value(index) : static_cast<double>(random() % 17) / 4 - 2;
    Write(address, drawn.dtype, index++ == odd_one ? odd : value);
  });
}

// Moves one tensor into another's buffer: onto that tensor exactly, or wherever it fits.
void Alias(Call& call, Call::Tensor& moved, const Call::Tensor& other, Choices& choose) {
  const int64_t size = SizeOf(moved.view.dtype);
  if (moved.shape == other.shape && size == SizeOf(other.view.dtype) && !choose.OneIn(3)) {
    std::ranges::copy(other.strides, moved.strides.begin());
    moved.view.data = other.view.data;
    return;
  }
  const Buffer& buffer = call.buffers[other.buffer];
  const auto [low, high] = Extent(moved);
  const int64_t room = (buffer.size - (high - low)) / size;
  if (buffer.size >= high - low)
    moved.view.data = buffer.data + choose.Below(std::min<int64_t>(room + 1, 65536)) * size - low;
}

// Returns whether no operator could take the result.
bool SpoilDescriptor(Call::Tensor& tensor, Choices& choose) {
  ferrule_tensor& view = tensor.view;
  const int64_t kind = choose.Below(7);
  const bool has_memory = !IsEmpty(tensor.shape);
  if (kind == 0) view.rank = choose.Among({-1, FERRULE_MAX_RANK + 1, INT32_MAX, INT32_MIN});
  if (kind == 1) view.dtype = choose.Among({0, -1, FERRULE_BOOL + 1, INT32_MAX});
  if (kind <= 1) return true;
  if (kind == 2) {
    view.data = nullptr;
    return has_memory;
  }
  if (kind == 3 && SizeOf(view.dtype) > 1 && view.data != nullptr) {
    view.data = static_cast<char*>(view.data) + 1;
    return has_memory;
  }
  if (tensor.shape.empty()) return false;
  const int64_t axis = choose.Below(std::ssize(tensor.shape));
  if (kind == 4) view.shape = nullptr;
  if (kind == 5)
    tensor.shape[axis] = choose.Among<int64_t>({-1, INT64_MIN, INT64_MAX, int64_t{1} << 57});
  if (kind == 6)
    tensor.strides[axis] = choose.Among<int64_t>({INT64_MAX, INT64_MIN, int64_t{1} << 60});
  return kind == 6 ? has_memory && tensor.shape[axis] > 1 : kind > 3;
}

}  // namespace

Trial MakeTrial(Draft& draft, Choices& choose) {
  using enum Harm;
  std::vector<Harm> harms(choose.Among({0, 1, 1, 2, 3}));
  for (Harm& harm : harms)
    harm = choose.Among(
        {kDraft, kDraft, kDraft, kScalar, kStride, kValue, kAlias, kAlias, kDescriptor});
  const auto times = [&](Harm harm) { return std::ranges::count(harms, harm); };
  for (auto i = times(kDraft); i > 0; --i) SpoilDraft(draft, choose);
  std::erase_if(draft.tensors, [](const Draft::Tensor& tensor) {  // Huge, and no longer empty.
    return !IsEmpty(tensor.shape) &&
           std::ranges::any_of(tensor.shape, [](int64_t n) { return n >> 20 != 0; });
  });
  for (auto i = times(kScalar); i > 0; --i) SpoilScalar(draft, choose);

  Trial trial = {.is_spoiled = !harms.empty()};
  Call& call = trial.call;
  call.scalars = draft.scalars;
  for (const Draft::Tensor& drawn : draft.tensors) {
    Call::Tensor& tensor = call.tensors[drawn.name];
    tensor = {{.dtype = drawn.dtype},
              call.buffers.size(),
              0,
              drawn.shape,
              DrawStrides(drawn.shape, choose)};
    if (times(kStride) > 0 && !drawn.shape.empty() && choose.OneIn(2))
      tensor.strides[choose.Below(std::ssize(drawn.shape))] = choose.Among({0, 0, 1, -1, 3});
    const auto [low, high] = Extent(tensor);
    tensor.offset = -low;
    call.buffers.emplace_back(high - low, choose.Below(8) * SizeOf(drawn.dtype) * choose.Below(2));
    call.Describe(tensor);
    Fill(drawn, tensor, times(kValue) > 0 && choose.OneIn(2), choose);
  }
  if (call.tensors.empty()) return trial;
  const auto any = [&] -> Call::Tensor& {
    return std::next(call.tensors.begin(), choose.Below(std::ssize(call.tensors)))->second;
  };
  for (auto i = times(kAlias); i > 0; --i) {
    Call::Tensor& moved = any();
    Alias(call, moved, any(), choose);
  }
  if (times(kDescriptor) > 0) trial.is_malformed = SpoilDescriptor(any(), choose);
  return trial;
}
