// Attention's two matrix products, on tensor cores or in plain arithmetic, behind one interface.
//
// A squad is 32 threads, whatever the warp. It takes some of a tile's rows and some of its keys.
// Four neighbouring threads share a row, and each holds a quarter of its scores and of its result:
//
//   Key(i), Column(i)   which key or column a thread's i-th score or result is
//   Score               scores += queries * keys^T
//   Weigh               results += weights * values; the whole block calls it
#pragma once

#include <algorithm>
#include <type_traits>

#include "ops/paged_attention/gpu_tiles.h"

namespace ferrule::gpu {

// Few rows share out the keys among their squads, and many rows share out the rows.
template <class T, int kHeadSize, bool kFew, int kSquadCount, int kEachRows, int kEachKeys>
struct Squads {
  static constexpr int kDim = kHeadSize;
  static constexpr int kSquads = kSquadCount;
  static constexpr int kThreads = 32 * kSquads;
  static constexpr int kKeySquads = kFew ? kSquads : 1;
  static constexpr int kSquadRows = kEachRows;
  static constexpr int kSquadKeys = kEachKeys;
  static constexpr int kRows = kSquads / kKeySquads * kSquadRows;
  static constexpr int kKeys = kKeySquads * kSquadKeys;
  static constexpr int kOwnRows = kSquadRows / 8;
  static constexpr int kOwnKeys = kSquadKeys / 4;
  static constexpr int kOwnColumns = kDim / 4;

  using Element = T;
  using QueryTile = SharedTile<T, kRows, kDim, kThreads>;
  using KeyTile = SharedTile<T, kKeys, kDim, kThreads>;
  using Scores = Array<Array<float, kOwnKeys>, kOwnRows>;
  using Results = Array<Array<float, kOwnColumns>, kOwnRows>;

  FERRULE_DEVICE static int Lane() { return threadIdx.x % 32; }
  FERRULE_DEVICE static int Quarter() { return threadIdx.x % 4; }
  FERRULE_DEVICE static int KeySquad() { return kFew ? threadIdx.x / 32 : 0; }
  FERRULE_DEVICE static int FirstKey() { return KeySquad() * kSquadKeys; }
  FERRULE_DEVICE static int FirstRow() { return kFew ? 0 : threadIdx.x / 32 * kSquadRows; }
  FERRULE_DEVICE static int Row(int i) { return FirstRow() + 8 * i + Lane() / 4; }
};

// PTX's m16n8k16. Many rows take the largest tile that 255 registers hold.
template <class T, int kDim, bool kFew, class Hardware = Vendor,
          class Base = Squads<T, kDim, kFew, 4, kFew || kDim == 256 ? 16 : 32,
                              kFew ? 16 : std::min(64, 8192 / kDim)>>
struct TensorCores : Base {
  using Base::FirstKey, Base::FirstRow, Base::Lane, Base::Quarter;
  using typename Base::KeyTile, typename Base::QueryTile, typename Base::Results,
      typename Base::Scores;

  struct Shared {};

  FERRULE_DEVICE static int Column(int i) { return i / 2 * 8 + 2 * Quarter() + i % 2; }
  FERRULE_DEVICE static int Key(int i) { return FirstKey() + Column(i); }

  FERRULE_DEVICE static void Score(const QueryTile& queries, const KeyTile& keys, int rows,
                                   Scores& scores) {
    if (FirstRow() >= rows) return;
#pragma unroll
    for (int pack = 0; pack < kDim / 8; pack += 2) {
      Words left[kRowTiles];
#pragma unroll
      for (int tile = 0; tile < kRowTiles; ++tile) {
        Hardware::template LoadMatrices<false>(
            &queries.PackAt(FirstRow() + 16 * tile + Lane() % 16, pack + Lane() / 16), left[tile]);
      }
#pragma unroll
      for (int key = 0; key < Base::kSquadKeys; key += 16) {
        Words right;
        Hardware::template LoadMatrices<false>(
            &keys.PackAt(FirstKey() + key + Lane() / 16 * 8 + Lane() % 8, pack + Lane() / 8 % 2),
            right);
        MultiplyAdd(left, right, scores, key / 4);
      }
    }
  }

