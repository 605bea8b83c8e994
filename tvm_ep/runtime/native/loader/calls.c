/* Calls into generated code, and its calls back: to launch tasks, and to ask whether to stop. */
#include "loader/loader.h"

/* As TVM's generated loops expect it. */
typedef struct {
  void *barrier; /* always NULL, as the tasks may run one after another */
  int32_t tasks;
} TaskGroup;

typedef struct {
  const void *body;
  void *closure;
  TaskGroup group;
} Launch;

/* tvm-ffi's TVMFFIAny. */
typedef struct FfiValue {
  int64_t kind, value;
} FfiValue;

static THREAD_LOCAL struct Current {
  const Entry *entry;
  const Services *services;
  int tasks;
  bool failed;
} current;

void entry_plan(const Entry *entry, Argument *arguments) {
  host_call(entry->plan, (intptr_t)arguments, 0, 0, 0);
}

bool entry_run(const Entry *entry, const Vm *vm, Argument *arguments, const Services *services) {
  enum { FFI_INTEGER = 1 };
  current = (struct Current){entry, services, (int)((int64_t *)arguments[TABLE].data)[TASKS]};
  bool failed = false;
  if (vm && vm->function) {
    FfiValue address = {FFI_INTEGER, (intptr_t)arguments}, result = {0};
    failed = vm->call(vm->function, &address, 1, &result) != 0;
  } else {
    host_call(entry->main, (intptr_t)arguments, 0, 0, 0);
  }
  failed |= current.failed;
  current = (struct Current){0};
  return !failed;
}

/* The VM's two builtins, in tvm-ffi's convention. They lead into the image of the current run. */
EXPORT int tvm_ep_call(void *self, FfiValue *arguments, int32_t count, FfiValue *result) {
  return host_call(current.entry->vm_call, 0, (intptr_t)arguments, count, (intptr_t)result);
}

EXPORT int tvm_ep_test(void *self, FfiValue *arguments, int32_t count, FfiValue *result) {
  return host_call(current.entry->vm_test, 0, (intptr_t)arguments, count, (intptr_t)result);
}

static void run_task(void *argument, size_t task) {
  Launch *launch = argument;
  host_call(launch->body, task, (intptr_t)&launch->group, (intptr_t)launch->closure, 0);
}

/* It stands in for TVMBackendParallelLaunch. TVM's own pool is never started, since two pools that
 * spin would fight over the cores. */
int parallel_launch(const void *body, void *closure, int requested_tasks) {
  int tasks = current.tasks;
  if (tasks <= 1) return run_task(&(Launch){body, closure, {.tasks = 1}}, 0), 0;

  Launch launch = {body, closure, {.tasks = requested_tasks ? requested_tasks : tasks}};
  const Services *services = current.services;
  current.tasks = 1; /* so that a launch inside a task runs in place */
  current.failed |= !services->run_tasks(services->pool, run_task, launch.group.tasks, &launch);
  current.tasks = tasks;
  return 0;
}

int stop_requested(void) { return current.services && current.services->should_stop(); }
