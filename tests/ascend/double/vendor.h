// The least of CANN's interface that Ferrule and its tests use, declared from its public documents.
#pragma once

#include <cstddef>
#include <cstdint>

using aclError = int;
using aclnnStatus = int32_t;
using aclrtStream = void*;
struct aclTensor;
struct aclTensorList;
struct aclScalar;
struct aclIntArray;
struct aclOpExecutor;

inline constexpr aclError ACL_SUCCESS = 0;

// NOLINTBEGIN(performance-enum-size): they are C's.
enum aclDataType {
  ACL_FLOAT = 0,
  ACL_FLOAT16 = 1,
  ACL_INT8 = 2,
  ACL_INT32 = 3,
  ACL_UINT8 = 4,
  ACL_INT16 = 6,
  ACL_INT64 = 9,
  ACL_BOOL = 12,
  ACL_BF16 = 27
};
enum aclFormat { ACL_FORMAT_ND = 2 };
enum aclrtMemMallocPolicy { ACL_MEM_MALLOC_HUGE_FIRST = 0 };
enum aclrtMemcpyKind {
  ACL_MEMCPY_HOST_TO_DEVICE = 1,
  ACL_MEMCPY_DEVICE_TO_HOST = 2,
  ACL_MEMCPY_HOST_TO_BUF_TO_DEVICE = 5
};
// NOLINTEND(performance-enum-size)

#pragma GCC visibility push(default)
extern "C" {

const char* aclGetRecentErrMsg();
aclError aclrtGetDeviceCount(uint32_t* count);
aclError aclrtGetDevice(int32_t* device);
aclError aclrtSetDevice(int32_t device);
aclError aclrtSynchronizeDevice();
aclError aclrtSynchronizeStream(aclrtStream stream);
aclError aclrtMalloc(void** memory, size_t bytes, aclrtMemMallocPolicy policy);
aclError aclrtFree(void* memory);
aclError aclrtMallocHost(void** memory, size_t bytes);
aclError aclrtMemcpy(void* to, size_t room, const void* from, size_t bytes, aclrtMemcpyKind kind);
aclError aclrtMemcpyAsync(void* to, size_t room, const void* from, size_t bytes,
                          aclrtMemcpyKind kind, aclrtStream stream);

aclTensor* aclCreateTensor(const int64_t* shape, uint64_t rank, aclDataType dtype,
                           const int64_t* strides, int64_t offset, aclFormat format,
                           const int64_t* storage_shape, uint64_t storage_rank, void* storage);
aclTensorList* aclCreateTensorList(const aclTensor* const* tensors, uint64_t count);
aclScalar* aclCreateScalar(void* value, aclDataType dtype);
aclIntArray* aclCreateIntArray(const int64_t* values, uint64_t count);
aclnnStatus aclDestroyTensor(const aclTensor* tensor);
aclnnStatus aclDestroyTensorList(const aclTensorList* list);
aclnnStatus aclDestroyScalar(const aclScalar* scalar);
aclnnStatus aclDestroyIntArray(const aclIntArray* array);
aclnnStatus aclDestroyAclOpExecutor(aclOpExecutor* executor);

// An operator's two phases.
#define ACL_DOUBLE_DECLARE(name, ...)                                                         \
  aclnnStatus aclnn##name##GetWorkspaceSize(__VA_ARGS__, uint64_t* workspace_bytes,           \
                                            aclOpExecutor** executor);                        \
  aclnnStatus aclnn##name(void* workspace, uint64_t workspace_bytes, aclOpExecutor* executor, \
                          aclrtStream stream)

ACL_DOUBLE_DECLARE(Add, const aclTensor* a, const aclTensor* b, const aclScalar* alpha,
                   aclTensor* out);
ACL_DOUBLE_DECLARE(Addmm, const aclTensor* bias, const aclTensor* a, const aclTensor* b,
                   const aclScalar* beta, const aclScalar* alpha, aclTensor* out, int8_t math);
