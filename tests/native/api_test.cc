// What only C and C++ callers can do: raw structs, lent threads, and the C++ wrappers.
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <limits>
#include <thread>
#include <vector>

#include "expect.h"
#include "ferrule/ferrule.hpp"

namespace {

using ferrule::Tensor;
using Floats = std::vector<float>;

void MalformedTensorsAreRefused() {
  constexpr int64_t kHuge = std::numeric_limits<int64_t>::max();
  float values[4] = {};
  const int64_t four[] = {4};
  const int64_t negative[] = {-1};
  const int64_t huge[] = {kHuge, kHuge};
  const int64_t lowest[] = {-kHuge - 1};
  const auto softmax = [](ferrule_tensor x) {
    const ferrule_softmax_args args = {.struct_size = sizeof args, .x = &x, .out = &x};
    return ferrule_softmax(nullptr, &args);
  };
  constexpr ferrule_status kInvalid = FERRULE_INVALID_ARGUMENT;
  ExpectRefusal(softmax({nullptr, FERRULE_F32, 1, four}), kInvalid, "x has a null data pointer");
  ExpectRefusal(softmax({values, FERRULE_F32, 1, nullptr}), kInvalid, "x has a null shape");
  ExpectRefusal(softmax({values, FERRULE_F32, 9, four}), kInvalid, "x has rank 9");
  ExpectRefusal(softmax({values, FERRULE_F32, -1, four}), kInvalid, "x has rank -1");
  ExpectRefusal(softmax({values, FERRULE_F32, 1, negative}), kInvalid, "x has shape [-1]");
  ExpectRefusal(softmax({values, FERRULE_F32, 2, huge}), kInvalid, "at most 2^56 elements");
  ExpectRefusal(softmax({values, FERRULE_F32, 1, four, huge}), kInvalid, "x has stride");
  ExpectRefusal(softmax({values, FERRULE_F32, 1, four, lowest}), kInvalid, "x has stride");
  ExpectRefusal(softmax({values, 0, 1, four}), FERRULE_INVALID_TYPE, "x has type code 0");
  ExpectRefusal(softmax({reinterpret_cast<char*>(values) + 1, FERRULE_F32, 0}), kInvalid,
                "multiple of its element size 4");
  Expect(Floats(values, values + 4) == Floats(4, 0));

  const int64_t one[] = {1};
  const int64_t none[] = {0};
  Expect(softmax({values, FERRULE_F32, 1, one, lowest}) == FERRULE_OK && values[0] == 1);
  Expect(softmax({nullptr, FERRULE_F32, 1, none, huge}) == FERRULE_OK);
}

void StructsOfOtherVersionsAreRead() {
  float values[4] = {};
  const int64_t shape[] = {1, 4};
  const ferrule_tensor x = {values, FERRULE_F32, 2, shape};
  struct {
    ferrule_softmax_args known;
    int64_t added;
  } newer = {{.struct_size = sizeof newer, .x = &x, .out = &x, .dim = -1}, 0};
  Expect(ferrule_softmax(nullptr, &newer.known) == FERRULE_OK && values[0] == 0.25F);
  newer.added = 1;
  ExpectRefusal(ferrule_softmax(nullptr, &newer.known), FERRULE_UNSUPPORTED, "args sets fields");

  ferrule_softmax_args older = newer.known;
  older.struct_size = offsetof(ferrule_softmax_args, dim);  // So dim is 0.
  Expect(ferrule_softmax(nullptr, &older) == FERRULE_OK && values[0] == 1);
  older.out = nullptr;
  ExpectRefusal(ferrule_softmax(nullptr, &older), FERRULE_INVALID_ARGUMENT, "out is null");
  older.struct_size = 0;
  ExpectRefusal(ferrule_softmax(nullptr, &older), FERRULE_INVALID_ARGUMENT, "struct_size is 0");
  ExpectRefusal(ferrule_softmax(nullptr, nullptr), FERRULE_INVALID_ARGUMENT, "args is null");

  const ferrule_context device = {.struct_size = sizeof device, .backend = 7};
  ExpectRefusal(ferrule_softmax(&device, &older), FERRULE_UNSUPPORTED, "context.backend is 7");
}

void AnOperatorThatABackEndLacksIsUnsupported() {
  setenv("FERRULE_BACKEND_PATH", EMPTY_BACKEND_FOLDER, 1);  // NOLINT(concurrency-mt-unsafe)
  float value = 0;
  const ferrule_tensor x = {&value, FERRULE_F32};
  const ferrule_softmax_args args = {.struct_size = sizeof args, .x = &x, .out = &x};
  const ferrule_context device = {.struct_size = sizeof device, .backend = FERRULE_BACKEND_HIP};
  ExpectRefusal(ferrule_softmax(&device, &args), FERRULE_UNSUPPORTED,
                "softmax: the hip back end does not have this operator");
}

void LentThreadsGiveTheSameBits() {
  Floats x(size_t{300} * 1000);
  for (size_t i = 0; i < x.size(); ++i) x[i] = std::sin(static_cast<float>(i));
  Floats own(x.size());
  Floats lent(x.size());
  int32_t tasks = 0;
  const ferrule_context context = {
      .struct_size = sizeof context,
      .threads = 5,
      .parallel_for =
          [](void* user_data, int32_t count, ferrule_task task, void* task_data) {
            *static_cast<int32_t*>(user_data) = count;
            std::vector<std::jthread> threads;
            threads.reserve(count);
            for (int32_t i = 0; i < count; ++i) threads.emplace_back(task, task_data, i);
            // A work-stealing pool may run another call on the thread that waits.
            Floats other(5000);
            ferrule::softmax({other.data(), {5000}}, {other.data(), {5000}});
          },
      .user_data = &tasks};
  ferrule::softmax({x.data(), {300, 1000}}, {own.data(), {300, 1000}});
  ferrule::softmax({x.data(), {300, 1000}}, {lent.data(), {300, 1000}}, -1, &context);
  Expect(tasks == 5 && own == lent && own[0] > 0);
}

void CppWrappersOfTheNormsAndGradients() {
  const float x[] = {1, -1};
  const float weight[] = {2, 3};
  const float g[] = {4, 0};
  const float y[] = {0.5, 0.5};
  Floats out(2);
  Floats first(2);
  Floats second(2);
  const Tensor result(out.data(), {1, 2});
  const Tensor firsts(first.data(), {2});
  const Tensor seconds(second.data(), {2});
  ferrule::rms_norm({x, {1, 2}}, result, Tensor(weight, {2}), 3);
  Expect(out == Floats{1, -1.5});
  ferrule::layer_norm({g, {1, 2}}, result, Tensor(weight, {2}), Tensor(y, {2}), 0);
  Expect(out == Floats{2.5, -2.5});
  ferrule::rms_norm_backward({g, {1, 2}}, {x, {1, 2}}, result, Tensor(weight, {2}), firsts, 0);
  Expect(out == Floats{4, 4} && first == Floats{4, 0});
  ferrule::layer_norm_backward({g, {1, 2}}, {x, {1, 2}}, result, {}, firsts, seconds, 3);
  Expect(out == Floats{0.75, -0.75} && first == Floats{2, 0} && second == Floats{4, 0});

  ferrule::softmax_backward({g, {1, 2}}, {y, {1, 2}}, result, 0);
  Expect(out == Floats{1, 0});
  ferrule::log_softmax({x, {1, 2}}, result, 0);
  Expect(out == Floats{0, 0});
  ferrule::log_softmax_backward({g, {1, 2}}, result, {first.data(), {1, 2}});
  Expect(first == Floats{0, -4});
  ferrule::causal_softmax_backward({g, {1, 2}}, {y, {1, 2}}, result);
  Expect(out == Floats{1, -1});
  ferrule::softmax_dropout_backward(
      {g, {1, 2}}, {y, {1, 2}}, {}, 0.5, 1,
      {.is_training = false, .grad_mask = firsts, .grad_bias = seconds});
  Expect(first == out && second == out);
}

void CppWrappersPassEveryArgument() {
  constexpr float kHidden = -std::numeric_limits<float>::infinity();
  const Floats zeros(4);
  Floats out(4);
  const Tensor square(zeros.data(), {2, 2});
  const Tensor result(out.data(), std::vector<size_t>{2, 2});
  ferrule::causal_softmax(square, {out.data(), {2, 2}, {1, 2}});
  Expect(out == Floats{1, 0.5, 0, 0.5});

  const float mask[] = {0, kHidden};
  ferrule::softmax_dropout(square, result, 0.5, 1,
                           {.is_training = false, .mask = Tensor(mask, {2})});
  Expect(out == Floats{1, 0, 1, 0});
  Floats probabilities(4);
  ferrule::softmax_dropout(
      square, result, 1, 1,
      {.bias = Tensor(mask, {2}), .probabilities = Tensor(probabilities.data(), {2, 2})});
  Expect(out == zeros && probabilities == Floats{1, 0, 1, 0});

  const int32_t first[] = {0};
  const float quarter_turn[] = {0, 1};
  out = {1, 2, 3, 4};
  ferrule::rotary_embedding({first, {1}}, {out.data(), {1, 4}}, std::nullopt, 4,
                            {quarter_turn, {1, 2}}, true, 2, true);
  Expect(out == Floats{1, 2, 4, -3});

  const float data[] = {2, 1000};
  const float scale = 2;
  std::vector<uint8_t> cache(4);
  ferrule::reshape_and_cache_flash({data, {1, 1, 2}}, {data, {1, 1, 2}},
                                   {cache.data(), {1, 1, 1, 2}}, {cache.data() + 2, {1, 1, 1, 2}},
                                   {first, {1}}, "fp8", Tensor(&scale, {}));
  Expect(cache == std::vector<uint8_t>{0x38, 0x7E, 0x40, 0x7E});

  ExpectThrow([&] { ferrule::softmax(square, result, 2); }, FERRULE_INVALID_INDEX);
  ExpectThrow([&] { ferrule::softmax(square, square); }, FERRULE_INVALID_ARGUMENT);
  ExpectThrow([&] { return Tensor(out.data(), {2, 2}, {1}); }, FERRULE_INVALID_ARGUMENT);
  ExpectThrow([&] { return Tensor(out.data(), std::vector<int>(9, 1)); }, FERRULE_INVALID_ARGUMENT);
}

void CppWrappersOfTheInferenceOperators() {
  Floats x = {1, -3};
  Floats out = {0, 2};
  const float weight[] = {2, 3};
  const Tensor row(x.data(), {1, 2});
  const Tensor result(out.data(), {1, 2});
  ferrule::fused_add_rms_norm(row, result, Tensor(weight, {2}), 3);
  Expect(out == Floats{1, -1} && x == Floats{1, -1.5});
  ferrule::linear(row, {weight, {2, 2}, {0, 1}}, result, Tensor(weight, {2}));
  Expect(out == Floats{-0.5, 0.5});

  const auto is_near = [&](float wanted) { return std::abs(out[0] - wanted) < 1e-6F; };
  const Tensor one(out.data(), {1, 1});
  ferrule::silu_and_mul(row, one);
  Expect(is_near(-1.0965879F));
  ferrule::gelu_and_mul(row, one, "tanh");
  Expect(is_near(-1.2617880F));
  ferrule::gelu(row, result);
  Expect(is_near(0.8413447F));

  const int32_t indices[] = {0, 0, 1, 2};
  const float quarter_turn[] = {0, 1};
  Floats query = {1, 0, 0, 1};
  Floats key = {1, 2, 3, 4};
  const float value[] = {10, 20, 30, 40};
  Floats caches(8);
  const Tensor queries(query.data(), {2, 1, 2});
  const Tensor keys(caches.data(), {1, 2, 1, 2});
  const Tensor values(caches.data() + 4, {1, 2, 1, 2});
  ferrule::rope_and_cache({indices, {2}}, queries, {key.data(), {2, 2}}, {value, {2, 2}},
                          {quarter_turn, {1, 2}}, true, keys, values, {indices + 1, {2}});
  Expect(query == Floats{0, 1, -1, 0} && caches == Floats{-2, 1, -4, 3, 10, 20, 30, 40});
  Floats attended(4);
  const auto attend = [&](ferrule::PagedAttentionOptions options) {
    options.cu_seqlens_q = Tensor(indices + 1, {2}, {2});
    ferrule::paged_attention(queries, keys, values, {indices, {1, 1}}, {indices + 3, {1}},
                             {attended.data(), {2, 1, 2}}, options);
    return attended;
  };
  Expect(attend({.scale = 0}) == Floats{10, 20, 20, 30});
  Expect(attend({.scale = 0, .causal = false}) == Floats{20, 30, 20, 30});
  Expect(attend({.scale = 1, .window = 1, .lse = Tensor(out.data(), {2, 1})}) ==
         Floats{10, 20, 30, 40});
  Expect(out == Floats{1, 4});

  int64_t token = 0;
  ferrule::sample({value, {4}}, {&token, {}}, {.temperature = 1e6, .top_k = 1});
  Expect(token == 3);
  ferrule::sample({key.data(), {2}}, {&token, {}}, {.top_p = 0.5, .seed = 1});
  Expect(token == 1);
}

}  // namespace

int main() {  // NOLINT(bugprone-exception-escape): the test fails either way.
  // Exit handlers run after this thread's own storage is gone.
  Expect(std::atexit(LentThreadsGiveTheSameBits) == 0);
  MalformedTensorsAreRefused();
  StructsOfOtherVersionsAreRead();
  AnOperatorThatABackEndLacksIsUnsupported();
  LentThreadsGiveTheSameBits();
  CppWrappersPassEveryArgument();
  CppWrappersOfTheNormsAndGradients();
  CppWrappersOfTheInferenceOperators();
  return Verdict();
}
