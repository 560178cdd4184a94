// Mistakes that a back end could make, each of which the double must catch.
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <string_view>

#include "../native/expect.h"
#include "device_memory.h"

namespace {

using Shape = std::vector<int64_t>;
using Handle = std::unique_ptr<aclTensor, decltype(&aclDestroyTensor)>;

Handle View(void* data, aclDataType dtype, const Shape& shape, int64_t step = 1) {
  Shape strides(shape.size());
  int64_t storage = step;
  for (size_t axis = shape.size(); axis-- > 0; storage *= shape[axis]) strides[axis] = storage;
  return {aclCreateTensor(shape.data(), shape.size(), dtype, strides.data(), 0, ACL_FORMAT_ND,
                          &storage, 1, data),
          aclDestroyTensor};
}

void ExpectCaught(bool failed_as_wanted, std::string_view rule, Here here = Here::current()) {
  const char* message = aclGetRecentErrMsg();
  Expect(failed_as_wanted && message && std::string_view(message).contains(rule), here);
}

struct Bench {
  Handle Fresh(aclDataType dtype, const Shape& shape, int64_t step = 1) {
    return View(memory.Allocate(1 << 16), dtype, shape, step);
  }
  Handle Index(int64_t value) { return View(memory.Upload(&value, 8), ACL_INT64, {1}); }

  aclnnStatus Scatter(const Handle& key, const Handle& cache, const Handle& slots) {
    const Handle none = Fresh(ACL_FLOAT16, {});
    const aclnnStatus status = aclnnScatterPaKvCacheGetWorkspaceSize(
        key.get(), cache.get(), slots.get(), none.get(), none.get(), nullptr, nullptr, nullptr,
        nullptr, nullptr, nullptr, nullptr, &bytes, &executor);
    return status != 0 ? status : aclnnScatterPaKvCache(nullptr, 0, executor, nullptr);
  }

  aclnnStatus Rotary(int64_t heads, int64_t width) {
    const Handle table = Fresh(ACL_FLOAT, {1, 1, 1, width});
    return aclnnRotaryPositionEmbeddingGetWorkspaceSize(
        Fresh(ACL_FLOAT, {1, 1, heads, width}).get(), table.get(), table.get(), 0,
        Fresh(ACL_FLOAT, {1, 1, heads, width}).get(), &bytes, &executor);
  }

