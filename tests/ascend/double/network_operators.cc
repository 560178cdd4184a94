// Softmax, dropout, the norms, SwiGlu, rotary embedding and the cache write.
#include <algorithm>
#include <cmath>
#include <functional>
#include <optional>
#include <random>
#include <span>

#include "executor.h"

using namespace acl_double;

namespace {

using Row = std::span<float>;

void RequireLike(const aclTensor& tensor, const aclTensor& model) {
  Require(model.Is(kFloats) && tensor.dtype == model.dtype && tensor.shape == model.shape,
          "these tensors must be of one floating type and one shape");
}

// Writes `x` to `out`, after change(row, its number) on each row of the last axis.
template <class Change>
void ChangeRows(const aclTensor& x, const aclTensor& out, const Change& change) {
  std::vector<float> values = x.Read<float>();
  const int64_t length = x.shape.back();
  for (int64_t row = 0; row < x.count() / length; ++row) {
    change(Row(values).subspan(row * length, length), row);
  }
  out.Write(values);
}

// Each term is f32, and so is the result: squares overflow and vanish as on the hardware.
template <class Term>
float Mean(Row row, const Term& term) {
  double total = 0;
  for (const float value : row) total += term(value);
  return static_cast<float>(total / static_cast<double>(row.size()));
}

struct Norm {
  void operator()() const {
    const int64_t length = x.shape.back();
    const auto scales = weight ? weight->Read<float>() : std::vector<float>(length, 1);
    const auto shifts = bias ? bias->Read<float>() : std::vector<float>(length, 0);
    std::vector<float> row_gains;
    ChangeRows(x, out, [&](Row row, int64_t) {
      const float mean = centres ? Mean(row, std::identity()) : 0;
      const float variance = Mean(row, [=](float n) { return (n - mean) * (n - mean); });
      const float gain = row_gains.emplace_back(1 / std::sqrt(variance + eps));
      for (int64_t i = 0; i < length; ++i) row[i] = (row[i] - mean) * gain * scales[i] + shifts[i];
    });
    gains.Write(row_gains);
  }

  Work Checked() const {
    RequireLike(out, x);
    Require(x.rank() > 0, "rank must be at least 1");
    for (const auto& columns : {weight, bias}) {
      Require(!columns ||
                  (columns->Is({x.dtype, ACL_FLOAT}) && columns->shape == Shape{x.shape.back()}),
              "a weight or bias must be of x's type or f32, and of its last length");
    }
    Require(!weight || !bias || weight->dtype == bias->dtype,
            "weight and bias must be of one type");
    Shape one_a_row = x.shape;
    one_a_row.back() = 1;
    Require(gains.shape == one_a_row && gains.dtype == (centres ? x.dtype : ACL_FLOAT),
            "rstd has the wrong shape or type");
    return *this;
  }

  aclTensor x;
  std::optional<aclTensor> weight;
  std::optional<aclTensor> bias;
  float eps;
  bool centres;
  aclTensor out;
  aclTensor gains;
};

int64_t MaskBytes(int64_t elements) { return (elements + 127) / 128 * 16; }

Work Scatter(Operands& given, In source_handle, Out cache_handle, const aclTensor& slots) {
  const aclTensor source = given.Input(source_handle);
  const aclTensor cache = given.Output(cache_handle);
  Require(source.Is({ACL_FLOAT16, ACL_BF16, ACL_INT8}) && cache.dtype == source.dtype,
          "keys, values and caches must be int8, f16 or bf16");
  Require(source.rank() == 3 && cache.rank() == 4 && slots.shape == Shape{source.shape[0]} &&
              source.shape[1] == cache.shape[2] && source.shape[2] == cache.shape[3],
          "shapes must be [T, H, D], [blocks, block_size, H, D] and [T]");
  Require(cache.IsDense() && source.IsDense(), "a cache and what goes there must be dense");
  const int64_t capacity = cache.shape[0] * cache.shape[1];
  Require(source.shape[0] <= capacity, "there must be no more tokens than slots");
  return [=] {
    const int64_t bytes = source.shape[1] * source.shape[2] * SizeOf(source.dtype);
    std::byte* memory = Backing(cache.data, cache.span_bytes());
    const std::byte* next = Backing(source.data, source.span_bytes());
    for (const int64_t slot : slots.Read<int64_t>()) {
      Require(slot < capacity, "a slot strays past the cache");
      if (slot >= 0) std::copy_n(next, bytes, memory + slot * bytes);
      next += bytes;
    }
  };
}

auto Softmax(Operands& given, In x, int64_t axis, Out out, bool logarithm) {
  const aclTensor scores = given.Input(x).WithAxisLast(axis);
  const aclTensor result = given.Output(out).WithAxisLast(axis);
  RequireLike(result, scores);
  return [=] {
    ChangeRows(scores, result, [&](Row row, int64_t) {
      const double most = std::ranges::max(row);
      double total = 0;
      for (const float score : row) total += std::exp(score - most);
      for (float& score : row) {
        score = static_cast<float>(logarithm ? score - most - std::log(total)
                                             : std::exp(score - most) / total);
      }
    });
  };
}

auto SoftmaxBackward(Operands& given, In g, In y, int64_t axis, Out out, bool logarithm) {
  const aclTensor incoming = given.Input(g).WithAxisLast(axis);
  const aclTensor saved = given.Input(y).WithAxisLast(axis);
  const aclTensor result = given.Output(out).WithAxisLast(axis);
  RequireLike(saved, incoming);
  RequireLike(result, incoming);
  return [=] {
    const std::vector<float> all_y = saved.Read<float>();
    ChangeRows(incoming, result, [&](Row row, int64_t number) {
      const float* own = &all_y[number * row.size()];
      double total = 0;
      for (size_t i = 0; i < row.size(); ++i) total += row[i] *= logarithm ? 1 : own[i];
      for (size_t i = 0; i < row.size(); ++i) {
        row[i] -= static_cast<float>(total) * (logarithm ? std::exp(own[i]) : own[i]);
      }
    });
  };
}

}  // namespace

