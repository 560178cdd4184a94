#include "ops/sample/ascend_draws.h"

#include <aclnnop/aclnn_bitwise_xor_tensor.h>

#include <utility>
#include <vector>

#include "backends/ascend/operators.h"

namespace ferrule::ascend {
namespace {

using enum SampleParams::Role;

constexpr int64_t kWord = int64_t{1} << 32;

Tensor Xor(Plan& plan, const Tensor& a, const Tensor& b) {
  Tensor out = plan.Empty(a.shape, a.dtype);
  FERRULE_ACLNN(plan, BitwiseXorTensor, a, b, out);
  return out;
}

Tensor SettingArgument(const SampleParams& params, SampleParams::Role role, const char* name) {
  const Operand& operand = params.operands[role];
  return Argument(name, operand.data, operand.dtype, params.rows, role, {}, {});
}

// The low and the high words of each row's index, offset and seed: [2, 3, rows].
Tensor CountersAndKeys(Plan& plan, const SampleParams& params) {
  const int64_t rows = params.rows.count;
  const Tensor numbers = plan.Empty({3, rows, 1}, ACL_INT64);
  const auto set = [&](int64_t place, SampleParams::Role role, const char* name, uint64_t number) {
    const Tensor to = numbers.Sliced(0, place, 1);
    if (params.operands[role].data == nullptr) {
      return Copy(plan, to, plan.Upload({static_cast<int64_t>(number)}));
    }
    const Tensor from = SettingArgument(params, role, name);
    Copy(plan, to.Reshaped(from.shape), from);
  };
  Copy(plan, numbers.Sliced(0, 0, 1),
       Multiples(plan, rows, params.has_own_seeds ? 0 : 1).Reshaped({rows, 1}));
  set(1, kOffset, "offset", params.given.offset);
  set(2, kSeed, "seed", params.given.seed);
  const Tensor words = numbers.Reinterpreted(ACL_INT32).Permuted({2, 0, 1});
  return KeepBits(plan, Clone(plan, words, ACL_INT64), kWord - 1);
}

// philox::Generate, for seeds or offsets that only the device can read. Each word is the low half
// of an int64. `even` holds a block's words 0 and 2, and `odd` its words 1 and 3.
Tensor DrawOnDevice(Plan& plan, const SampleParams& params) {
  const int64_t rows = params.rows.count;
  const Tensor words = CountersAndKeys(plan, params);
  Tensor even = words.Sliced(0, 0, 1).Reshaped({2, rows});
  Tensor odd = words.Sliced(0, 1, 1).Reshaped({2, rows});
  std::vector<int64_t> steps;
  for (int round = 0; round < philox::kRounds; ++round) {
    const philox::Key step = philox::RoundKey(0, round);
    steps.insert(steps.end(), {step.low, step.high});
  }
  const Tensor keys = Add(plan, words.Sliced(1, 2, 1).Permuted({1, 0, 2}),
                          plan.Upload(steps).Reshaped({philox::kRounds, 2, 1}));
  const Tensor multipliers =
      plan.Upload({philox::kMultiplier0, philox::kMultiplier1}).Reshaped({2, 1});
  const Tensor swap = plan.Upload({1, 0});
  for (int round = 0; round < philox::kRounds; ++round) {
    const Tensor products = SelectRows(plan, Multiply(plan, even, multipliers), swap);
    const Tensor mixed = Xor(plan, Quotient(plan, products, kWord), std::exchange(odd, products));
    const Tensor key = keys.Sliced(0, round, 1).Reshaped({2, rows});
    even = KeepBits(plan, Xor(plan, mixed, key), kWord - 1);
  }
  const Tensor high = KeepBits(plan, odd.Sliced(0, 0, 1), kWord - 1);
  return Add(plan, Quotient(plan, even.Sliced(0, 0, 1), 4), high, kWord / 4).Reshaped({rows, 1});
}

}  // namespace

Tensor RowSettings(Plan& plan, const SampleParams& params, SampleParams::Role role,
                   const char* name, aclDataType dtype) {
  return Dense(plan, SettingArgument(params, role, name), dtype).Reshaped({params.rows.count, 1});
}

Tensor Draws(Plan& plan, const SampleParams& params) {
  if (params.operands[kSeed].data != nullptr || params.operands[kOffset].data != nullptr) {
    return DrawOnDevice(plan, params);
  }
  std::vector<int64_t> draws(params.rows.count);
  for (int64_t row = 0; row < params.rows.count; ++row) {
    draws[row] = static_cast<int64_t>(params.Draw(params.given, row, kWhole));
  }
  return plan.Upload(draws).Reshaped({params.rows.count, 1});
}

// In halves of 31 bits, whose products fit in an int64.
Tensor Share(Plan& plan, const Tensor& total, const Tensor& fraction) {
  constexpr int64_t kHalf = int64_t{1} << 31;
  const Tensor total_high = Quotient(plan, total, kHalf);
  const Tensor fraction_high = Quotient(plan, fraction, kHalf);
  Tensor share = Multiply(plan, total_high, fraction_high);
  for (const auto& [high, other] : {std::pair(total_high, fraction), {fraction_high, total}}) {
    const Tensor cross = Multiply(plan, high, KeepBits(plan, other, kHalf - 1));
    share = Add(plan, share, Quotient(plan, cross, kHalf));
  }
  return share;
}

}  // namespace ferrule::ascend
