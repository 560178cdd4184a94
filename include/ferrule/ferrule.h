/* Ferrule's C ABI. docs/operators.md gives each operator's formula, shapes and limits.
 *
 * An operator is one function of a context and an argument struct. Both structs begin with their
 * size and grow by appending fields whose zero is the default, so fill them like this:
 *
 *   ferrule_softmax_args args = {.struct_size = sizeof args, .x = &x, .dim = -1, .out = &out};
 *   if (ferrule_softmax(NULL, &args) != FERRULE_OK) puts(ferrule_last_error());
 *
 * Calls are thread-safe and keep no pointer. A call that fails has written nothing. */
#ifndef FERRULE_FERRULE_H_
#define FERRULE_FERRULE_H_

/* NOLINTBEGIN(modernize-*, performance-enum-size): this is C. */
#include <stddef.h>
#include <stdint.h>

#define FERRULE_API __attribute__((visibility("default")))
#define FERRULE_MAX_RANK 8

#ifdef __cplusplus
extern "C" {
#endif

typedef enum ferrule_status {
  FERRULE_OK = 0,
  FERRULE_INVALID_ARGUMENT = 1, /* A shape, layout, overlap or value breaks the contract. */
  FERRULE_INVALID_TYPE = 2,     /* An element type breaks the contract. */
  FERRULE_INVALID_INDEX = 3,    /* An axis, position or slot is out of range. */
  FERRULE_UNSUPPORTED = 4,      /* A valid call that this build or back end cannot do. */
  FERRULE_OUT_OF_MEMORY = 5,
  FERRULE_INTERNAL_ERROR = 6
} ferrule_status;

typedef enum ferrule_dtype {
  FERRULE_F32 = 1,
  FERRULE_F16 = 2,
  FERRULE_BF16 = 3,
  FERRULE_F64 = 4,
  FERRULE_I32 = 5,
  FERRULE_I64 = 6,
  FERRULE_U8 = 7,
  FERRULE_FP8_E4M3 = 8, /* The "fn" variant: no infinities, largest value 448. */
  FERRULE_FP8_E5M2 = 9,
  FERRULE_BOOL = 10
} ferrule_dtype;

typedef enum ferrule_backend {
  FERRULE_BACKEND_CPU = 0,
  FERRULE_BACKEND_CUDA = 1,
  FERRULE_BACKEND_METAX = 2,
  FERRULE_BACKEND_HIP = 3,
  FERRULE_BACKEND_ASCEND = 4
} ferrule_backend;

/* A view of memory that the caller owns. */
typedef struct ferrule_tensor {
  void* data;    /* The element at index zero, aligned to its own size. */
  int32_t dtype; /* A ferrule_dtype. */
  int32_t rank;
  const int64_t* shape;
  const int64_t* strides; /* In elements, of either sign. NULL means dense and row-major. */
} ferrule_tensor;

typedef void (*ferrule_task)(void* task_data, int32_t index);

/* Where a call runs. A NULL context means the CPU, on Ferrule's own threads. */
typedef struct ferrule_context {
  size_t struct_size;
  int32_t backend; /* A ferrule_backend. Tensors live there, unless their field says not. */
  int32_t threads; /* The most CPU threads to use. 0 means ferrule_num_threads(). */
  /* Lends the caller's threads: calls task(task_data, i) once for each i in [0, count), in any
   * order and on any threads, and returns when all have. NULL means Ferrule's own threads. */
  void (*parallel_for)(void* user_data, int32_t count, ferrule_task task, void* task_data);
  void* user_data; /* Passed to both callbacks. */

  /* The rest is for GPUs and NPUs, where a call queues its work and returns at once. */
  int64_t device; /* Its number. The thread's current device is left as it was. */
  void* stream;   /* A cudaStream_t, mcStream_t, hipStream_t or aclrtStream. NULL: the default. */
  /* Returns device memory, aligned to 64 bytes, or NULL if there is none. Once the call returns,
   * later work on the stream may reuse it. A NULL callback means a GPU vendor's own pool.
   * Ascend needs the callback, and calls it several times. */
  void* (*allocate_scratch)(void* user_data, size_t bytes);
  /* Pinned host memory that starts as 0. A kernel that skips a token for its bad index sets it. The
   * next call with this flag then clears it, does nothing else and returns FERRULE_INVALID_INDEX.
   * NULL means a flag of the calling thread's own. Ascend needs it aligned to 64 bytes. */
  int64_t* index_flag;
} ferrule_context;

/* ---- Operators ---- */

typedef struct ferrule_softmax_args {
  size_t struct_size;
  const ferrule_tensor* x;
  const ferrule_tensor* out; /* x's shape, any floating type. May be x. */
  int64_t dim;               /* Negative counts from the end: the last axis is -1. */
} ferrule_softmax_args;

FERRULE_API ferrule_status ferrule_softmax(const ferrule_context* context,
                                           const ferrule_softmax_args* args);

typedef struct ferrule_log_softmax_args {
  size_t struct_size;
  const ferrule_tensor* x; /* All as for softmax. */
  const ferrule_tensor* out;
  int64_t dim;
} ferrule_log_softmax_args;

FERRULE_API ferrule_status ferrule_log_softmax(const ferrule_context* context,
                                               const ferrule_log_softmax_args* args);

typedef struct ferrule_causal_softmax_args {
  size_t struct_size;
  const ferrule_tensor* x;   /* [..., queries, keys] */
  const ferrule_tensor* out; /* x's shape and type. May be x. */
} ferrule_causal_softmax_args;

FERRULE_API ferrule_status ferrule_causal_softmax(const ferrule_context* context,
                                                  const ferrule_causal_softmax_args* args);

typedef struct ferrule_softmax_dropout_args {
  size_t struct_size;
  const ferrule_tensor* input;
  const ferrule_tensor* mask; /* Optional. Added first; broadcasts to input's shape. */
  const ferrule_tensor* bias; /* Optional. Added second; broadcasts likewise. */
  const ferrule_tensor* out;  /* input's shape and type. May be input. */
  /* Optional. Receives the softmax before dropout. May be input, unless out is. */
  const ferrule_tensor* probabilities;
  double dropout_prob;
  int32_t is_inference; /* Nonzero turns dropout off. */
  int32_t fresh_seed;   /* Nonzero: every call, and every replay of a graph, draws its own seed. */
  /* Otherwise the same seed and offset give the same mask: change one of them for every call. */
  uint64_t seed;
  uint64_t offset;
  const ferrule_tensor* seed_tensor;   /* Optional. One int64, read in place of seed. */
  const ferrule_tensor* offset_tensor; /* Optional. One int64, read in place of offset. */
} ferrule_softmax_dropout_args;

FERRULE_API ferrule_status ferrule_softmax_dropout(const ferrule_context* context,
                                                   const ferrule_softmax_dropout_args* args);

typedef struct ferrule_rotary_embedding_args {
  size_t struct_size;
  const ferrule_tensor* positions; /* [tokens] or [batch, sequence] */
  const ferrule_tensor* query;     /* [..., heads * head_size] or [..., heads, head_size] */
  const ferrule_tensor* key;       /* Optional. Like query, with its own head count. */
  int64_t head_size;
  const ferrule_tensor* cos_sin_cache; /* [positions, width]: the cosines, then the sines. */
  int32_t is_neox;                     /* Nonzero pairs i with i + width/2; zero, 2i with 2i+1. */
  int32_t inverse;                     /* Nonzero negates the sines. */
  int64_t rope_dim_offset;             /* Where in each head the rotated part starts. */
} ferrule_rotary_embedding_args;

FERRULE_API ferrule_status ferrule_rotary_embedding(const ferrule_context* context,
                                                    const ferrule_rotary_embedding_args* args);

typedef struct ferrule_reshape_and_cache_flash_args {
  size_t struct_size;
  const ferrule_tensor* key;          /* [at least tokens, heads, dim] */
  const ferrule_tensor* value;        /* Like key, with its own dim. */
  const ferrule_tensor* key_cache;    /* [blocks, block_size, heads, dim], any strides. */
  const ferrule_tensor* value_cache;  /* Like key_cache, with value's dim. */
  const ferrule_tensor* slot_mapping; /* [tokens]. Negative slots are skipped. */
  const char* kv_cache_dtype;         /* "auto" (or NULL), "fp8", "fp8_e4m3" or "fp8_e5m2". */
  const ferrule_tensor* k_scale;      /* Optional. f32, one value or one a head. */
  const ferrule_tensor* v_scale;
  float k_scale_value; /* The scale if there is no tensor. 0 means 1. */
  float v_scale_value;
} ferrule_reshape_and_cache_flash_args;

FERRULE_API ferrule_status ferrule_reshape_and_cache_flash(
    const ferrule_context* context, const ferrule_reshape_and_cache_flash_args* args);

typedef struct ferrule_rms_norm_args {
  size_t struct_size;
  const ferrule_tensor* x;
  const ferrule_tensor* weight; /* Optional. [width], any floating type. */
  const ferrule_tensor* out;    /* x's shape and type. May be x. */
  double eps;                   /* Taken as given: Python's default is 1e-6. */
} ferrule_rms_norm_args;

FERRULE_API ferrule_status ferrule_rms_norm(const ferrule_context* context,
                                            const ferrule_rms_norm_args* args);

typedef struct ferrule_layer_norm_args {
  size_t struct_size;
  const ferrule_tensor* x;
  const ferrule_tensor* weight; /* Optional, like bias. */
  const ferrule_tensor* bias;
  const ferrule_tensor* out;
  double eps; /* Python's default is 1e-5. */
} ferrule_layer_norm_args;

FERRULE_API ferrule_status ferrule_layer_norm(const ferrule_context* context,
                                              const ferrule_layer_norm_args* args);

typedef struct ferrule_fused_add_rms_norm_args {
  size_t struct_size;
  const ferrule_tensor* x;        /* Receives the norm of the new residual. */
  const ferrule_tensor* residual; /* x's shape and type. Receives x + residual. */
  const ferrule_tensor* weight;
  double eps;
} ferrule_fused_add_rms_norm_args;

FERRULE_API ferrule_status ferrule_fused_add_rms_norm(const ferrule_context* context,
                                                      const ferrule_fused_add_rms_norm_args* args);

typedef struct ferrule_silu_and_mul_args {
  size_t struct_size;
  const ferrule_tensor* x;   /* [..., 2 * width] */
  const ferrule_tensor* out; /* [..., width], of x's type. */
} ferrule_silu_and_mul_args;

FERRULE_API ferrule_status ferrule_silu_and_mul(const ferrule_context* context,
                                                const ferrule_silu_and_mul_args* args);

typedef struct ferrule_gelu_and_mul_args {
  size_t struct_size;
  const ferrule_tensor* x;
  const ferrule_tensor* out;
  const char* approximate; /* "none" (or NULL) or "tanh". */
} ferrule_gelu_and_mul_args;

FERRULE_API ferrule_status ferrule_gelu_and_mul(const ferrule_context* context,
                                                const ferrule_gelu_and_mul_args* args);

typedef struct ferrule_gelu_args {
  size_t struct_size;
  const ferrule_tensor* x;
  const ferrule_tensor* out; /* x's shape and type. May be x. */
  const char* approximate;
} ferrule_gelu_args;

FERRULE_API ferrule_status ferrule_gelu(const ferrule_context* context,
                                        const ferrule_gelu_args* args);

typedef struct ferrule_linear_args {
  size_t struct_size;
  const ferrule_tensor* x;      /* [..., in_features] */
  const ferrule_tensor* weight; /* [out_features, in_features], of x's type. */
  const ferrule_tensor* bias;   /* Optional. [out_features], any floating type. */
  const ferrule_tensor* out;    /* [..., out_features], of x's type. */
} ferrule_linear_args;

FERRULE_API ferrule_status ferrule_linear(const ferrule_context* context,
                                          const ferrule_linear_args* args);

typedef struct ferrule_rope_and_cache_args {
  size_t struct_size;
  const ferrule_tensor* positions; /* [tokens] */
  const ferrule_tensor* query; /* These three are [tokens, heads * dim] or [tokens, heads, dim]. */
  const ferrule_tensor* key;
  const ferrule_tensor* value;
  /* The rest as for rotary_embedding and reshape_and_cache_flash. */
  const ferrule_tensor* cos_sin_cache;
  int32_t is_neox;
  const ferrule_tensor* key_cache;
  const ferrule_tensor* value_cache;
  const ferrule_tensor* slot_mapping;
  const char* kv_cache_dtype;
  const ferrule_tensor* k_scale;
  const ferrule_tensor* v_scale;
  float k_scale_value;
  float v_scale_value;
} ferrule_rope_and_cache_args;

FERRULE_API ferrule_status ferrule_rope_and_cache(const ferrule_context* context,
                                                  const ferrule_rope_and_cache_args* args);

typedef struct ferrule_paged_attention_args {
  size_t struct_size;
  const ferrule_tensor* query;     /* [tokens, heads, dim] */
  const ferrule_tensor* key_cache; /* As reshape_and_cache_flash writes them. */
  const ferrule_tensor* value_cache;
  const ferrule_tensor* block_table; /* [sequences, most blocks] */
  /* On Ascend these two are in host memory, and are read before the call returns. */
  const ferrule_tensor* seq_lens;     /* [sequences]. The new tokens count too. */
  const ferrule_tensor* cu_seqlens_q; /* Optional. [sequences + 1]: where each starts in query. */
  const ferrule_tensor* out;          /* [tokens, heads, value_cache's dim], of query's type. */
  const ferrule_tensor* lse;          /* Optional. f32 [tokens, heads]. */
  double scale;                       /* 0 means 1 / sqrt(dim), unless scale_is_given. */
  int32_t scale_is_given;
  int32_t is_bidirectional; /* Nonzero lets a query see later keys too. */
  int64_t window;           /* 0 means none, and likewise for softcap. */
  double softcap;
  const ferrule_tensor* alibi_slopes; /* Optional. f32 [heads]. */
  /* The rest as for reshape_and_cache_flash. */
  const char* kv_cache_dtype;
  const ferrule_tensor* k_scale;
  const ferrule_tensor* v_scale;
  float k_scale_value;
  float v_scale_value;
} ferrule_paged_attention_args;

FERRULE_API ferrule_status ferrule_paged_attention(const ferrule_context* context,
                                                   const ferrule_paged_attention_args* args);

typedef struct ferrule_sample_args {
  size_t struct_size;
  const ferrule_tensor* logits; /* [..., vocabulary] */
  const ferrule_tensor* out;    /* int64 [...] */
  double temperature;           /* 0 takes the largest logit. */
  int64_t top_k;                /* 0 means off, and likewise for top_p. */
  double top_p;
  int32_t fresh_seed; /* These three as for softmax_dropout. */
  uint64_t seed;
  uint64_t offset;
  /* Optional. Each is read in place of its number, and has one value or one a row. */
  const ferrule_tensor* temperature_tensor;
  const ferrule_tensor* top_k_tensor;
  const ferrule_tensor* top_p_tensor;
  const ferrule_tensor* seed_tensor;
  const ferrule_tensor* offset_tensor;
} ferrule_sample_args;

FERRULE_API ferrule_status ferrule_sample(const ferrule_context* context,
                                          const ferrule_sample_args* args);

/* ---- Gradients. `out` receives the input's, and overlaps nothing. ---- */

typedef struct ferrule_softmax_backward_args {
  size_t struct_size;
  const ferrule_tensor* grad_out;      /* These three have one shape and type. */
  const ferrule_tensor* probabilities; /* The forward call's result. */
  const ferrule_tensor* out;
  int64_t dim;
} ferrule_softmax_backward_args;

FERRULE_API ferrule_status ferrule_softmax_backward(const ferrule_context* context,
                                                    const ferrule_softmax_backward_args* args);

typedef struct ferrule_log_softmax_backward_args {
  size_t struct_size;
  const ferrule_tensor* grad_out;
  const ferrule_tensor* log_probabilities;
  const ferrule_tensor* out;
  int64_t dim;
} ferrule_log_softmax_backward_args;

FERRULE_API ferrule_status ferrule_log_softmax_backward(
    const ferrule_context* context, const ferrule_log_softmax_backward_args* args);

typedef struct ferrule_causal_softmax_backward_args {
  size_t struct_size;
  const ferrule_tensor* grad_out;
  const ferrule_tensor* probabilities;
  const ferrule_tensor* out;
} ferrule_causal_softmax_backward_args;

FERRULE_API ferrule_status ferrule_causal_softmax_backward(
    const ferrule_context* context, const ferrule_causal_softmax_backward_args* args);

typedef struct ferrule_softmax_dropout_backward_args {
  size_t struct_size;
  const ferrule_tensor* grad_out;
  const ferrule_tensor* probabilities; /* The softmax before dropout. */
  const ferrule_tensor* out;           /* Optional. */
  const ferrule_tensor* grad_mask;     /* Optional. The mask's shape, and any floating type. */
  const ferrule_tensor* grad_bias;     /* Optional, likewise. */
  /* The rest as in the forward call, which must not have used fresh_seed. */
  double dropout_prob;
  int32_t is_inference;
  uint64_t seed;
  uint64_t offset;
  const ferrule_tensor* seed_tensor;
  const ferrule_tensor* offset_tensor;
} ferrule_softmax_dropout_backward_args;

FERRULE_API ferrule_status ferrule_softmax_dropout_backward(
    const ferrule_context* context, const ferrule_softmax_dropout_backward_args* args);

typedef struct ferrule_rms_norm_backward_args {
  size_t struct_size;
  const ferrule_tensor* grad_out;
  const ferrule_tensor* x; /* x, weight and eps as in the forward call. */
  const ferrule_tensor* weight;
  const ferrule_tensor* out;
  const ferrule_tensor* grad_weight; /* Optional. [width], any floating type. */
  double eps;
} ferrule_rms_norm_backward_args;

FERRULE_API ferrule_status ferrule_rms_norm_backward(const ferrule_context* context,
                                                     const ferrule_rms_norm_backward_args* args);

typedef struct ferrule_layer_norm_backward_args {
  size_t struct_size;
  const ferrule_tensor* grad_out;
  const ferrule_tensor* x;
  const ferrule_tensor* weight;
  const ferrule_tensor* out;
  const ferrule_tensor* grad_weight;
  const ferrule_tensor* grad_bias;
  double eps;
} ferrule_layer_norm_backward_args;

FERRULE_API ferrule_status ferrule_layer_norm_backward(
    const ferrule_context* context, const ferrule_layer_norm_backward_args* args);

/* ---- The library ---- */

/* The message of this thread's last failed call, valid until its next failure. */
FERRULE_API const char* ferrule_last_error(void);

FERRULE_API const char* ferrule_version(void);

/* "cpu", "cuda", "metax", "hip" or "ascend"; NULL for any other number. */
FERRULE_API const char* ferrule_backend_name(int32_t backend);
/* Nonzero if this installation includes the back end. It loads nothing and needs no driver. */
FERRULE_API int32_t ferrule_has_backend(int32_t backend);
/* Where there are none, the status and message say why. */
FERRULE_API ferrule_status ferrule_device_count(int32_t backend, int32_t* count);
/* Waits for all work on the context's device, and then reports its index flag as a call would. */
FERRULE_API ferrule_status ferrule_synchronize(const ferrule_context* context);

/* The size of Ferrule's own thread pool. The default, which a count of 0 restores, is
 * $FERRULE_NUM_THREADS or else the number of CPUs that the process may run on. */
FERRULE_API int32_t ferrule_num_threads(void);
FERRULE_API ferrule_status ferrule_set_num_threads(int32_t count);

/* The SIMD targets that this build can run on this CPU, best first; NULL past the last. */
FERRULE_API const char* ferrule_available_cpu_target(int32_t index);
/* The target in use, by default the best. Change it only while no operator runs. */
FERRULE_API const char* ferrule_cpu_target(void);
FERRULE_API ferrule_status ferrule_set_cpu_target(const char* name);

/* The yardstick for benchmarks: moves bytes of host memory on the operators' threads. `to` may be
 * `from`, which rewrites it in place, or NULL, which only reads it. Nonzero `streaming` keeps the
 * stores out of the cache or, with none, prefetches. */
FERRULE_API ferrule_status ferrule_benchmark_copy(const ferrule_context* context, void* to,
                                                  const void* from, size_t bytes,
                                                  int32_t streaming);
/* The other yardstick: `count` multiply-adds as `linear` makes them for a type, on registers alone.
 */
FERRULE_API ferrule_status ferrule_benchmark_arithmetic(const ferrule_context* context,
                                                        int32_t dtype, int64_t count);

#ifdef __cplusplus
}
#endif
/* NOLINTEND(modernize-*, performance-enum-size) */

#endif /* FERRULE_FERRULE_H_ */