ACL_DOUBLE_DEFINE(Softmax, In x, int64_t axis, Out out) {
  return FirstPhase(__func__, workspace_bytes, executor,
                    [&](Operands& given) { return Softmax(given, x, axis, out, false); });
}

ACL_DOUBLE_DEFINE(SoftmaxBackward, In g, In y, int64_t axis, Out out) {
  return FirstPhase(__func__, workspace_bytes, executor, [&](Operands& given) {
    return SoftmaxBackward(given, g, y, axis, out, false);
  });
}

ACL_DOUBLE_DEFINE(LogSoftmax, In x, int64_t axis, Out out) {
  return FirstPhase(__func__, workspace_bytes, executor,
                    [&](Operands& given) { return Softmax(given, x, axis, out, true); });
}

ACL_DOUBLE_DEFINE(LogSoftmaxBackward, In g, In y, int64_t axis, Out out) {
  return FirstPhase(__func__, workspace_bytes, executor,
                    [&](Operands& given) { return SoftmaxBackward(given, g, y, axis, out, true); });
}

// The vendor does not say what its generator is. This one is not Ferrule's either.
ACL_DOUBLE_DEFINE(DropoutGenMaskV2Tensor, const aclIntArray* shape, double probability, In seed,
                  In offset, int64_t more_offset, aclDataType probability_type, Out out) {
  return FirstPhase(__func__, workspace_bytes, executor, [&](Operands& given) {
    const aclTensor seeds = given.Input(seed);
    const aclTensor offsets = given.Input(offset);
    const aclTensor mask = given.Output(out);
    for (const aclTensor* one : {&seeds, &offsets}) {
      Require(one->dtype == ACL_INT64 && one->shape == Shape{1},
              "seed and offset must be int64 [1]");
    }
    Require(0 <= probability && probability <= 1 && probability_type == ACL_FLOAT, "prob is bad");
    Require(
        mask.dtype == ACL_UINT8 && mask.shape == Shape{MaskBytes(Count(given.Value(shape).values))},
        "a mask must have a bit an element, in whole 128s");
    return [=] {
      const int64_t key = seeds.Read<int64_t>()[0];
      const int64_t place = offsets.Read<int64_t>()[0] + more_offset;
      std::seed_seq words = {key, key >> 32, place, place >> 32};
      std::mt19937 draw(words);
      std::vector<int64_t> bytes(mask.count());
      for (size_t i = 0; i < 8 * bytes.size(); ++i) {
        bytes[i / 8] |= (draw() >= probability * 0x1p32) << (i % 8);
      }
      mask.Write(bytes);
    };
  });
}

ACL_DOUBLE_DEFINE(DropoutDoMask, In x, In mask, double probability, Out out) {
  return FirstPhase(__func__, workspace_bytes, executor, [&](Operands& given) {
    const aclTensor all = given.Input(x);
    const aclTensor keeps = given.Input(mask);
    const aclTensor result = given.Output(out);
    RequireLike(result, all);
    Require(keeps.dtype == ACL_UINT8 && keeps.count() == MaskBytes(all.count()), "the mask is bad");
    Require(0 <= probability && probability <= 1, "prob is bad");
    return [=] {
      const std::vector<int64_t> bytes = keeps.Read<int64_t>();
      const auto share = static_cast<float>(1 - probability);
      std::vector<float> values = all.Read<float>();
      for (size_t i = 0; i < values.size(); ++i) {
        values[i] = share > 0 && (bytes[i / 8] >> (i % 8) & 1) != 0 ? values[i] / share : 0;
      }
      result.Write(values);
    };
  });
}

ACL_DOUBLE_DEFINE(RmsNorm, In x, In weight, double eps, In out, In gains) {
  return FirstPhase(__func__, workspace_bytes, executor, [&](Operands& given) {
    return Norm{.x = given.Input(x),
                .weight = given.Input(weight),
                .eps = static_cast<float>(eps),
                .centres = false,
                .out = given.Output(out),
                .gains = given.Output(gains)}
        .Checked();
  });
}

