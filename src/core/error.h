// Inside the library a refusal is an exception. Guard turns it into a status at the C boundary.
#pragma once

#include <locale>
#include <sstream>
#include <stdexcept>
#include <string>

#include "ferrule/ferrule.h"

namespace ferrule {

struct Refusal : std::runtime_error {
  Refusal(ferrule_status code, const std::string& message)
      : std::runtime_error(message), status(code) {}
  ferrule_status status;
};

// By convention the parts read "<argument> <what came>, expected <what should have>".
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void Refuse(ferrule_status status, const Parts&... parts) {
  std::ostringstream message;
  message.imbue(std::locale::classic());
  message.precision(15);
  (message << ... << parts);
  throw Refusal(status, message.str());
}

// Keeps the exception in flight as this thread's last error, and returns its status.
ferrule_status RecordCurrentException(const char* function) noexcept;

template <class Body>
ferrule_status Guard(const char* function, const Body& body) noexcept {
  try {
    body();
    return FERRULE_OK;
  } catch (...) {
    return RecordCurrentException(function);
  }
}

}  // namespace ferrule
