#include "core/error.h"

#include <cstdio>
#include <new>

namespace ferrule {
namespace {

// A fixed buffer, so that reporting a failed allocation allocates nothing.
thread_local char last_error[2048];

}  // namespace

ferrule_status RecordCurrentException(const char* function) noexcept {
  const auto record = [&](ferrule_status status, const char* message) {
    std::snprintf(last_error, sizeof last_error, "%s: %s", function, message);
    return status;
  };
  try {
    throw;
  } catch (const Refusal& refusal) {
    return record(refusal.status, refusal.what());
  } catch (const std::bad_alloc&) {
    return record(FERRULE_OUT_OF_MEMORY, "out of memory");
  } catch (const std::exception& error) {
    return record(FERRULE_INTERNAL_ERROR, error.what());
  } catch (...) {
    return record(FERRULE_INTERNAL_ERROR, "unknown exception");
  }
}

}  // namespace ferrule

const char* ferrule_last_error() { return ferrule::last_error; }
