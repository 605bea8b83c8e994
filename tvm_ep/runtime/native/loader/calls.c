/* Calls into generated code, and its call back, which hands over a kernel to be run. */
#include "loader/loader.h"

/* tvm-ffi's TVMFFIAny. */
typedef struct FfiValue {
  int64_t kind, value;
} FfiValue;

static THREAD_LOCAL Queue *current;

void entry_plan(const Entry *entry, Argument *arguments) {
  host_call(entry->plan, (intptr_t)arguments, 0, 0, 0);
}

Outcome entry_run(const Entry *entry, const Vm *vm, Argument *arguments, const Services *services) {
  enum { FFI_INTEGER = 1 };
  Queue queue = {entry, services, FINISHED};
  current = &queue;
  if (vm && vm->function) {
    FfiValue address = {FFI_INTEGER, (intptr_t)arguments}, result = {0};
    if (vm->call(vm->function, &address, 1, &result) != 0) queue.outcome = NOT_LAUNCHED;
  } else {
    host_call(entry->main, (intptr_t)arguments, 0, 0, 0);
  }
  queue_run(&queue);
  current = NULL;
  return queue.outcome;
}

/* The VM's two builtins, in tvm-ffi's convention. They lead into the image of the current run. */
EXPORT int tvm_ep_call(void *self, FfiValue *arguments, int32_t count, FfiValue *result) {
  return host_call(current->entry->vm_call, 0, (intptr_t)arguments, count, (intptr_t)result);
}

EXPORT int tvm_ep_test(void *self, FfiValue *arguments, int32_t count, FfiValue *result) {
  return host_call(current->entry->vm_test, 0, (intptr_t)arguments, count, (intptr_t)result);
}

int has_run_ended(void) { return current->outcome != FINISHED; }

int queue_kernel(Call *call, int64_t is_awaited) {
  queue_add(current, call);
  if (is_awaited) queue_run(current);
  return 0;
}
