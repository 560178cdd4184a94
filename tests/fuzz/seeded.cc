// seeded_fuzzer BACKEND FIRST_SEED COUNT: a call of random bytes for each seed, with any compiler.
// Prints how many were accepted.
#include <algorithm>
#include <iostream>
#include <random>
#include <string>
#include <vector>

#include "fuzz.h"

int main(int /*argc*/, char** argv) {  // NOLINT(bugprone-exception-escape): a failure either way.
  ferrule_context context = {.struct_size = sizeof context};
  while (std::string(ferrule_backend_name(context.backend)) != argv[1]) ++context.backend;
  int accepted = 0;
  for (int i = 0; i < std::stoi(argv[3]); ++i) {
    std::vector<uint8_t> bytes(512);
    std::ranges::generate(bytes, std::mt19937(std::stoi(argv[2]) + i));
    accepted += TryCall(bytes, context);
  }
  std::cout << accepted << '\n';
}