  // Two tiles of scores lie in the registers just as one left factor must.
  FERRULE_DEVICE static void Weigh(const Scores& weights, const KeyTile& values, int rows,
                                   Shared& /*shared*/, Results& results) {
    if (FirstRow() >= rows) return;
#pragma unroll
    for (int key = 0; key < Base::kSquadKeys; key += 16) {
      Words left[kRowTiles];
#pragma unroll
      for (int row = 0; row < Base::kOwnRows; ++row) {
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
          left[row / 2][i + row % 2] =
              RoundPair<T>(weights[row][key / 4 + i], weights[row][key / 4 + i + 1]);
        }
      }
#pragma unroll
      for (int pack = 0; pack < kDim / 8; pack += 2) {
        Words right;
        Hardware::template LoadMatrices<true>(
            &values.PackAt(FirstKey() + key + Lane() % 16, pack + Lane() / 16), right);
        MultiplyAdd(left, right, results, 2 * pack);
      }
    }
  }

 private:
  static constexpr int kRowTiles = Base::kSquadRows / 16;
  using Words = uint32_t[4];

  // Adds to 16 columns, which are four of each thread's from `first`.
  template <class Sums>
  FERRULE_DEVICE static void MultiplyAdd(const Words (&left)[kRowTiles], const Words& right,
                                         Sums& sums, int first) {
#pragma unroll
    for (int tile = 0; tile < kRowTiles; ++tile) {
      auto& upper = sums[2 * tile];
      auto& lower = sums[2 * tile + 1];
#pragma unroll
      for (int i = 0; i < 4; i += 2) {
        Hardware::template MultiplyAdd<std::is_same_v<T, Half>>(
            left[tile], right[i], right[i + 1], upper[first + i], upper[first + i + 1],
            lower[first + i], lower[first + i + 1]);
      }
    }
  }
};

// Its tiles fit in 64 KiB.
template <class T, int kDim, bool kFew, int kSquads = kDim == 256 ? 2 : 4,
          class Base = Squads<T, kDim, kFew, kSquads, 16,
                              std::min<int>(64, 16384 / (kDim * sizeof(T))) / (kFew ? kSquads : 2)>>
struct PlainArithmetic : Base {
  using Base::FirstKey, Base::Lane, Base::Quarter, Base::Row;
  using typename Base::KeyTile, typename Base::QueryTile, typename Base::Results,
      typename Base::Scores;

  struct Shared {
    float weights[Base::kRows][Base::kKeys + 1];
  };

  FERRULE_DEVICE static int Column(int i) { return OwnPack(i / kWidth) * kWidth + i % kWidth; }
  FERRULE_DEVICE static int Key(int i) { return FirstKey() + 4 * i + Quarter(); }

  FERRULE_DEVICE static void Score(const QueryTile& queries, const KeyTile& keys, int rows,
                                   Scores& scores) {
    if (Row(0) >= rows) return;
#pragma unroll 2
    for (int pack = 0; pack < KeyTile::kPacks; ++pack) {
      const auto upper = queries.ValuesAt(Row(0), pack);
      const auto lower = queries.ValuesAt(Row(1), pack);
#pragma unroll
      for (int i = 0; i < Base::kOwnKeys; ++i) {
        const auto key = keys.ValuesAt(Key(i), pack);
#pragma unroll
        for (int j = 0; j < kWidth; ++j) {
          scores[0][i] += upper[j] * key[j];
          scores[1][i] += lower[j] * key[j];
        }
      }
    }
  }

  FERRULE_DEVICE static void Weigh(const Scores& weights, const KeyTile& values, int rows,
                                   Shared& shared, Results& results) {
#pragma unroll
    for (int i = 0; i < Base::kOwnKeys; ++i) {
      shared.weights[Row(0)][Key(i)] = weights[0][i];
      shared.weights[Row(1)][Key(i)] = weights[1][i];
    }
    __syncthreads();
    if (Row(0) >= rows) return;
#pragma unroll 1
    for (int key = FirstKey(); key < FirstKey() + Base::kSquadKeys; ++key) {
      const float upper = shared.weights[Row(0)][key];
      const float lower = shared.weights[Row(1)][key];
#pragma unroll
      for (int i = 0; i < Base::kOwnColumns; i += kWidth) {
        const auto value = values.ValuesAt(key, OwnPack(i / kWidth));
#pragma unroll
        for (int j = 0; j < kWidth; ++j) {
          results[0][i + j] += upper * value[j];
          results[1][i + j] += lower * value[j];
        }
      }
    }
  }

 private:
  static constexpr int kWidth = KeyTile::kWidth;

  FERRULE_DEVICE static int OwnPack(int i) { return 4 * i + Quarter(); }
};

// Tensor cores would round f32 factors.
template <class T, int kDim, bool kFew>
using MatrixTile = std::conditional_t<Vendor::kHasTensorCores && sizeof(T) == 2,
                                      TensorCores<T, kDim, kFew>, PlainArithmetic<T, kDim, kFew>>;

}  // namespace ferrule::gpu
