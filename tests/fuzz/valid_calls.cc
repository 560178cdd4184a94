// What each operator accepts.
#include "draft.h"

namespace {

class Drafter : public Draft {
 public:
  explicit Drafter(Choices& choices) : choose_(choices), type_(DataType()) {}

  void Softmax() {
    const bool causal = op.starts_with("causal");
    const Shape shape = Rows() + Shape{choose_.Length(9), choose_.Length(300)};
    if (choose_.OneIn(4)) type_ = FERRULE_F64;
    if (op.ends_with("backward")) {
      Input("grad_out", type_, shape);
      Input(op.starts_with("log") ? "log_probabilities" : "probabilities", type_, shape);
    } else {
      Input(op == "softmax_dropout" ? "input" : "x", type_, shape);
    }
    Output("out", op.ends_with("softmax") && !causal ? FloatingType() : type_, shape);
    if (op.starts_with("softmax_dropout")) return Dropout(shape);
    if (!causal) Set("dim", choose_.Below(2 * std::ssize(shape)) - std::ssize(shape));
  }

  void Norm() {
    const Shape width = {choose_.Length(1100)};
    const Shape shape = Rows() + width;
    const bool backward = op.ends_with("backward");
    const bool has_bias = op.starts_with("layer");
    Input("x", type_, shape).is_output = op.starts_with("fused");
    Output(op.starts_with("fused") ? "residual" : "out", type_, shape);
    if (backward) Input("grad_out", type_, shape);
    if (Sometimes()) Input("weight", FloatingType(), width);
    if (backward && Sometimes()) Output("grad_weight", FloatingType(), width);
    if (has_bias && Sometimes())
      Input(backward ? "grad_bias" : "bias", FloatingType(), width).is_output = backward;
    scalars["eps"] = choose_.Among({"1e-5", "1"});
  }

  void Activation() {
    const Shape rows = Rows();
    const int64_t width = choose_.Length(600);
    Input("x", type_, rows + Shape{op == "gelu" ? width : 2 * width});
    Output("out", type_, rows + Shape{width});
    scalars["approximate"] = choose_.Among({"none", "tanh"});
  }

  void Linear() {
    const Shape rows = Sometimes() ? Rows() : Shape{choose_.Length(40)};
    const int64_t depth = choose_.Length(150);
    const int64_t columns = choose_.Length(80);
    Input("x", type_, rows + Shape{depth});
    Input("weight", type_, {columns, depth});
    if (Sometimes()) Input("bias", FloatingType(), {columns});
    Output("out", type_, rows + Shape{columns});
  }

  void Rotary() {
    Shape tokens = {choose_.Length(9)};
    if (Sometimes()) tokens.push_back(choose_.Length(3));
    const int64_t size = 1 + choose_.Length(130);
    const int64_t width = Angles(tokens, size);
    Output("query", type_, tokens + Heads(choose_.Length(5), size));
    if (Sometimes()) Output("key", type_, tokens + Heads(choose_.Length(5), size));
    Set("head_size", size);
    Set("rope_dim_offset", choose_.Below(size - width + 1));
    Set("inverse", Sometimes());
  }

  void CacheWrite() {
    const int64_t tokens = choose_.Length(9);
    const Cache cache = Caches(/*written=*/true);
    const bool rotates = op == "rope_and_cache";
    const auto heads = [&](int64_t dim) {
      return Shape{tokens} + (rotates ? Heads(cache.heads, dim) : Shape{cache.heads, dim});
    };
    Input("key", type_, heads(cache.key_dim)).is_output = rotates;
    Input("value", type_, heads(cache.value_dim));
    const int64_t slots = cache.blocks * cache.block_size;
    Input("slot_mapping", IndexType(), {choose_.Below(tokens + 1)}).value =
        [slots, skipped = choose_.Below(9)](int64_t i) {
          return i == skipped ? -1 : slots - 1 - i;
        };
    if (!rotates) return;
    Output("query", type_, Shape{tokens} + Heads(choose_.Length(5), cache.key_dim));
    Angles({tokens}, cache.key_dim);
  }

