// FusedInferAttentionScore, in its two forms: BNSD decoding from pages, and TND with no pages.
// As in the vendor's kernels, a hidden key gets a weight of 0, which still multiplies its value.
#include <algorithm>
#include <bit>
#include <cmath>
#include <optional>
#include <string_view>

#include "executor.h"

using namespace acl_double;

namespace {

constexpr int64_t kMaskSide = 2048;

float ToBf16(float weight) {
  return std::isnan(weight)
             ? weight
             : std::bit_cast<float>((std::bit_cast<uint32_t>(weight) + 0x8000) & 0xFFFF0000);
}

struct Attention {
  void CheckHeads() const {
    for (const aclTensor* own : {&query, &keys, &values, &out}) {
      Require(own->dtype == ACL_BF16, "the double attends only in bf16");
      Require(own->IsDense(), "attention's tensors must be dense");
    }
    Require(keys.shape == values.shape && out.shape == query.shape,
            "values must be like keys, and out like query");
    Require(
        query.shape[1] == heads && heads <= 256 && heads % kv_heads == 0 && heads / kv_heads <= 64,
        "there must be at most 256 heads, in groups of at most 64");
    Require(dim() % 16 == 0 && dim() <= 256, "D must be a multiple of 16, and at most 256");
    Shape one_a_head = query.shape;
    one_a_head.back() = 1;
    Require(!lse || (lse->dtype == ACL_FLOAT && lse->shape == one_a_head && lse->IsDense()),
            "the LSE must be dense f32, with a last length of 1");
  }

  void CheckPaged(const aclTensor& pages) const {
    const int64_t batch = query.shape[0];
    Require(query.shape == Shape{batch, heads, 1, dim()} && batch <= 65536 && sparse_mode == 0 &&
                query_ends.empty(),
            "the double has pages only for one query a sequence");
    Require(block_size > 0 && block_size % 16 == 0 && block_size <= 512,
            "a block must hold a multiple of 16 tokens, and at most 512");
    const int64_t blocks = keys.shape[0];
    Require(
        keys.shape == Shape{blocks, kv_heads, block_size, dim()} ||
            (keys.shape == Shape{blocks, block_size, kv_heads * dim()} && keys.shape[2] <= 65535),
        "a cache must be BnNBsD, or BnBsH with H below 65536");
    Require(pages.dtype == ACL_INT32 && pages.rank() == 2 && pages.shape[0] == batch &&
                pages.IsDense() && std::ssize(key_lengths) == batch,
            "there must be a dense int32 row of the table, and a length, for each sequence");
    int64_t used = 0;
    for (const int64_t length : key_lengths) {
      Require(0 < length && length <= pages.shape[1] * block_size, "a length must fit the table");
      used += (length - 1) / block_size + 1;
    }
    Require(used <= blocks, "the sequences must have no more pages than the cache has blocks");
  }

  void CheckPacked() const {
    Require(query.rank() == 3 && keys.shape == Shape{keys.shape[0], kv_heads, dim()} &&
                std::max(query.shape[0], keys.shape[0]) <= 1 << 20,
            "tensors must be [T, N, D], with T at most 2^20");
    Require(!query_ends.empty() && query_ends.size() <= 4096 &&
                key_lengths.size() == query_ends.size() && query_ends.back() == query.shape[0] &&
                key_lengths.back() == keys.shape[0],
            "there must be 1 to 4096 sequences, whose ends add up to T");
    for (size_t i = 0; i < query_ends.size(); ++i) {
      const int64_t queries = query_ends[i] - Start(query_ends, i);
      const int64_t length = key_lengths[i] - Start(key_lengths, i);
      Require(queries > 0 && length >= (sparse_mode == 0 ? 1 : queries),
              "each query must see a key");
    }
    Require(sparse_mode == 0 || sparse_mode == 3 || (sparse_mode == 4 && before >= 0 && after == 0),
            "TND has sparse modes 0, 3 and 4");
  }

  Work Checked() const {
    Require(query.rank() >= 3 && kv_heads > 0, "query must have heads");
    CheckHeads();
    table ? CheckPaged(*table) : CheckPacked();
    Require(sparse_mode == 0 ? !mask
                             : mask && mask->dtype == ACL_BOOL && mask->IsDense() &&
                                   mask->shape == Shape{kMaskSide, kMaskSide},
            "a sparse mode needs a mask of 2048 by 2048");
    return *this;
  }

  int64_t dim() const { return query.shape.back(); }
  static int64_t Start(const Shape& ends, size_t i) { return i == 0 ? 0 : ends[i - 1]; }

  static void RequireTriangle(const aclTensor& hidden) {
    const std::byte* bytes = Backing(hidden.data, hidden.count());
    for (int64_t row = 0; row + 1 < kMaskSide; ++row) {
      const std::byte* diagonal = bytes + row * (kMaskSide + 1);
      Require(diagonal[0] == std::byte{0} && diagonal[1] == std::byte{1},
              "the mask must hide what is above its diagonal");
    }
  }

  // Where each of a sequence's keys starts in the first head.
  Shape Places(size_t sequence, const Shape& pages) const {
    Shape places;
    if (!table) {
      for (int64_t row = Start(key_lengths, sequence); row < key_lengths[sequence]; ++row) {
        places.push_back(row * keys.strides[0]);
      }
      return places;
    }
    for (int64_t key = 0; key < key_lengths[sequence]; ++key) {
      const int64_t block = pages[sequence * table->shape[1] + key / block_size];
      places.push_back(block * keys.strides[0] + key % block_size * keys.strides[keys.rank() - 2]);
    }
    return places;
  }

