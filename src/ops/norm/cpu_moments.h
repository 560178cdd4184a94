// What a norm knows of a stretch of a row, in a form that merges without cancelling.
#pragma once

#include "ops/norm/norm.h"

namespace ferrule::cpu {

// With h = g * weight. For rms_norm, `mean` and `h` are 0.
struct Moments {
  Moments operator+(const Moments& next) const {
    const double total = count + next.count;
    const double step = next.mean - mean;
    const double spread = step * (count * next.count / total);
    return {total, mean + step * (next.count / total), squares + next.squares + step * spread,
            h + next.h, products + next.products + (next.h / next.count - h / count) * spread};
  }

  double count;
  double mean;
  double squares;   // The sum of (x - mean)^2.
  double h;         // The sum of h.
  double products;  // The sum of h * (x - mean).
};

}  // namespace ferrule::cpu
