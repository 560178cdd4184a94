#include "fuzz.h"

#include <sanitizer/common_interface_defs.h>

#include <set>
#include <sstream>
#include <utility>

#include "elements.h"
#include "hostile.h"

#pragma weak __sanitizer_set_death_callback

namespace {

using Contents = std::vector<std::string>;

// For the report of whatever ends the process.
const Draft* current_draft = nullptr;
const Call* current_call = nullptr;

void PrintCall() {
  if (current_call == nullptr) return;
  std::cerr << current_draft->op << " on back end " << current_call->context.backend << ", "
            << ferrule_cpu_target() << '\n';
  for (const auto& [name, value] : current_call->scalars)
    std::cerr << "  " << name << " = " << value << '\n';
  for (const auto& [name, tensor] : current_call->tensors) {
    std::cerr << "  " << name << ": type " << tensor.view.dtype << " at " << tensor.view.data
              << ", length:stride";
    for (size_t i = 0; i < tensor.shape.size(); ++i)
      std::cerr << ' ' << tensor.shape[i] << ':' << tensor.strides[i];
    std::cerr << '\n';
  }
  current_call = nullptr;
}

void Require(bool holds, const char* what, const std::string& detail = "") {
  if (holds) return;
  PrintCall();
  std::cerr << what << ' ' << detail << '\n';
  std::abort();
}

Call ContiguousCopy(const Call& given) {
  Call call = {.context = given.context, .scalars = given.scalars};
  for (const auto& [name, from] : given.tensors) {
    const int64_t size = SizeOf(from.view.dtype);
    Call::Tensor& to = call.tensors[name];
    to = {from.view, call.buffers.size(), 0, from.shape, from.shape};
    int64_t stride = IsEmpty(from.shape) ? 0 : 1;
    for (int64_t axis = std::ssize(to.shape) - 1; axis >= 0; --axis)
      to.strides[axis] = std::exchange(stride, stride * to.shape[axis]);
    char* next = call.buffers.emplace_back(stride * size, 0).data;
    call.Describe(to);
    ForEachElement(from, [&](char* address) { next = std::copy_n(address, size, next); });
  }
  return call;
}

std::vector<double> ValuesOf(const Call::Tensor& tensor) {
  std::vector<double> values;
  ForEachElement(tensor,
                 [&](char* address) { values.push_back(Read(address, tensor.view.dtype)); });
  return values;
}

// Which of them lands is not specified.
bool RepeatsASlot(const Call& call) {
  std::set<double> seen;
  const auto repeats = [&](double slot) { return slot >= 0 && !seen.insert(slot).second; };
  return call.tensors.contains("slot_mapping") &&
         std::ranges::any_of(ValuesOf(call.tensors.at("slot_mapping")), repeats);
}

// The layout may change the order of a sum, and so a last digit.
void RequireSameValues(const std::string& name, const Call::Tensor& got,
                       const Call::Tensor& wanted) {
  static const std::map<int32_t, double> last_digits = {
      {FERRULE_BF16, 0x1p-7}, {FERRULE_F16, 0x1p-10}, {FERRULE_F32, 1e-5}, {FERRULE_F64, 1e-5}};
  const auto digit = last_digits.find(got.view.dtype);
  const std::vector<double> a = ValuesOf(got);
  const std::vector<double> b = ValuesOf(wanted);
  double largest = 0;
  for (const double value : b)
    largest = std::max(largest, std::isfinite(value) ? std::abs(value) : 0);
  const double allowed = digit == last_digits.end() ? 0 : digit->second * largest;
  for (size_t i = 0; i < a.size(); ++i) {
    if (a[i] == b[i] || std::abs(a[i] - b[i]) <= allowed || (std::isnan(a[i]) && std::isnan(b[i])))
      continue;
    Require(
        false, "the layout changes the result:",
        (std::ostringstream() << name << '[' << i << "] is " << a[i] << ", not " << b[i]).str());
  }
}

void RequireOnlyOutputsWritten(const Draft& draft, const Call& call, Contents before) {
  for (const Draft::Tensor& drawn : draft.tensors) {
    if (!drawn.is_output) continue;
    const Call::Tensor& tensor = call.tensors.at(drawn.name);
    for (size_t i = 0; i < before.size(); ++i) {
      const Buffer& buffer = call.buffers[i];
      const char* first = static_cast<char*>(tensor.view.data);
      if (std::less()(first, buffer.data) || !std::less()(first, buffer.data + buffer.size))
        continue;
      ForEachElement(tensor, [&](char* address) {
        std::copy_n(address, SizeOf(drawn.dtype), &before[i][address - buffer.data]);
      });
    }
  }
  Require(call.Contents() == before, "memory outside the outputs was written");
}

ferrule_status Run(const Draft& draft, Call& call) {
  if (call.context.backend == FERRULE_BACKEND_CPU) return FindOperator(draft.op)(call);
  std::ostringstream notes;
  return RunOnDevice(FindOperator(draft.op), call, notes);
}

bool Judge(const Draft& draft, Trial& trial) {
  Call& call = trial.call;
  const Contents before = call.Contents();
  Call copy = trial.is_malformed ? Call() : ContiguousCopy(call);
  const ferrule_status status = Run(draft, call);
  if (status != FERRULE_OK) {
    const std::string message = ferrule_last_error();
    Require(trial.is_spoiled, "a valid call was refused:", message);
    Require(status <= FERRULE_UNSUPPORTED, "a refusal has the wrong status:", message);
    if (message.contains("an earlier")) {  // A GPU reports a bad index late.
      RequireOnlyOutputsWritten(draft, call, before);
    } else {
      Require(message.starts_with(draft.op + ": "), "a refusal names no operator:", message);
      Require(call.Contents() == before, "a refused call wrote:", message);
    }
    return false;
  }
  Require(!trial.is_malformed, "a malformed tensor was accepted");
  RequireOnlyOutputsWritten(draft, call, before);
  const ferrule_status copy_status = Run(draft, copy);
  Require(copy_status == FERRULE_OK, "contiguous copies were refused:", ferrule_last_error());
  if (RepeatsASlot(copy)) return true;
  for (const Draft::Tensor& drawn : draft.tensors) {
    if (drawn.is_output)
      RequireSameValues(drawn.name, call.tensors.at(drawn.name), copy.tensors.at(drawn.name));
  }
  return true;
}

}  // namespace

bool TryCall(std::span<const uint8_t> bytes, const ferrule_context& context) {
  if (__sanitizer_set_death_callback) __sanitizer_set_death_callback(PrintCall);
  Choices choose(bytes);
  int targets = 1;
  while (ferrule_available_cpu_target(targets) != nullptr) ++targets;
  ferrule_set_cpu_target(ferrule_available_cpu_target(static_cast<int32_t>(choose.Below(targets))));
  Draft draft = DrawValidCall(choose);
  Trial trial = MakeTrial(draft, choose);
  trial.call.context = context;
  current_draft = &draft;
  current_call = &trial.call;
  const bool accepted = Judge(draft, trial);
  current_call = nullptr;
  return accepted;
}
