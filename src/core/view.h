// A tensor argument after the checks that every operator needs, and the checks that many do.
#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iosfwd>
#include <span>

#include "core/dtype.h"
#include "core/error.h"
#include "ferrule/ferrule.h"

namespace ferrule {

struct View {
  const char* name;
  bool present = false;
  std::byte* data = nullptr;
  DType dtype = FERRULE_F32;
  int rank = 0;
  int64_t elements = 0;
  int64_t shape[FERRULE_MAX_RANK];
  int64_t strides[FERRULE_MAX_RANK];  // Zero on axes of length 1, and in empty tensors.
  uintptr_t lowest = 0;               // The addresses of the first and last element in memory.
  uintptr_t highest = 0;

  std::span<const int64_t> dims() const { return {shape, static_cast<size_t>(rank)}; }
};

// Both refuse a bad rank, type, size, alignment or pointer.
View RequiredView(const char* name, const ferrule_tensor* tensor);
View OptionalView(const char* name, const ferrule_tensor* tensor);

using DTypes = std::initializer_list<DType>;
inline constexpr DTypes kDataTypes = {FERRULE_F32, FERRULE_F16, FERRULE_BF16};
inline constexpr DTypes kFloatingTypes = {FERRULE_F32, FERRULE_F16, FERRULE_BF16, FERRULE_F64};
inline constexpr DTypes kIndexTypes = {FERRULE_I32, FERRULE_I64};

// An absent view passes each of these. `why` ends the message.
void RequireType(const View& view, DTypes allowed, const char* why = "");
void RequireSameType(const View& view, const View& model);
void RequireSameShape(const View& view, const View& model);
void RequireShape(const View& view, std::span<const int64_t> shape, const char* why = "");
void RequireRank(const View& view, int rank, const char* axes);

// The view with `model`'s shape, by NumPy's rules. No memory is expanded.
View BroadcastTo(const View& view, const View& model);

// For its shape alone.
inline View WithLastAxis(View view, int64_t length) {
  view.shape[view.rank - 1] = length;
  return view;
}

const char* NameOf(DType dtype);

// Prints as [2, 3].
struct Listed {
  std::span<const int64_t> values;
};
std::ostream& operator<<(std::ostream& stream, Listed list);

template <class... Parts>
[[noreturn]] void RefuseShape(const View& view, const Parts&... expected) {
  Refuse(FERRULE_INVALID_ARGUMENT, view.name, " has shape ", Listed{view.dims()}, ", expected ",
         expected...);
}

}  // namespace ferrule
