/* ORT's controls over a run: stopping it, and giving its working memory back.
 *
 * ORT has no getter for RunOptions.terminate. So `provider/termination.py` gives a RunOptions a
 * number among its config entries, and tells us that number when the flag is set. */
#include <stdlib.h>
#include <string.h>

#include "plugin/plugin.h"

enum { UNKNOWN, KEEP, GIVE_BACK };

/* `active_runs` has their count above these bits, and the sum of their numbers in them. */
enum { NUMBER_BITS = 48 };
static const uint64_t ONE_RUN = (uint64_t)1 << NUMBER_BITS;

/* If two numbers meet in one place, the earlier run stops only where its partition ends. */
static _Atomic(uint32_t) terminated[4096];

static THREAD_LOCAL struct {
  Provider *provider; /* of the run that started on this thread */
  uint32_t started;
} current;

EXPORT void tvm_ep_set_terminated(uint32_t number, bool is_set) {
  _Atomic(uint32_t) *place = terminated + number % COUNT(terminated);
  if (is_set)
    *place = number;
  else
    atomic_compare_exchange_strong(place, &number, 0);
}

static uint32_t number_of(const OrtRunOptions *options) {
  const char *text = GetRunConfigEntry(options, "tvm_ep.run_options");
  return text ? strtoul(text, NULL, 10) : 0;
}

void controls_start_run(Provider *provider, const OrtRunOptions *options) {
  current.provider = provider;
  current.started = number_of(options);
  provider->active_runs += ONE_RUN + current.started;
}

void controls_end_run(Provider *provider, const OrtRunOptions *options) {
  current.provider = NULL;
  provider->active_runs -= ONE_RUN + number_of(options);
  const char *devices = GetRunConfigEntry(options, "memory.enable_memory_arena_shrinkage");
  if (provider->arena_policy == GIVE_BACK || (devices && strstr(devices, "cpu")))
    arena_shrink(&provider->arenas);
}

/* There is no getter for enable_cpu_mem_arena either, but it shows in the session's allocator. */
static int arena_policy(OrtKernelContext *context) {
  void *cpu = NULL, *allocator = NULL, *info;
  int kind = ORT_ARENA_ALLOCATOR;
  if (succeeded(CreateCpuMemoryInfo(ORT_DEVICE_ALLOCATOR, 0, &cpu)) &&
      succeeded(KernelContext_GetAllocator(context, cpu, &allocator)) &&
      succeeded(AllocatorGetInfo(allocator, &info)))
    succeeded(MemoryInfoGetType(info, &kind));
  if (allocator) ReleaseAllocator(allocator);
  if (cpu) ReleaseMemoryInfo(cpu);
  return kind == ORT_ARENA_ALLOCATOR ? KEEP : GIVE_BACK;
}

uint32_t controls_enter(Provider *provider, OrtKernelContext *context) {
  if (provider->arena_policy == UNKNOWN) provider->arena_policy = arena_policy(context);
  /* Parallel execution runs nodes on other threads. There we know the run only if it is alone. */
  uint64_t active = provider->active_runs;
  uint32_t only = active >> NUMBER_BITS == 1 ? active - ONE_RUN : 0;
  return current.provider == provider ? current.started : only;
}

bool controls_should_stop(uint32_t number) {
  return number && terminated[number % COUNT(terminated)] == number;
}