  // One token of one sequence, in a cache of one block.
  aclnnStatus Decode(int64_t heads, int64_t block_size, int64_t length, int32_t block = 0) {
    const auto cache = [&] {
      const aclTensor* tensor = Fresh(ACL_BF16, {1, block_size, 16}).release();
      return std::shared_ptr<aclTensorList>(aclCreateTensorList(&tensor, 1), aclDestroyTensorList);
    };
    const auto keys = cache();
    const auto values = cache();
    const Handle query = Fresh(ACL_BF16, {1, heads, 1, 16});
    const Handle out = Fresh(ACL_BF16, {1, heads, 1, 16});
    const Handle table = View(memory.Upload(std::array{block, block}.data(), 8), ACL_INT32, {1, 2});
    const std::shared_ptr<aclIntArray> lengths(aclCreateIntArray(&length, 1), aclDestroyIntArray);
    char layout[] = "BNSD";
    const aclnnStatus status = aclnnFusedInferAttentionScoreV3GetWorkspaceSize(
        query.get(), keys.get(), values.get(), {}, {}, {}, lengths.get(), {}, {}, {}, {}, {}, {},
        {}, table.get(), {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, {}, heads, 1, 0, 0, layout, 1,
        0, 0, block_size, 0, false, 0, 0, out.get(), {}, &bytes, &executor);
    return status != 0 ? status : aclnnFusedInferAttentionScoreV3(nullptr, 0, executor, nullptr);
  }

  aclnnStatus PrepareSoftmax(const Handle& x, const Handle& out) {
    return aclnnSoftmaxGetWorkspaceSize(x.get(), 0, out.get(), &bytes, &executor);
  }

  DeviceMemory memory;
  uint64_t bytes = 0;
  aclOpExecutor* executor = nullptr;
};

void BadTensors(Bench& bench) {
  char* device = bench.memory.Allocate(64);
  alignas(32) float host[4] = {};
  ExpectCaught(!View(device + 4, ACL_FLOAT, {4}), "aligned");
  ExpectCaught(!View(device, ACL_FLOAT, {4}, -1), "negative");
  ExpectCaught(!View(device, ACL_FLOAT, Shape(9, 1)), "rank");
  ExpectCaught(!View(device, ACL_FLOAT, {17}), "one live allocation");
  ExpectCaught(!View(host, ACL_FLOAT, {4}), "must");
}

void BadOperands(Bench& bench) {
  const Handle x = bench.Fresh(ACL_FLOAT, {4});
  ExpectCaught(bench.PrepareSoftmax(x, x) != 0, "must not be an input");
  ExpectCaught(bench.Rotary(1000, 2) != 0, "below 1000");
  ExpectCaught(bench.Rotary(1, 896) != 0, "below 896");
  ExpectCaught(bench.Scatter(bench.Fresh(ACL_FLOAT, {1, 1, 2}),
                             bench.Fresh(ACL_FLOAT, {2, 2, 1, 2}), bench.Index(0)) != 0,
               "f16 or bf16");
  ExpectCaught(bench.Scatter(bench.Fresh(ACL_BF16, {1, 1, 2}),
                             bench.Fresh(ACL_BF16, {2, 2, 1, 2}, 2), bench.Index(0)) != 0,
               "dense");
}

void StrayIndices(Bench& bench) {
  Expect(bench.Scatter(bench.Fresh(ACL_BF16, {1, 1, 2}), bench.Fresh(ACL_BF16, {2, 2, 1, 2}),
                       bench.Index(4)) == 0);
  ExpectCaught(aclrtSynchronizeDevice() != 0, "strays past the cache");

  const Handle table = bench.Fresh(ACL_FLOAT, {3, 2});
  const Handle out = bench.Fresh(ACL_FLOAT, {1, 2});
  for (const int64_t row : {-1, 3}) {
    const Handle index = bench.Index(row);
    aclnnIndexSelectGetWorkspaceSize(table.get(), 0, index.get(), out.get(), &bench.bytes,
                                     &bench.executor);
    aclnnIndexSelect(nullptr, 0, bench.executor, nullptr);
    ExpectCaught(aclrtSynchronizeDevice() != 0, "strays past the table");
  }
}

void BadAttention(Bench& bench) {
  Expect(bench.Decode(64, 16, 16) == 0 && aclrtSynchronizeDevice() == 0);
  ExpectCaught(bench.Decode(65, 16, 16) != 0, "groups of at most 64");
  ExpectCaught(bench.Decode(1, 8, 8) != 0, "multiple of 16 tokens");
  ExpectCaught(bench.Decode(1, 16, 17) != 0, "no more pages");
  ExpectCaught(bench.Decode(1, 16, 33) != 0, "fit the table");
  Expect(bench.Decode(1, 16, 1, /*block=*/1) == 0);
  ExpectCaught(aclrtSynchronizeDevice() != 0, "strays past the cache");
}

void BadLifetimes(Bench& bench) {
  const Handle out = bench.Fresh(ACL_FLOAT, {4});
  bench.PrepareSoftmax(bench.Fresh(ACL_FLOAT, {4}), out);
  ExpectCaught(aclnnSoftmax(nullptr, 0, bench.executor, nullptr) != 0, "alive");

  const Handle strided = bench.Fresh(ACL_FLOAT, {4}, 2);
  bench.PrepareSoftmax(strided, out);
  ExpectCaught(aclnnSoftmax(nullptr, 0, bench.executor, nullptr) != 0, "too small");

  bench.PrepareSoftmax(strided, out);
  Expect(acl_double_tally().handles == 3);
  Expect(aclnnSoftmax(DeviceMemory().Allocate(bench.bytes), bench.bytes, bench.executor, nullptr) ==
         0);
  ExpectCaught(aclrtSynchronizeDevice() != 0, "must");  // The workspace is gone.
  ExpectCaught(aclnnSoftmax(nullptr, 0, bench.executor, nullptr) != 0, "serves once");
}

void TheHostCannotReadOrCopyUnnoticed(Bench& bench) {
  char* device = bench.memory.Allocate(8);
  if (fork() == 0) {
    std::signal(SIGSEGV, [](int) { _exit(3); });
    _exit(*static_cast<volatile char*>(device) == 3);
  }
  int status = 0;
  wait(&status);
  Expect(WIFEXITED(status) && WEXITSTATUS(status) == 3);

  alignas(64) int64_t unpinned = 0;
  acl_double_reset(0);
  aclrtMemcpyAsync(&unpinned, 8, device, 8, ACL_MEMCPY_DEVICE_TO_HOST, nullptr);
  Expect(acl_double_tally().waits == 1 && acl_double_tally().copies == 1 && unpinned == -1);
  ExpectCaught(
      aclrtMemcpyAsync(&unpinned, 4, device + 4, 4, ACL_MEMCPY_DEVICE_TO_HOST, nullptr) != 0,
      "aligned to 64");
}

}  // namespace

int main() {  // NOLINT(bugprone-exception-escape): the test fails either way.
  aclrtSetDevice(0);
  Bench bench;
  for (const auto test : {BadTensors, BadOperands, StrayIndices, BadAttention, BadLifetimes,
                          TheHostCannotReadOrCopyUnnoticed}) {
    test(bench);
  }
  return Verdict();
}