ACL_DOUBLE_DECLARE(Adds, const aclTensor* x, const aclScalar* addend, const aclScalar* alpha,
                   aclTensor* out);
ACL_DOUBLE_DECLARE(Amax, const aclTensor* x, const aclIntArray* axes, bool keep, aclTensor* out);
ACL_DOUBLE_DECLARE(Amin, const aclTensor* x, const aclIntArray* axes, bool keep, aclTensor* out);
ACL_DOUBLE_DECLARE(Arange, const aclScalar* start, const aclScalar* end, const aclScalar* step,
                   aclTensor* out);
ACL_DOUBLE_DECLARE(BatchMatMul, const aclTensor* a, const aclTensor* b, aclTensor* out,
                   int8_t math);
ACL_DOUBLE_DECLARE(BitwiseAndScalar, const aclTensor* x, const aclScalar* mask, aclTensor* out);
ACL_DOUBLE_DECLARE(BitwiseXorTensor, const aclTensor* a, const aclTensor* b, aclTensor* out);
ACL_DOUBLE_DECLARE(Clamp, const aclTensor* x, const aclScalar* lowest, const aclScalar* highest,
                   aclTensor* out);
ACL_DOUBLE_DECLARE(Cumsum, const aclTensor* x, int64_t axis, aclDataType dtype, aclTensor* out);
ACL_DOUBLE_DECLARE(Div, const aclTensor* a, const aclTensor* b, aclTensor* out);
ACL_DOUBLE_DECLARE(DropoutDoMask, const aclTensor* x, const aclTensor* mask, double probability,
                   aclTensor* out);
ACL_DOUBLE_DECLARE(DropoutGenMaskV2Tensor, const aclIntArray* shape, double probability,
                   const aclTensor* seed, const aclTensor* offset, int64_t more_offset,
                   aclDataType probability_type, aclTensor* out);
ACL_DOUBLE_DECLARE(EqScalar, const aclTensor* x, const aclScalar* value, aclTensor* out);
ACL_DOUBLE_DECLARE(Erfc, const aclTensor* x, aclTensor* out);
ACL_DOUBLE_DECLARE(Exp, const aclTensor* x, aclTensor* out);
ACL_DOUBLE_DECLARE(FloorDivides, const aclTensor* x, const aclScalar* divisor, aclTensor* out);
ACL_DOUBLE_DECLARE(
    FusedInferAttentionScoreV3, const aclTensor* query, const aclTensorList* keys,
    const aclTensorList* values, const aclTensor* shift, const aclTensor* mask,
    const aclIntArray* query_lengths, const aclIntArray* key_lengths, const aclTensor* dequant1,
    const aclTensor* quant1, const aclTensor* dequant2, const aclTensor* quant2,
    const aclTensor* quant_offset, const aclTensor* antiquant, const aclTensor* antiquant_offset,
    const aclTensor* table, const aclTensor* query_padding, const aclTensor* key_padding,
    const aclTensor* key_scale, const aclTensor* key_offset, const aclTensor* value_scale,
    const aclTensor* value_offset, const aclTensor* key_prefix, const aclTensor* value_prefix,
    const aclIntArray* prefix_length, const aclTensor* query_rope, const aclTensor* key_rope,
    const aclTensor* key_rope_scale, int64_t heads, double scale, int64_t before, int64_t after,
    char* layout, int64_t kv_heads, int64_t sparse_mode, int64_t precision, int64_t block_size,
    int64_t antiquant_mode, bool gives_lse, int64_t key_mode, int64_t value_mode,
    const aclTensor* out, const aclTensor* lse);
ACL_DOUBLE_DECLARE(Gather, const aclTensor* x, int64_t axis, const aclTensor* index,
                   aclTensor* out);
ACL_DOUBLE_DECLARE(GeScalar, const aclTensor* x, const aclScalar* value, aclTensor* out);
ACL_DOUBLE_DECLARE(GeTensor, const aclTensor* a, const aclTensor* b, aclTensor* out);
ACL_DOUBLE_DECLARE(IndexSelect, const aclTensor* x, int64_t axis, const aclTensor* index,
                   aclTensor* out);
