// Ferrule's own threads, for callers that lend none. They start on first use, and again after fork.
#pragma once

#include <cstdint>

#include "ferrule/ferrule.h"

namespace ferrule::cpu {

inline constexpr int32_t kMostThreads = 1024;

int32_t PoolSize();
void SetPoolSize(int32_t count);

// A parallel-for in the context's sense. A caller that finds the pool busy runs every task itself.
void RunOnPool(int32_t count, ferrule_task task, void* task_data);

}  // namespace ferrule::cpu
