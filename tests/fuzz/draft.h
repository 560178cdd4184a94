// A call that is drawn from a fuzzer's bytes, before it has memory.
#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <initializer_list>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "ferrule/ferrule.h"

using Shape = std::vector<int64_t>;

inline Shape operator+(Shape outer, const Shape& inner) {
  outer.insert(outer.end(), inner.begin(), inner.end());
  return outer;
}

// Each takes a byte or two. Past the end they are 0, which is always the plainest choice.
class Choices {
 public:
  explicit Choices(std::span<const uint8_t> bytes) : bytes_(bytes) {}

  int64_t Below(int64_t count) { return (count > 256 ? Byte() + 256 * Byte() : Byte()) % count; }
  bool OneIn(int64_t count) { return Below(count) == count - 1; }

  template <class T>
  T Among(std::initializer_list<T> values) {
    return values.begin()[Below(std::ssize(values))];
  }

  // Mostly small, and sometimes 0.
  int64_t Length(int64_t most) {
    if (OneIn(50)) return 0;
    return 1 + Below(std::min(most, Among<int64_t>({4, 4, 20, 70, most})));
  }

 private:
  int64_t Byte() { return next_ < bytes_.size() ? bytes_[next_++] : 0; }

  std::span<const uint8_t> bytes_;
  size_t next_ = 0;
};

struct Draft {
  struct Tensor {
    std::string name;
    int32_t dtype;
    Shape shape;
    bool is_output;
    std::function<double(int64_t index)> value;  // By default, small multiples of a quarter.
  };

  Tensor& Input(const std::string& name, int32_t dtype, const Shape& shape) {
    return tensors.emplace_back(Tensor{name, dtype, shape, false});
  }
  void Output(const std::string& name, int32_t dtype, const Shape& shape) {
    Input(name, dtype, shape).is_output = true;
  }

  std::string op;
  std::vector<Tensor> tensors;
  std::map<std::string, std::string, std::less<>> scalars;
};

// One that every back end must accept.
Draft DrawValidCall(Choices& choose);