ACL_DOUBLE_DEFINE(LayerNorm, In x, const aclIntArray* shape, In weight, In bias, double eps,
                  Out out, Out means, Out gains) {
  return FirstPhase(__func__, workspace_bytes, executor, [&](Operands& given) {
    Require(given.Value(shape).values == Shape{given.Value(x).shape.back()} && means == nullptr,
            "the double has only the last axis, and gives no means");
    return Norm{.x = given.Input(x),
                .weight = given.OptionalInput(weight),
                .bias = given.OptionalInput(bias),
                .eps = static_cast<float>(eps),
                .centres = true,
                .out = given.Output(out),
                .gains = given.Output(gains)}
        .Checked();
  });
}

// As its source computes it, so the result is 0 once the exponential overflows.
ACL_DOUBLE_DEFINE(SwiGlu, In x, int64_t axis, In out) {
  return FirstPhase(__func__, workspace_bytes, executor, [&](Operands& given) {
    const aclTensor both = given.Input(x);
    const aclTensor result = given.Output(out);
    Require(both.IsDense() && result.IsDense(), "x and out must be dense");
    Require(axis == -1 && both.rank() > 0 && both.shape.back() % 2 == 0,
            "the double halves only the last axis, which must be even");
    aclTensor gate = both;
    gate.shape.back() /= 2;
    RequireLike(result, gate);
    return [=] {
      const std::vector<float> all = both.Read<float>();
      ChangeRows(gate, result, [&](Row row, int64_t number) {
        const float* up = &all[(2 * number + 1) * row.size()];
        for (float& value : row) value = value / (1 + std::exp(-value)) * *up++;
      });
    };
  });
}

ACL_DOUBLE_DEFINE(RotaryPositionEmbedding, In x, In cos, In sin, int64_t mode, Out out) {
  return FirstPhase(__func__, workspace_bytes, executor, [&](Operands& given) {
    const aclTensor heads = given.Input(x);
    const aclTensor cosines = given.Input(cos);
    const aclTensor sines = given.Input(sin);
    const aclTensor result = given.Output(out);
    RequireLike(result, heads);
    RequireLike(sines, cosines);
    Require(heads.rank() == 4 && result.IsDense(), "x must be [B, S, N, D], and out dense");
    const int64_t batch = heads.shape[0];
    const int64_t count = heads.shape[2];
    const int64_t width = heads.shape[3];
    Require(cosines.dtype == heads.dtype && cosines.shape == Shape{1, heads.shape[1], 1, width},
            "cos and sin must be [1, S, 1, D], of x's type");
    Require(width % 2 == 0 && width < 896, "D must be even and below 896");
    Require(mode == 0 ? std::max(batch, count) < 1000 : mode == 1 && batch * count < 1000,
            "the mode must be 0 or 1, and B and N below 1000");
    return [=] {
      const std::vector<float> c = cosines.Broadcast(heads.shape).Read<float>();
      const std::vector<float> s = sines.Broadcast(heads.shape).Read<float>();
      ChangeRows(heads, result, [&](Row row, int64_t number) {
        const int64_t base = number * width;
        for (int64_t pair = 0; pair < width / 2; ++pair) {
          const int64_t i = mode == 0 ? pair : 2 * pair;
          const int64_t j = mode == 0 ? pair + width / 2 : i + 1;
          const float first = row[i];
          row[i] = first * c[base + i] - row[j] * s[base + i];
          row[j] = row[j] * c[base + j] + first * s[base + j];
        }
      });
    };
  });
}

// Its document allows no negative slot, but its kernels skip them, and vllm-ascend pads with them.
// NOLINTNEXTLINE(readability-non-const-parameter): the vendor's signature.
ACL_DOUBLE_DEFINE(ScatterPaKvCache, In key, Out key_cache, In slots, In value, Out value_cache,
                  In compress_lens, In compress_offsets, In seq_lens, char* cache_mode,
                  char* scatter_mode, const aclIntArray* strides, const aclIntArray* offsets) {
  return FirstPhase(__func__, workspace_bytes, executor, [&](Operands& given) -> Work {
    Require(!compress_lens && !compress_offsets && !seq_lens && !cache_mode && !scatter_mode &&
                !strides && !offsets,
            "the double has only the plain mode");
    const aclTensor places = given.Input(slots);
    Require(places.Is(kIndices) && places.IsDense(), "slots must be dense int32 or int64");
    Work keys = Scatter(given, key, key_cache, places);
    if (given.Value(value).rank() == 0 && given.Value(value_cache).rank() == 0) return keys;
    Require(value->dtype == key->dtype && value->shape[1] == key->shape[1] &&
                value_cache->shape[0] == key_cache->shape[0] &&
                value_cache->shape[1] == key_cache->shape[1],
            "keys and values may differ only in their last length");
    return [keys, values = Scatter(given, value, value_cache, places)] {
      keys();
      values();
    };
  });
}
