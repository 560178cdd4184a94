// Ferrule's C++ API: the C ABI with typed tensors, default arguments and exceptions.
// docs/operators.md gives each operator's formula, shapes and limits.
#ifndef FERRULE_FERRULE_HPP_
#define FERRULE_FERRULE_HPP_

#include <algorithm>
#include <array>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <ranges>
#include <stdexcept>
#include <string>
#include <type_traits>

#include "ferrule/ferrule.h"

namespace ferrule {

class Error : public std::runtime_error {
 public:
  Error(ferrule_status status, const std::string& message)
      : std::runtime_error(message), status_(status) {}
  ferrule_status status() const { return status_; }

 private:
  ferrule_status status_;
};

// The element type that a C++ type stands for. Specialise it for your own 16-bit types.
template <class T>
struct DTypeOf;
template <>
struct DTypeOf<float> : std::integral_constant<ferrule_dtype, FERRULE_F32> {};
template <>
struct DTypeOf<double> : std::integral_constant<ferrule_dtype, FERRULE_F64> {};
template <>
struct DTypeOf<int32_t> : std::integral_constant<ferrule_dtype, FERRULE_I32> {};
template <>
struct DTypeOf<int64_t> : std::integral_constant<ferrule_dtype, FERRULE_I64> {};
template <>
struct DTypeOf<uint8_t> : std::integral_constant<ferrule_dtype, FERRULE_U8> {};

// A shape or strides, copied from a braced list or any range of integers.
class Dims {
 public:
  Dims() = default;
  Dims(std::initializer_list<int64_t> values) { Assign(values); }
  template <std::ranges::sized_range Range>
  Dims(const Range& values) {
    Assign(values);
  }

  int32_t size() const { return size_; }
  const int64_t* data() const { return values_.data(); }

 private:
  void Assign(const auto& values) {
    if (std::ranges::size(values) > FERRULE_MAX_RANK) {
      throw Error(FERRULE_INVALID_ARGUMENT,
                  "Tensor: rank is " + std::to_string(std::ranges::size(values)) +
                      ", expected at most " + std::to_string(FERRULE_MAX_RANK));
    }
    size_ = static_cast<int32_t>(std::ranges::size(values));
    std::ranges::copy(values, values_.begin());
  }

  std::array<int64_t, FERRULE_MAX_RANK> values_{};
  int32_t size_ = 0;
};

// A view of memory that the caller owns. Strides are in elements; none means dense and row-major.
// A view of const data is an input only.
class Tensor {
 public:
  template <class T>
  Tensor(T* data, const Dims& shape, const Dims& strides = {})
      : Tensor(data, DTypeOf<std::remove_const_t<T>>::value, shape, strides) {}

  template <class T>
  Tensor(T* data, ferrule_dtype dtype, const Dims& shape, const Dims& strides = {})
      : data_(data),
        dtype_(dtype),
        writable_(!std::is_const_v<T>),
        shape_(shape),
        strides_(strides) {
    if (strides.size() != 0 && strides.size() != shape.size()) {
      throw Error(FERRULE_INVALID_ARGUMENT, "Tensor: got " + std::to_string(strides.size()) +
                                                " strides, expected " +
                                                std::to_string(shape.size()));
    }
  }

  bool writable() const { return writable_; }

  // Valid while this object lives.
  ferrule_tensor c_view() const {
    return {const_cast<void*>(data_), dtype_, shape_.size(), shape_.data(),
            strides_.size() == 0 ? nullptr : strides_.data()};
  }

 private:
  const void* data_;
  ferrule_dtype dtype_;
  bool writable_;
  Dims shape_;
  Dims strides_;
};

namespace detail {

// A temporary that lends a tensor, or its absence, to the C call in the same expression.
class Lend {
 public:
  explicit Lend(const Tensor& tensor) : view_(tensor.c_view()) {}
  explicit Lend(const std::optional<Tensor>& tensor) {
    if (tensor) view_ = tensor->c_view();
  }
  operator const ferrule_tensor*() const { return view_ ? &*view_ : nullptr; }

