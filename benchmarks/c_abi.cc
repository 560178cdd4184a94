// Times every operator from C++, on the least input and on sizes up to ten times the usual.
// c_abi [SEED]: the seed draws each operator's type and row length. Prints a Markdown table.
#include <malloc.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <functional>
#include <numeric>
#include <print>
#include <random>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "ferrule/ferrule.hpp"

namespace {

using ferrule::Dims;
using ferrule::Tensor;

constexpr int64_t kSizes[] = {3'000, 300'000, 3'000'000, 30'000'000};
constexpr int64_t kMostElements = kSizes[3];
constexpr int64_t kLongestHead = 128;

// Memory that every call draws on. Its bits are small numbers in each floating type.
struct Memory {
  explicit Memory(std::mt19937& random) {
    std::ranges::generate(inputs, [&] { return (random() & 0x83FF83FF) | 0x38003800; });
    outputs = inputs;
    std::ranges::iota(counting, 0);
  }

  std::vector<uint32_t> inputs = std::vector<uint32_t>(3 * kMostElements);
  std::vector<uint32_t> outputs;
  std::vector<int32_t> counting = std::vector<int32_t>(kMostElements);
};

// One call's operands: about rows * width elements each.
struct Problem {
  Problem(Memory& all, ferrule_dtype type, int64_t count, int64_t length)
      : memory(all), dtype(type), rows(count), width(length) {}

  Tensor In(int index, const Dims& shape) const {
    return {std::as_const(memory.inputs).data() + index * kMostElements, dtype, shape};
  }
  Tensor Out(int index, const Dims& shape) const {
    return {memory.outputs.data() + index * kMostElements, dtype, shape};
  }

  Memory& memory;
  ferrule_dtype dtype;
  int64_t rows;
  int64_t width;
  Tensor x = In(0, {rows, width});
  Tensor g = In(1, {rows, width});
  Tensor halves = In(0, {rows, 2 * width});
  Tensor weight = In(1, {width});
  Tensor out = Out(0, {rows, width});
  Tensor second_out = Out(1, {rows, width});
  Tensor grad_weight = Out(1, {width});

  // For the attention operators, a row is a token's heads.
  int64_t dim = std::clamp<int64_t>(width / 2 * 2, 2, kLongestHead);
  int64_t heads = std::max<int64_t>(width / dim, 1);
  int32_t tokens = static_cast<int32_t>(rows);
  Tensor query = Out(0, {rows, heads, dim});
  Tensor value = In(0, {rows, heads, dim});
  Tensor key_cache = Out(1, {rows, 1, heads, dim});
  Tensor value_cache = Out(2, {rows, 1, heads, dim});
  Tensor slots = {memory.counting.data(), {rows}};
  Tensor positions = {memory.counting.data(), {rows}, {0}};
  std::vector<float> angles = std::vector<float>(dim, std::sqrt(0.5F));
  Tensor table = {angles.data(), {1, dim}};
};

struct Operator {
  const char* name;
  int tensors_moved;  // Read plus written.
  std::function<void(const Problem&)> call;
};

std::vector<Operator> Operators() {
  using namespace ferrule;
  using P = const Problem&;
  return {
      {"softmax", 2, [](P p) { softmax(p.x, p.out); }},
      {"log_softmax", 2, [](P p) { log_softmax(p.x, p.out); }},
      {"causal_softmax", 2,
       [](P p) {
         const int64_t queries = std::min(p.rows, p.width);
         const Dims shape = {p.rows / queries, queries, p.width};
         causal_softmax(p.In(0, shape), p.Out(0, shape));
       }},
      {"softmax_dropout", 2, [](P p) { softmax_dropout(p.x, p.out, 0.1, 1, {.bias = p.weight}); }},
      {"softmax_backward", 3, [](P p) { softmax_backward(p.g, p.x, p.out); }},
      {"log_softmax_backward", 3, [](P p) { log_softmax_backward(p.g, p.x, p.out); }},
      {"causal_softmax_backward", 3,
       [](P p) {
         const int64_t queries = std::min(p.rows, p.width);
         const Dims shape = {p.rows / queries, queries, p.width};
         causal_softmax_backward(p.In(1, shape), p.In(0, shape), p.Out(0, shape));
       }},
      {"softmax_dropout_backward", 3,
       [](P p) {
         softmax_dropout_backward(p.g, p.x, p.out, 0.1, 1, {.grad_bias = p.grad_weight});
       }},
      {"rms_norm", 2, [](P p) { rms_norm(p.x, p.out, p.weight); }},
      {"layer_norm", 2, [](P p) { layer_norm(p.x, p.out, p.weight, p.weight); }},
      {"fused_add_rms_norm", 4, [](P p) { fused_add_rms_norm(p.out, p.second_out, p.weight); }},
      {"rms_norm_backward", 3,
       [](P p) { rms_norm_backward(p.g, p.x, p.out, p.weight, p.grad_weight); }},
      {"layer_norm_backward", 3,
       [](P p) { layer_norm_backward(p.g, p.x, p.out, p.weight, p.grad_weight); }},
      {"silu_and_mul", 3, [](P p) { silu_and_mul(p.halves, p.out); }},
      {"gelu_and_mul", 3, [](P p) { gelu_and_mul(p.halves, p.out); }},
      {"gelu", 2, [](P p) { gelu(p.x, p.out); }},
      {"linear", 1, [](P p) { linear(p.weight, p.x, p.Out(0, {p.rows})); }},
      {"rotary_embedding", 2,
       [](P p) { rotary_embedding(p.positions, p.query, {}, p.dim, p.table, true); }},
      {"reshape_and_cache_flash", 4,
       [](P p) { reshape_and_cache_flash(p.value, p.value, p.key_cache, p.value_cache, p.slots); }},
      {"rope_and_cache", 5,
       [](P p) {
         rope_and_cache(p.positions, p.Out(0, {p.rows, 0, p.dim}), p.query, p.value, p.table, true,
                        p.key_cache, p.value_cache, p.slots);
       }},
      {"paged_attention", 2,
       [](P p) {
         const Dims queries = {1, p.heads, p.dim};
         paged_attention(p.In(0, queries), p.key_cache, p.value_cache,
                         {p.memory.counting.data(), {1, p.rows}}, {&p.tokens, {1}},
                         p.Out(0, queries));
       }},
      {"sample", 1,
       [](P p) {
         sample(p.x, {p.memory.outputs.data(), FERRULE_I64, {p.rows}}, {.top_p = 0.9, .seed = 1});
       }},
  };
}

// The best of several batches.
double SecondsOf(const std::function<void()>& call) {
  const auto time = [&](int64_t calls) {
    const auto start = std::chrono::steady_clock::now();
    for (int64_t i = 0; i < calls; ++i) call();
    return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() /
           static_cast<double>(calls);
  };
  time(1);
  const auto calls = static_cast<int64_t>(std::ceil(0.003 / time(1)));
  double best = time(calls);
  for (int batch = 0; batch < 4; ++batch) best = std::min(best, time(calls));
  return best;
}

// A thread keeps its scratch, so a new thread shows all that a call takes.
double ScratchMebibytes(const std::function<void()>& call) {
  const auto in_use = [] {
    const auto heap = mallinfo2();
    return static_cast<double>(heap.uordblks + heap.hblkhd);
  };
  double bytes = 0;
  std::thread([&] {
    const double before = in_use();
    call();
    bytes = in_use() - before;
  }).join();
  return bytes / (1 << 20);
}

}  // namespace