ACL_DOUBLE_DECLARE(InplaceCopy, aclTensor* to, const aclTensor* from);
ACL_DOUBLE_DECLARE(InplaceFillScalar, aclTensor* x, const aclScalar* value);
ACL_DOUBLE_DECLARE(InplaceMaskedFillScalar, aclTensor* x, const aclTensor* mask,
                   const aclScalar* value);
ACL_DOUBLE_DECLARE(LayerNorm, const aclTensor* x, const aclIntArray* shape, const aclTensor* weight,
                   const aclTensor* bias, double eps, aclTensor* out, aclTensor* means,
                   aclTensor* gains);
ACL_DOUBLE_DECLARE(Log, const aclTensor* x, aclTensor* out);
ACL_DOUBLE_DECLARE(LogicalOr, const aclTensor* a, const aclTensor* b, aclTensor* out);
ACL_DOUBLE_DECLARE(LtTensor, const aclTensor* a, const aclTensor* b, aclTensor* out);
ACL_DOUBLE_DECLARE(Mm, const aclTensor* a, const aclTensor* b, aclTensor* out, int8_t math);
ACL_DOUBLE_DECLARE(Mul, const aclTensor* a, const aclTensor* b, aclTensor* out);
ACL_DOUBLE_DECLARE(Muls, const aclTensor* x, const aclScalar* factor, aclTensor* out);
ACL_DOUBLE_DECLARE(NeTensor, const aclTensor* a, const aclTensor* b, aclTensor* out);
ACL_DOUBLE_DECLARE(ReduceSum, const aclTensor* x, const aclIntArray* axes, bool keep,
                   aclDataType dtype, aclTensor* out);
ACL_DOUBLE_DECLARE(RmsNorm, const aclTensor* x, const aclTensor* weight, double eps,
                   const aclTensor* out, const aclTensor* gains);
ACL_DOUBLE_DECLARE(RotaryPositionEmbedding, const aclTensor* x, const aclTensor* cos,
                   const aclTensor* sin, int64_t mode, aclTensor* out);
ACL_DOUBLE_DECLARE(ScatterPaKvCache, const aclTensor* key, aclTensor* key_cache,
                   const aclTensor* slots, const aclTensor* value, aclTensor* value_cache,
                   const aclTensor* compress_lens, const aclTensor* compress_offsets,
                   const aclTensor* seq_lens, char* cache_mode, char* scatter_mode,
                   const aclIntArray* strides, const aclIntArray* offsets);
ACL_DOUBLE_DECLARE(Sigmoid, const aclTensor* x, aclTensor* out);
ACL_DOUBLE_DECLARE(Softmax, const aclTensor* x, int64_t axis, aclTensor* out);
ACL_DOUBLE_DECLARE(LogSoftmax, const aclTensor* x, int64_t axis, aclTensor* out);
ACL_DOUBLE_DECLARE(LogSoftmaxBackward, const aclTensor* g, const aclTensor* y, int64_t axis,
                   aclTensor* out);
ACL_DOUBLE_DECLARE(SoftmaxBackward, const aclTensor* g, const aclTensor* y, int64_t axis,
                   aclTensor* out);
ACL_DOUBLE_DECLARE(Sort, const aclTensor* x, bool stable, int64_t axis, bool descending,
                   aclTensor* values, aclTensor* indices);
ACL_DOUBLE_DECLARE(SWhere, const aclTensor* condition, const aclTensor* a, const aclTensor* b,
                   aclTensor* out);
ACL_DOUBLE_DECLARE(SwiGlu, const aclTensor* x, int64_t axis, const aclTensor* out);
ACL_DOUBLE_DECLARE(Tanh, const aclTensor* x, aclTensor* out);
ACL_DOUBLE_DECLARE(Triu, const aclTensor* x, int64_t diagonal, aclTensor* out);

}  // extern "C"
#pragma GCC visibility pop