 private:
  std::optional<ferrule_tensor> view_;
};

inline Lend Output(const char* name, const Tensor& tensor) {
  if (!tensor.writable()) {
    throw Error(FERRULE_INVALID_ARGUMENT,
                std::string(name) + " points to const data, expected a writable tensor");
  }
  return Lend(tensor);
}

inline Lend Output(const char* name, const std::optional<Tensor>& tensor) {
  return tensor ? Output(name, *tensor) : Lend(tensor);
}

inline void Check(ferrule_status status) {
  if (status != FERRULE_OK) throw Error(status, ferrule_last_error());
}

template <class Args>
void Call(ferrule_status (*op)(const ferrule_context*, const Args*), const ferrule_context* context,
          Args args) {
  args.struct_size = sizeof args;
  Check(op(context, &args));
}

}  // namespace detail

inline void softmax(const Tensor& x, const Tensor& out, int64_t dim = -1,
                    const ferrule_context* context = nullptr) {
  detail::Call(ferrule_softmax, context,
               {0, detail::Lend(x), detail::Output("softmax: out", out), dim});
}

inline void log_softmax(const Tensor& x, const Tensor& out, int64_t dim = -1,
                        const ferrule_context* context = nullptr) {
  detail::Call(ferrule_log_softmax, context,
               {0, detail::Lend(x), detail::Output("log_softmax: out", out), dim});
}

inline void causal_softmax(const Tensor& x, const Tensor& out,
                           const ferrule_context* context = nullptr) {
  detail::Call(ferrule_causal_softmax, context,
               {0, detail::Lend(x), detail::Output("causal_softmax: out", out)});
}

struct SoftmaxDropoutOptions {
  bool is_training = true;
  std::optional<Tensor> mask = {};
  std::optional<Tensor> bias = {};
  std::optional<Tensor> probabilities = {};  // Receives the softmax before dropout.
  uint64_t offset = 0;
  std::optional<Tensor> seed_tensor = {};  // One int64, read in place of the seed.
  std::optional<Tensor> offset_tensor = {};
};

// The same seed and offset give the same mask. With no seed, every call and graph replay draws one.
inline void softmax_dropout(const Tensor& input, const Tensor& out, double dropout_prob,
                            std::optional<uint64_t> seed = {},
                            const SoftmaxDropoutOptions& options = {},
                            const ferrule_context* context = nullptr) {
  detail::Call(
      ferrule_softmax_dropout, context,
      {0, detail::Lend(input), detail::Lend(options.mask), detail::Lend(options.bias),
       detail::Output("softmax_dropout: out", out),
       detail::Output("softmax_dropout: probabilities", options.probabilities), dropout_prob,
       !options.is_training, !seed && !options.seed_tensor, seed.value_or(0), options.offset,
       detail::Lend(options.seed_tensor), detail::Lend(options.offset_tensor)});
}

inline void rotary_embedding(const Tensor& positions, const Tensor& query,
                             const std::optional<Tensor>& key, int64_t head_size,
                             const Tensor& cos_sin_cache, bool is_neox, int64_t rope_dim_offset = 0,
                             bool inverse = false, const ferrule_context* context = nullptr) {
  detail::Call(ferrule_rotary_embedding, context,
               {0, detail::Lend(positions), detail::Output("rotary_embedding: query", query),
                detail::Output("rotary_embedding: key", key), head_size,
                detail::Lend(cos_sin_cache), is_neox, inverse, rope_dim_offset});
}

inline void reshape_and_cache_flash(const Tensor& key, const Tensor& value, const Tensor& key_cache,
                                    const Tensor& value_cache, const Tensor& slot_mapping,
                                    const std::string& kv_cache_dtype = "auto",
                                    const std::optional<Tensor>& k_scale = {},
                                    const std::optional<Tensor>& v_scale = {},
                                    const ferrule_context* context = nullptr) {
  detail::Call(ferrule_reshape_and_cache_flash, context,
               {0, detail::Lend(key), detail::Lend(value),
                detail::Output("reshape_and_cache_flash: key_cache", key_cache),
                detail::Output("reshape_and_cache_flash: value_cache", value_cache),
                detail::Lend(slot_mapping), kv_cache_dtype.c_str(), detail::Lend(k_scale),
                detail::Lend(v_scale), 0, 0});
}

inline void rms_norm(const Tensor& x, const Tensor& out, const std::optional<Tensor>& weight = {},
                     double eps = 1e-6, const ferrule_context* context = nullptr) {
  detail::Call(
      ferrule_rms_norm, context,
      {0, detail::Lend(x), detail::Lend(weight), detail::Output("rms_norm: out", out), eps});
}

inline void layer_norm(const Tensor& x, const Tensor& out, const std::optional<Tensor>& weight = {},
                       const std::optional<Tensor>& bias = {}, double eps = 1e-5,
                       const ferrule_context* context = nullptr) {
  detail::Call(ferrule_layer_norm, context,
               {0, detail::Lend(x), detail::Lend(weight), detail::Lend(bias),
                detail::Output("layer_norm: out", out), eps});
}

inline void fused_add_rms_norm(const Tensor& x, const Tensor& residual,
                               const std::optional<Tensor>& weight = {}, double eps = 1e-6,
                               const ferrule_context* context = nullptr) {
  detail::Call(
      ferrule_fused_add_rms_norm, context,
      {0, detail::Output("fused_add_rms_norm: x", x),
       detail::Output("fused_add_rms_norm: residual", residual), detail::Lend(weight), eps});
}

inline void silu_and_mul(const Tensor& x, const Tensor& out,
                         const ferrule_context* context = nullptr) {
  detail::Call(ferrule_silu_and_mul, context,
               {0, detail::Lend(x), detail::Output("silu_and_mul: out", out)});
}

inline void gelu_and_mul(const Tensor& x, const Tensor& out,
                         const std::string& approximate = "none",
                         const ferrule_context* context = nullptr) {
  detail::Call(ferrule_gelu_and_mul, context,
               {0, detail::Lend(x), detail::Output("gelu_and_mul: out", out), approximate.c_str()});
}

inline void gelu(const Tensor& x, const Tensor& out, const std::string& approximate = "none",
                 const ferrule_context* context = nullptr) {
  detail::Call(ferrule_gelu, context,
               {0, detail::Lend(x), detail::Output("gelu: out", out), approximate.c_str()});
}

inline void linear(const Tensor& x, const Tensor& weight, const Tensor& out,
                   const std::optional<Tensor>& bias = {},
                   const ferrule_context* context = nullptr) {
  detail::Call(ferrule_linear, context,
               {0, detail::Lend(x), detail::Lend(weight), detail::Lend(bias),
                detail::Output("linear: out", out)});
}

inline void rope_and_cache(const Tensor& positions, const Tensor& query, const Tensor& key,
                           const Tensor& value, const Tensor& cos_sin_cache, bool is_neox,
                           const Tensor& key_cache, const Tensor& value_cache,
                           const Tensor& slot_mapping, const std::string& kv_cache_dtype = "auto",
                           const std::optional<Tensor>& k_scale = {},
                           const std::optional<Tensor>& v_scale = {},
                           const ferrule_context* context = nullptr) {
  detail::Call(
      ferrule_rope_and_cache, context,
      {0, detail::Lend(positions), detail::Output("rope_and_cache: query", query),
       detail::Output("rope_and_cache: key", key), detail::Lend(value), detail::Lend(cos_sin_cache),
       is_neox, detail::Output("rope_and_cache: key_cache", key_cache),
       detail::Output("rope_and_cache: value_cache", value_cache), detail::Lend(slot_mapping),
       kv_cache_dtype.c_str(), detail::Lend(k_scale), detail::Lend(v_scale), 0, 0});
}

struct PagedAttentionOptions {
  std::optional<Tensor> cu_seqlens_q = {};
  std::optional<double> scale = {};
  bool causal = true;
  int64_t window = 0;  // 0 means none, and likewise for softcap.
  double softcap = 0;
  std::optional<Tensor> alibi_slopes = {};
  std::string kv_cache_dtype = "auto";
  std::optional<Tensor> k_scale = {};
  std::optional<Tensor> v_scale = {};
  std::optional<Tensor> lse = {};
};

inline void paged_attention(const Tensor& query, const Tensor& key_cache, const Tensor& value_cache,
                            const Tensor& block_table, const Tensor& seq_lens, const Tensor& out,
                            const PagedAttentionOptions& options = {},
                            const ferrule_context* context = nullptr) {
  detail::Call(ferrule_paged_attention, context,
               {0,
                detail::Lend(query),
                detail::Lend(key_cache),
                detail::Lend(value_cache),
                detail::Lend(block_table),
                detail::Lend(seq_lens),
                detail::Lend(options.cu_seqlens_q),
                detail::Output("paged_attention: out", out),
                detail::Output("paged_attention: lse", options.lse),
                options.scale.value_or(0),
                options.scale.has_value(),
                !options.causal,
                options.window,
                options.softcap,
                detail::Lend(options.alibi_slopes),
                options.kv_cache_dtype.c_str(),
                detail::Lend(options.k_scale),
                detail::Lend(options.v_scale),
                0,
                0});
}

struct SampleOptions {
  double temperature = 1;
  int64_t top_k = 0;
  double top_p = 1;
  std::optional<uint64_t> seed = {};  // With none, every call draws one.
  uint64_t offset = 0;
  // Each is read in place of its number, and has one value or one a row.
  std::optional<Tensor> temperature_tensor = {};
  std::optional<Tensor> top_k_tensor = {};
  std::optional<Tensor> top_p_tensor = {};
  std::optional<Tensor> seed_tensor = {};
  std::optional<Tensor> offset_tensor = {};
};

inline void sample(const Tensor& logits, const Tensor& out, const SampleOptions& options = {},
                   const ferrule_context* context = nullptr) {
  detail::Call(ferrule_sample, context,
               {0, detail::Lend(logits), detail::Output("sample: out", out), options.temperature,
                options.top_k, options.top_p, !options.seed && !options.seed_tensor,
                options.seed.value_or(0), options.offset, detail::Lend(options.temperature_tensor),
                detail::Lend(options.top_k_tensor), detail::Lend(options.top_p_tensor),
                detail::Lend(options.seed_tensor), detail::Lend(options.offset_tensor)});
}

inline void rms_norm_backward(const Tensor& grad_out, const Tensor& x, const Tensor& out,
                              const std::optional<Tensor>& weight = {},
                              const std::optional<Tensor>& grad_weight = {}, double eps = 1e-6,
                              const ferrule_context* context = nullptr) {
  detail::Call(ferrule_rms_norm_backward, context,
               {0, detail::Lend(grad_out), detail::Lend(x), detail::Lend(weight),
                detail::Output("rms_norm_backward: out", out),
                detail::Output("rms_norm_backward: grad_weight", grad_weight), eps});
}

inline void layer_norm_backward(const Tensor& grad_out, const Tensor& x, const Tensor& out,
                                const std::optional<Tensor>& weight = {},
                                const std::optional<Tensor>& grad_weight = {},
                                const std::optional<Tensor>& grad_bias = {}, double eps = 1e-5,
                                const ferrule_context* context = nullptr) {
  detail::Call(ferrule_layer_norm_backward, context,
               {0, detail::Lend(grad_out), detail::Lend(x), detail::Lend(weight),
                detail::Output("layer_norm_backward: out", out),
                detail::Output("layer_norm_backward: grad_weight", grad_weight),
                detail::Output("layer_norm_backward: grad_bias", grad_bias), eps});
}

inline void softmax_backward(const Tensor& grad_out, const Tensor& probabilities, const Tensor& out,
                             int64_t dim = -1, const ferrule_context* context = nullptr) {
  detail::Call(ferrule_softmax_backward, context,
               {0, detail::Lend(grad_out), detail::Lend(probabilities),
                detail::Output("softmax_backward: out", out), dim});
}

inline void log_softmax_backward(const Tensor& grad_out, const Tensor& log_probabilities,
                                 const Tensor& out, int64_t dim = -1,
                                 const ferrule_context* context = nullptr) {
  detail::Call(ferrule_log_softmax_backward, context,
               {0, detail::Lend(grad_out), detail::Lend(log_probabilities),
                detail::Output("log_softmax_backward: out", out), dim});
}

inline void causal_softmax_backward(const Tensor& grad_out, const Tensor& probabilities,
                                    const Tensor& out, const ferrule_context* context = nullptr) {
  detail::Call(ferrule_causal_softmax_backward, context,
               {0, detail::Lend(grad_out), detail::Lend(probabilities),
                detail::Output("causal_softmax_backward: out", out)});
}

struct SoftmaxDropoutBackwardOptions {
  bool is_training = true;
  std::optional<Tensor> grad_mask = {};
  std::optional<Tensor> grad_bias = {};
  uint64_t offset = 0;
  std::optional<Tensor> seed_tensor = {};
  std::optional<Tensor> offset_tensor = {};
};

inline void softmax_dropout_backward(const Tensor& grad_out, const Tensor& probabilities,
                                     const std::optional<Tensor>& out, double dropout_prob,
                                     uint64_t seed,
                                     const SoftmaxDropoutBackwardOptions& options = {},
                                     const ferrule_context* context = nullptr) {
  detail::Call(ferrule_softmax_dropout_backward, context,
               {0, detail::Lend(grad_out), detail::Lend(probabilities),
                detail::Output("softmax_dropout_backward: out", out),
                detail::Output("softmax_dropout_backward: grad_mask", options.grad_mask),
                detail::Output("softmax_dropout_backward: grad_bias", options.grad_bias),
                dropout_prob, !options.is_training, seed, options.offset,
                detail::Lend(options.seed_tensor), detail::Lend(options.offset_tensor)});
}

// Waits for the context's device, and throws if a call skipped a token for its bad index.
inline void synchronize(const ferrule_context* context) {
  detail::Check(ferrule_synchronize(context));
}

}  // namespace ferrule

#endif  // FERRULE_FERRULE_HPP_
