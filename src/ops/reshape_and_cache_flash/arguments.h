// The checks that every operator on a paged cache shares.
#pragma once

#include <optional>

#include "core/view.h"
#include "ops/reshape_and_cache_flash/reshape_and_cache_flash.h"

namespace ferrule {

// The fp8 type that the caches hold, or none for "auto".
std::optional<DType> ParseCacheType(const char* name);

struct Caches {
  // Reads the fields that these operators' arguments have in common.
  template <class Args>
  explicit Caches(const Args& args)
      : fp8(ParseCacheType(args.kv_cache_dtype)),
        keys(RequiredView("key_cache", args.key_cache)),
        values(RequiredView("value_cache", args.value_cache)),
        k_scale(OptionalView("k_scale", fp8 ? args.k_scale : nullptr)),
        v_scale(OptionalView("v_scale", fp8 ? args.v_scale : nullptr)),
        k_scale_value(args.k_scale_value),
        v_scale_value(args.v_scale_value) {}

  // Checks the keys, or the values, for data of this type.
  PagedCache DescribeKeys(DType data) const;
  PagedCache DescribeValues(DType data) const;

  std::optional<DType> fp8;
  View keys;
  View values;
  View k_scale;
  View v_scale;
  float k_scale_value;
  float v_scale_value;
};

CacheWriteParams DescribeCacheWrite(const View& key, const View& value, const Caches& caches,
                                    const View& slots);

}  // namespace ferrule