int main(int count, char** words) {  // NOLINT(bugprone-exception-escape): it ends either way.
  const auto seed =
      count > 1 ? static_cast<uint32_t>(std::stoul(words[1])) : std::random_device()() % 1'000'000;
  std::mt19937 random(seed);
  Memory memory(random);
  std::println(
      "Seed {}, {}, {} threads. Times are in µs, beside their share of a copy's speed.\n\n"
      "| Operator | Row | Least | 3,000 elements | 300,000 | 3 million | 30 million | Scratch, "
      "MiB: 3 and 30 million |\n"
      "| --- | --- | --: | --: | --: | --: | --: | --: |",
      seed, ferrule_cpu_target(), ferrule_num_threads());
  for (const Operator& op : Operators()) {
    const auto dtype = static_cast<ferrule_dtype>(FERRULE_F32 + random() % 3);
    const auto width = static_cast<int64_t>(
        std::exp(std::uniform_real_distribution(std::log(16.0), std::log(3000.0))(random)));
    const char* const types[] = {"f32", "f16", "bf16"};
    const Problem least(memory, dtype, 1, 1);
    std::print("| `{}` | {} {} | {:.2f} |", op.name, width, types[dtype - FERRULE_F32],
               1e6 * SecondsOf([&] { op.call(least); }));
    double scratch[2] = {};
    for (const int64_t size : kSizes) {
      const Problem problem(memory, dtype, size / width, width);
      const size_t bytes =
          problem.rows * width * (dtype == FERRULE_F32 ? 4 : 2) * op.tensors_moved / 2;
      const auto copy = [&](bool streaming) {
        return SecondsOf([&] {
          ferrule_benchmark_copy(nullptr, memory.outputs.data(), memory.inputs.data(), bytes,
                                 streaming);
        });
      };
      const double limit = std::min(copy(false), copy(true));
      const double seconds = SecondsOf([&] { op.call(problem); });
      std::print(" {:.1f} ({:.0f}%) |", 1e6 * seconds, 100 * limit / seconds);
      scratch[size == kMostElements] = ScratchMebibytes([&] { op.call(problem); });
    }
    std::println(" {:.2f}, {:.2f} |", scratch[0], scratch[1]);
  }
}
