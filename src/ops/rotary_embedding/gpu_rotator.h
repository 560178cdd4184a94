#pragma once

#include <algorithm>

#include "backends/gpu/divisor.h"
#include "backends/gpu/fragment.h"
#include "backends/gpu/index_flag.h"
#include "backends/gpu/runtime.h"
#include "ops/rotary_embedding/rotary_embedding.h"

namespace ferrule::gpu {

// A thread turns two packs in each of a few heads of one token, so it reads their angles once. For
// NeoX the packs hold the pairs' first and second elements; otherwise each holds whole pairs.
template <class T, bool kNeox>
class Rotary : public KernelDefaults {
 public:
  Rotary(const Context& context, const RotaryParams& params)
      : params_(params),
        tokens_(params.tokens),
        flag_(context),
        heads_(params.heads[RotaryParams::kQuery].count + params.heads[RotaryParams::kKey].count),
        head_threads_(std::max<int64_t>(CeilDiv<int64_t>(params.width, 2 * kWidth), 1)) {
    // Small calls spread out for latency, and large ones share angles.
    const int64_t if_alone = params.tokens.count * heads_ * head_threads_.value();
    const int64_t heads_each = std::clamp<int64_t>(if_alone / kThreadsToFillAGpu, 1, 4);
    head_groups_ = Divisor(std::max<int64_t>(CeilDiv(heads_, heads_each), 1));
  }

  int64_t threads() const {
    return params_.tokens.count * head_groups_.value() * head_threads_.value();
  }

  __device__ void operator()(int64_t block, Shared& /*shared*/) const {
    Rotate(ThreadInGrid(block), [](const Heads&, const HeadPart&) {});
  }

  FERRULE_DEVICE int64_t TokenOf(int64_t thread) const {
    return head_groups_.Divide(head_threads_.Divide(thread).quotient).quotient;
  }

  FERRULE_DEVICE bool HasAngles(int64_t token) const {
    int64_t starts[RotaryParams::kRoles];
    tokens_.Locate(params_.tokens, token, starts);
    return InTable(PositionAt(starts));
  }

  // Also gives each turned part of a key to use_key(packs, where).
  template <class UseKey>
  FERRULE_DEVICE void Rotate(int64_t thread, const UseKey& use_key) const {
    const Division in_head = head_threads_.Divide(thread);
    const Division in_token = head_groups_.Divide(in_head.quotient);
    if (in_token.quotient >= params_.tokens.count) return;
    Part part;
    tokens_.Locate(params_.tokens, in_token.quotient, part.token);
    part.first = in_head.remainder * kWidth;
    part.pack_step = kNeox ? params_.width / 2 : head_threads_.value() * kWidth;
    const Mask exists = Existing<kWidth>(part.first, part.pack_step, params_.width);

    // Each head is asked for before it is needed: the first while the position is on its way.
    int64_t head = in_token.remainder;
    Heads next = Heads::Load(Place(part, head), head < heads_ ? exists : 0);
    const int64_t position = PositionAt(part.token);
    if (!InTable(position)) {
      if (head == 0 && part.first == 0) flag_.Raise(IndexFlag::kPosition, position);
      return;
    }
    const Angles angles = LoadAngles(position, part);
#pragma unroll 1
    for (; head < heads_; head += head_groups_.value()) {
      const Heads current = next;
      const int64_t following = head + head_groups_.value();
      if (following < heads_) next = Heads::Load(Place(part, following), exists);
      const Heads turned = Turn(current, angles);
      turned.Store(Place(part, head), exists);
      const int64_t key_head = head - params_.heads[RotaryParams::kQuery].count;
      if (key_head >= 0) use_key(turned, HeadPart{key_head, part.first, part.pack_step, exists});
    }
  }

 private:
  static constexpr int64_t kThreadsToFillAGpu = 1 << 17;
  static constexpr int kWidth = kPerAccess<T>;  // Also the pairs that a thread turns in a head.
  using Heads = Fragment<T, 2>;

  // The calling thread's elements in any head of its token.
  struct Part {
    int64_t token[RotaryParams::kRoles];
    int64_t first;
    int64_t pack_step;
  };

  struct Angles {
    Array<float, kWidth> cosines;
    Array<float, kWidth> sines;
  };

  FERRULE_DEVICE int64_t PositionAt(const int64_t (&token)[RotaryParams::kRoles]) const {
    return LoadIndex(params_.positions, params_.positions_dtype, token[RotaryParams::kPositions]);
  }

  FERRULE_DEVICE bool InTable(int64_t position) const {
    return position >= 0 && position < params_.table.rows;
  }

  template <int kPackWidth>
  FERRULE_DEVICE static Mask Existing(int64_t first, int64_t pack_step, int64_t width) {
    const Mask second = FirstOf<kPackWidth>(width - pack_step - first);
    return (kNeox ? second : FirstOf<kPackWidth>(width - first)) | second << kPackWidth;
  }

  // The key's heads are numbered after the query's.
  FERRULE_DEVICE Placement Place(const Part& part, int64_t head) const {
    const int64_t queries = params_.heads[RotaryParams::kQuery].count;
    const bool is_key = head >= queries;
    const RotaryParams::Heads& heads = params_.heads[is_key];
    const int64_t token =
        is_key ? part.token[RotaryParams::kKey] : part.token[RotaryParams::kQuery];
    const int64_t start = token + (is_key ? head - queries : head) * heads.head_stride;
    return {heads.data, start + part.first * heads.stride, part.pack_step * heads.stride,
            heads.stride};
  }

  FERRULE_DEVICE Angles LoadAngles(int64_t position, const Part& part) const {
    constexpr int kPacks = kNeox ? 1 : 2;
    constexpr int kAngles = kWidth / kPacks;
    const RotaryParams::Table& table = params_.table;
    const int64_t pairs = params_.width / 2;
    const int64_t first = part.first / kPacks;
    const int64_t step = part.pack_step / kPacks;
    const Mask exists =
        kNeox ? FirstOf<kAngles>(pairs - first) : Existing<kAngles>(first, step, pairs);
    const Placement cosines = {table.data, position * table.row_stride + first * table.stride,
                               step * table.stride, table.stride};
    Placement sines = cosines;
    sines.first += pairs * table.stride;

    Angles angles = WithFloatingType(table.dtype, [&](auto type) {
      using Stored = Fragment<decltype(type), kPacks, kAngles>;
      const Stored both[] = {Stored::Load(cosines, exists), Stored::Load(sines, exists)};
      return Angles{both[0].template As<float>(), both[1].template As<float>()};
    });
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      if (params_.inverse) angles.sines[i] = -angles.sines[i];
    }
    return angles;
  }

  FERRULE_DEVICE static Heads Turn(const Heads& heads, const Angles& angles) {
    auto values = heads.template As<float>();
#pragma unroll
    for (int pair = 0; pair < kWidth; ++pair) {
      float& a = values[kNeox ? pair : 2 * pair];
      float& b = values[kNeox ? pair + kWidth : 2 * pair + 1];
      // Fused by hand, so that the compiler's choice cannot differ between two kernels.
      const float turned_a = fmaf(a, angles.cosines[pair], -b * angles.sines[pair]);
      b = fmaf(b, angles.cosines[pair], a * angles.sines[pair]);
      a = turned_a;
    }
    return Heads::From(values);
  }

  RotaryParams params_;
  RowFinder<RotaryParams::kRoles> tokens_;
  IndexFlag flag_;
  int64_t heads_;
  Divisor head_threads_;  // At least 1, like the groups, so that every position is checked.
  Divisor head_groups_;
};

}  // namespace ferrule::gpu
