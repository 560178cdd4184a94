#include "core/overlap.h"

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "core/error.h"

namespace ferrule {
namespace {

// Decides whether whole multiples of some steps, each between zero and its own limit, can sum to a
// value in a range. That is hard in general, but slices of a real buffer nest, so taking the
// largest step first leaves a candidate or two at each level.
class StepSearch {
 public:
  explicit StepSearch(const View& output) : output_(output) {}

  void Add(int64_t step, int64_t limit) {
    if (step == 0) return;
    int at = 0;
    while (at < count_ && terms_[at].step > step) ++at;
    if (at < count_ && terms_[at].step == step) {
      terms_[at].limit += limit;
      return;
    }
    std::copy_backward(terms_ + at, terms_ + count_, terms_ + count_ + 1);
    terms_[at] = {.step = step, .limit = limit, .reach = 0, .divisor = 0};
    ++count_;
  }

  void AddAxes(const View& view) {
    for (int axis = 0; axis < view.rank; ++axis) {
      Add(std::abs(view.strides[axis]) * SizeOf(view.dtype), view.shape[axis] - 1);
    }
  }

  bool Reaches(int64_t low, int64_t high) {
    terms_[count_] = {};
    for (int i = count_ - 1; i >= 0; --i) {
      terms_[i].reach = terms_[i + 1].reach + terms_[i].step * terms_[i].limit;
      terms_[i].divisor = std::gcd(terms_[i + 1].divisor, terms_[i].step);
    }
    return Search(0, low, high);
  }

 private:
  struct Term {
    int64_t step;
    int64_t limit;
    int64_t reach;    // The largest sum of this term and the later ones.
    int64_t divisor;  // Divides every such sum.
  };

  bool Search(int level, int64_t low, int64_t high) {
    const Term& term = terms_[level];
    if (high < 0 || low > term.reach) return false;
    if (level == count_) return true;
    if (--budget_ < 0) {
      Refuse(FERRULE_UNSUPPORTED, output_.name,
             " has strides too tangled to rule out overlap, expected ordinary slices");
    }
    if (high - high % term.divisor < low) return false;
    const int64_t shortfall = std::max<int64_t>(low - terms_[level + 1].reach, 0);
    const int64_t most = std::min(term.limit, high / term.step);
    for (int64_t times = CeilDiv(shortfall, term.step); times <= most; ++times) {
      if (Search(level + 1, low - times * term.step, high - times * term.step)) return true;
    }
    return false;
  }

  const View& output_;
  Term terms_[2 * FERRULE_MAX_RANK + 1];
  int count_ = 0;
  int64_t budget_ = int64_t{1} << 22;
};

bool Overlap(const View& output, const View& other) {
  const int64_t output_size = SizeOf(output.dtype);
  const int64_t other_size = SizeOf(other.dtype);
  if (other.elements == 0 || output.highest + output_size <= other.lowest ||
      other.highest + other_size <= output.lowest) {
    return false;
  }
  // Walk up from the output's lowest element and down from the other's highest until they meet.
  StepSearch search(output);
  search.AddAxes(output);
  search.AddAxes(other);
  const auto gap = static_cast<int64_t>(other.highest - output.lowest);
  return search.Reaches(gap - output_size + 1, gap + other_size - 1);
}

// Two indices collide if, on the axis of largest stride where they differ, the difference can be
// undone by the axes of smaller stride.
bool OverlapsItself(const View& view) {
  for (int axis = 0; axis < view.rank; ++axis) {
    if (view.shape[axis] == 1) continue;
    const int64_t step = std::abs(view.strides[axis]);
    const auto is_finer = [&](int other) {
      return other != axis && std::abs(view.strides[other]) <= step;
    };
    int64_t finer_reach = 0;
    for (int other = 0; other < view.rank; ++other) {
      if (is_finer(other)) finer_reach += std::abs(view.strides[other]) * (view.shape[other] - 1);
    }
    if (step > finer_reach) continue;
    StepSearch search(view);
    search.Add(step, view.shape[axis] - 2);
    for (int other = 0; other < view.rank; ++other) {
      if (is_finer(other)) search.Add(std::abs(view.strides[other]), 2 * (view.shape[other] - 1));
    }
    if (search.Reaches(finer_reach - step, finer_reach - step)) return true;
  }
  return false;
}

bool SameElements(const View& a, const View& b) {
  return a.data == b.data && SizeOf(a.dtype) == SizeOf(b.dtype) &&
         std::ranges::equal(a.dims(), b.dims()) &&
         std::equal(a.strides, a.strides + a.rank, b.strides);
}

}  // namespace

void RequireOwnMemory(const View& output, std::initializer_list<const View*> others,
                      const View* in_place) {
  if (output.elements == 0) return;
  if (OverlapsItself(output)) {
    Refuse(FERRULE_INVALID_ARGUMENT, output.name, " overlaps itself (shape ", Listed{output.dims()},
           ", strides ", Listed{{output.strides, output.dims().size()}},
           "), expected separate memory for each element");
  }
  if (in_place != nullptr && !SameElements(output, *in_place) && Overlap(output, *in_place)) {
    Refuse(FERRULE_INVALID_ARGUMENT, output.name, " partly overlaps ", in_place->name,
           ", expected the same view or separate memory");
  }
  for (const View* other : others) {
    if (Overlap(output, *other)) {
      Refuse(FERRULE_INVALID_ARGUMENT, output.name, " overlaps ", other->name,
             ", expected separate memory");
    }
  }
}

}  // namespace ferrule
