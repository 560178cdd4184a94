// The few checks that the native tests need. They also build for another processor, with no
// library.
#pragma once

#include <iostream>
#include <source_location>
#include <string_view>

#include "ferrule/ferrule.hpp"

using Here = std::source_location;

inline int passed = 0;
inline int failed = 0;

inline void Expect(bool condition, Here here = Here::current()) {
  ++(condition ? passed : failed);
  if (!condition) std::cout << "line " << here.line() << " (" << ferrule_last_error() << ")\n";
}

inline void ExpectRefusal(ferrule_status actual, ferrule_status wanted, std::string_view words,
                          Here here = Here::current()) {
  Expect(actual == wanted && std::string_view(ferrule_last_error()).contains(words), here);
}

template <class Body>
void ExpectThrow(const Body& body, ferrule_status wanted, Here here = Here::current()) {
  ferrule_status status = FERRULE_OK;
  try {
    body();
  } catch (const ferrule::Error& error) {
    status = error.status();
  }
  Expect(status == wanted, here);
}

// Prints the tally, and returns the exit status.
inline int Verdict() {
  std::cout << passed << " passed, " << failed << " failed\n";
  return failed == 0 ? 0 : 1;
}