  void operator()() const {
    if (mask) RequireTriangle(*mask);
    const Shape pages = table ? table->Read<int64_t>() : Shape();
    for (const int64_t block : pages)
      Require(0 <= block && block < keys.shape[0], "a block strays past the cache");
    const std::vector<float> q = query.Read<float>();
    const std::vector<float> k = keys.Read<float>();
    const std::vector<float> v = values.Read<float>();
    const int64_t head_stride = keys.rank() == 4 ? keys.strides[1] : dim();
    std::vector<float> results;
    std::vector<float> logs;
    for (size_t sequence = 0; sequence < key_lengths.size(); ++sequence) {
      const Shape places = Places(sequence, pages);
      const int64_t queries = table ? 1 : query_ends[sequence] - Start(query_ends, sequence);
      for (int64_t row = 0; row < queries * heads; ++row) {
        const int64_t position = std::ssize(places) - queries + row / heads;
        const int64_t head = row % heads / (heads / kv_heads) * head_stride;
        logs.push_back(
            AttendOne(&q[results.size()], &k[head], &v[head], places, position, results));
      }
    }
    out.Write(results);
    if (lse) lse->Write(logs);
  }

  // Appends one head's result, and returns its LSE.
  float AttendOne(const float* q, const float* k, const float* v, const Shape& places,
                  int64_t position, std::vector<float>& results) const {
    const int64_t size = dim();
    std::vector<float> scores(places.size(), -INFINITY);
    const int64_t end = sparse_mode == 0 ? std::ssize(places) : position + 1;
    for (int64_t key = sparse_mode == 4 ? std::max<int64_t>(position - before, 0) : 0; key < end;
         ++key) {
      double product = 0;
      for (int64_t i = 0; i < size; ++i) product += double{q[i]} * k[places[key] + i];
      scores[key] = static_cast<float>(product * scale);
    }
    const float largest = std::ranges::max(scores);
    double total = 0;
    std::vector<double> sums(size);
    for (size_t key = 0; key < places.size(); ++key) {
      const float weight = std::exp(scores[key] - largest);
      total += weight;
      const double rounded = ToBf16(weight);
      for (int64_t i = 0; i < size; ++i) sums[i] += rounded * v[places[key] + i];
    }
    for (const double sum : sums) results.push_back(static_cast<float>(sum / total));
    return static_cast<float>(largest + std::log(total));
  }

  aclTensor query;
  aclTensor keys;
  aclTensor values;
  std::optional<aclTensor> mask;
  std::optional<aclTensor> table;
  Shape query_ends;
  Shape key_lengths;  // With no table, their running sums.
  int64_t heads;
  int64_t kv_heads;
  double scale;
  int64_t before;
  int64_t after;
  int64_t sparse_mode;
  int64_t block_size;
  aclTensor out;
  std::optional<aclTensor> lse;
};

}  // namespace

// NOLINTNEXTLINE(readability-non-const-parameter): the vendor's signature.
ACL_DOUBLE_DEFINE(FusedInferAttentionScoreV3, In query, const aclTensorList* keys,
                  const aclTensorList* values, In shift, In mask, const aclIntArray* query_lengths,
                  const aclIntArray* key_lengths, In dequant1, In quant1, In dequant2, In quant2,
                  In quant_offset, In antiquant, In antiquant_offset, In table, In query_padding,
                  In key_padding, In key_scale, In key_offset, In value_scale, In value_offset,
                  In key_prefix, In value_prefix, const aclIntArray* prefix_length, In query_rope,
                  In key_rope, In key_rope_scale, int64_t heads, double scale, int64_t before,
                  int64_t after, char* layout, int64_t kv_heads, int64_t sparse_mode,
                  int64_t precision, int64_t block_size, int64_t antiquant_mode, bool gives_lse,
                  int64_t key_mode, int64_t value_mode, In out, In lse) {
  return FirstPhase(__func__, workspace_bytes, executor, [&](Operands& given) {
    Require(!shift && !dequant1 && !quant1 && !dequant2 && !quant2 && !quant_offset && !antiquant &&
                !antiquant_offset && !query_padding && !key_padding && !key_scale && !key_offset &&
                !value_scale && !value_offset && !key_prefix && !value_prefix && !prefix_length &&
                !query_rope && !key_rope && !key_rope_scale && antiquant_mode == 0 &&
                key_mode == 0 && value_mode == 0,
            "the double has no shift, quantisation, padding, prefix or rope");
    Require(precision == 0 && gives_lse == (lse != nullptr),
            "the double has only the precise mode, and an LSE only if asked");
    Require(std::string_view(layout) == (table ? "BNSD" : "TND"),
            "the double has pages in BNSD, and none in TND");
    const auto only = [&](const aclTensorList* list) {
      Require(given.Value(list).tensors.size() == 1, "a list must have one tensor");
      return given.Input(list->tensors[0]);
    };
    return Attention{.query = given.Input(query),
                     .keys = only(keys),
                     .values = only(values),
                     .mask = given.OptionalInput(mask),
                     .table = given.OptionalInput(table),
                     .query_ends = query_lengths ? given.Value(query_lengths).values : Shape(),
                     .key_lengths = given.Value(key_lengths).values,
                     .heads = heads,
                     .kv_heads = kv_heads,
                     .scale = scale,
                     .before = before,
                     .after = after,
                     .sparse_mode = sparse_mode,
                     .block_size = block_size,
                     .out = given.Output(out),
                     .lse = lse ? std::optional(given.Output(lse)) : std::nullopt}
        .Checked();
  });
}
