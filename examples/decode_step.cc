// From C++: rotate a new token's query and key inside a fused QKV row, then cache its key and
// value.
#include <cstdint>
#include <ferrule/ferrule.hpp>
#include <iostream>
#include <vector>

int main() try {
  constexpr int64_t kHeadSize = 4;
  std::vector<float> qkv = {1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12};
  const ferrule::Tensor query(qkv.data(), {1, 1, kHeadSize});
  const ferrule::Tensor key(qkv.data() + kHeadSize, {1, 1, kHeadSize});
  const ferrule::Tensor value(qkv.data() + 2 * kHeadSize, {1, 1, kHeadSize});

  // Each row is the cosines, then the sines. Position 1 is a quarter turn.
  const float cos_sin_cache[] = {1, 1, 0, 0, 0, 0, 1, 1};
  const int64_t position = 1;
  ferrule::rotary_embedding({&position, {1}}, query, key, kHeadSize,
                            {cos_sin_cache, {2, kHeadSize}}, /*is_neox=*/true);

  // One block of two slots.
  std::vector<float> keys(2 * kHeadSize);
  std::vector<float> values(2 * kHeadSize);
  ferrule::reshape_and_cache_flash(key, value, {keys.data(), {1, 2, 1, kHeadSize}},
                                   {values.data(), {1, 2, 1, kHeadSize}}, {&position, {1}});

  std::cout << "key cache:";
  for (const float element : keys) std::cout << ' ' << element;
  std::cout << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