  void Attention() {
    const Cache cache = Caches(/*written=*/false);
    const int64_t sequences = choose_.Length(4);
    const int64_t pages = cache.blocks == 0 ? 0 : choose_.Length(40);
    const bool has_starts = Sometimes();
    Shape starts = {0};
    Shape lengths;
    for (int64_t i = 0; i < sequences; ++i) {
      starts.push_back(starts.back() + (has_starts ? choose_.Length(20) : 1));
      lengths.push_back(choose_.Below(pages * cache.block_size + 1));
    }
    const Shape rows = {starts.back() + (has_starts && Sometimes()),
                        cache.heads * choose_.Length(5)};
    Input("query", type_, rows + Shape{cache.key_dim});
    Output("out", type_, rows + Shape{cache.value_dim});
    if (Sometimes()) Output("lse", FERRULE_F32, rows);
    Input("block_table", IndexType(), {sequences, pages}).value = Cycling(cache.blocks);
    Input("seq_lens", IndexType(), {sequences}).value = Listed(lengths);
    if (has_starts) Input("cu_seqlens_q", IndexType(), {sequences + 1}).value = Listed(starts);
    if (Sometimes()) Input("alibi_slopes", FERRULE_F32, {rows[1]});
    scalars["scale"] = choose_.Among({"0", "0.03125", "-0.0625"});
    scalars["softcap"] = choose_.Among({"0", "0", "2"});
    Set("window", Sometimes() ? choose_.Length(200) : 0);
    Set("is_bidirectional", Sometimes());
  }

  void Sample() {
    const Shape rows = Rows();
    Input("logits", type_, rows + Shape{1 + choose_.Length(1500)});
    Output("out", FERRULE_I64, rows);
    const auto setting = [&](const char* name, int32_t dtype, const char* value) {
      if (Sometimes()) {
        Input(name, dtype, Sometimes() ? rows : Shape{}).value =
            [number = std::stod(value)](int64_t) { return number; };
      } else {
        scalars[name] = value;
      }
    };
    setting("temperature", FloatingType(), choose_.Among({"1", "0", "8"}));
    setting("top_k", IndexType(), choose_.Among({"0", "-1", "1", "5", "300"}));
    setting("top_p", FloatingType(), choose_.Among({"1", "0.875", "0.0625"}));
    setting("seed", IndexType(), "7");
    setting("offset", IndexType(), "3");
  }

 private:
  struct Cache {
    int64_t blocks, block_size, heads, key_dim, value_dim;
  };

  static std::function<double(int64_t)> Cycling(int64_t count) {
    return [count](int64_t i) { return count == 0 ? 0 : i * 7 % count; };
  }
  static std::function<double(int64_t)> Listed(const Shape& values) {
    return [values](int64_t i) { return i < std::ssize(values) ? values[i] : 0; };
  }

  bool Sometimes() { return choose_.OneIn(2); }
  int32_t DataType() { return choose_.Among({FERRULE_F32, FERRULE_F16, FERRULE_BF16}); }
  int32_t FloatingType() { return choose_.OneIn(4) ? FERRULE_F64 : DataType(); }
  int32_t IndexType() { return choose_.Among({FERRULE_I64, FERRULE_I32}); }
  void Set(const char* name, int64_t value) { scalars[name] = std::to_string(value); }

  Shape Rows() {
    Shape rows(choose_.Among({1, 1, 0, 2, 3, 6}));
    for (int64_t& length : rows)
      length = choose_.Length(rows.size() == 1 ? 20 : 6 / std::ssize(rows) + 1);
    return rows;
  }

  Shape Heads(int64_t count, int64_t size) {
    return Sometimes() ? Shape{count * size} : Shape{count, size};
  }

  void Dropout(const Shape& shape) {
    const bool backward = op.ends_with("backward");
    for (const std::string name : {"mask", "bias"}) {
      Shape own(shape.begin() + choose_.Below(std::ssize(shape) + 1), shape.end());
      for (int64_t& length : own) length = Sometimes() ? 1 : length;
      if (Sometimes())
        Input(backward ? "grad_" + name : name, FloatingType(), own).is_output = backward;
    }
    if (!backward && Sometimes()) Output("probabilities", type_, shape);
    if (Sometimes()) Input("seed", FERRULE_I64, {});
    scalars["dropout_prob"] = choose_.Among({"0", "0.5", "1"});
    Set("is_inference", choose_.OneIn(4));
  }

  // Returns the table's width.
  int64_t Angles(const Shape& tokens, int64_t head_size) {
    const int64_t rows = 1 + choose_.Length(9);
    const int64_t width = 2 * (Sometimes() ? choose_.Below(head_size / 2 + 1) : head_size / 2);
    Input("positions", IndexType(), tokens).value = Cycling(rows);
    Input("cos_sin_cache", FloatingType(), {rows, width});
    Set("is_neox", Sometimes());
    return width;
  }

  Cache Caches(bool written) {
    const auto dim = [&] { return Sometimes() ? 8 << choose_.Below(6) : 1 + choose_.Length(255); };
    const Cache cache = {choose_.Length(4), choose_.Length(18), choose_.Length(3), dim(), dim()};
    int32_t stored = type_;
    if (choose_.OneIn(3)) {
      const bool e4m3 = Sometimes();
      scalars["kv_cache_dtype"] = e4m3 ? "fp8" : "fp8_e5m2";
      stored = choose_.Among({e4m3 ? FERRULE_FP8_E4M3 : FERRULE_FP8_E5M2, FERRULE_U8});
      for (const char* name : {"k_scale", "v_scale"}) {
        if (Sometimes()) Input(name, FERRULE_F32, {Sometimes() ? cache.heads : 1});
      }
    }
    const Shape slots = {cache.blocks, cache.block_size, cache.heads};
    Input("key_cache", stored, slots + Shape{cache.key_dim}).is_output = written;
    Input("value_cache", stored, slots + Shape{cache.value_dim}).is_output = written;
    return cache;
  }

  Choices& choose_;
  int32_t type_;
};

}  // namespace

Draft DrawValidCall(Choices& choose) {
  using Entry = std::pair<const char*, void (Drafter::*)()>;
  const auto [op, draw] = choose.Among<Entry>({{"softmax", &Drafter::Softmax},
                                               {"log_softmax", &Drafter::Softmax},
                                               {"log_softmax_backward", &Drafter::Softmax},
                                               {"causal_softmax", &Drafter::Softmax},
                                               {"softmax_dropout", &Drafter::Softmax},
                                               {"softmax_backward", &Drafter::Softmax},
                                               {"causal_softmax_backward", &Drafter::Softmax},
                                               {"softmax_dropout_backward", &Drafter::Softmax},
                                               {"rms_norm", &Drafter::Norm},
                                               {"layer_norm", &Drafter::Norm},
                                               {"rms_norm_backward", &Drafter::Norm},
                                               {"layer_norm_backward", &Drafter::Norm},
                                               {"fused_add_rms_norm", &Drafter::Norm},
                                               {"silu_and_mul", &Drafter::Activation},
                                               {"gelu_and_mul", &Drafter::Activation},
                                               {"gelu", &Drafter::Activation},
                                               {"linear", &Drafter::Linear},
                                               {"rotary_embedding", &Drafter::Rotary},
                                               {"reshape_and_cache_flash", &Drafter::CacheWrite},
                                               {"rope_and_cache", &Drafter::CacheWrite},
                                               {"paged_attention", &Drafter::Attention},
                                               {"sample", &Drafter::Sample}});
  Drafter drafter(choose);
  drafter.op = op;
  (drafter.*draw)();
  return drafter;
}
