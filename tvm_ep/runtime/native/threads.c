/* The kernels' parallel loops, run on the pool of the session that called them. TVM's own pool is
 * never started: two pools that spin would fight over the cores. */
#include "shim.h"

/* TVM's TVMParallelGroupEnv. There is no barrier, as ORT may run the tasks one after another. */
typedef struct {
  void *barrier;
  int32_t tasks;
} TaskGroup;

typedef int (*TaskBody)(int task, TaskGroup *group, void *closure);

typedef struct {
  TaskBody body;
  void *closure;
  TaskGroup group;
  atomic_bool failed;
  _Atomic(TVMFFIObjectHandle) error;
} Launch;

typedef struct {
  OrtKernelContext *context;
  int tasks;
} Run;

static _Thread_local Run current;

void threads_enter(OrtKernelContext *context, int tasks) { current = (Run){context, tasks}; }

void threads_leave(void) { current = (Run){0}; }

static void run_task(void *argument, size_t task) {
  Launch *launch = argument;
  if (launch->body((int)task, &launch->group, launch->closure) == 0) return;

  /* A raised error belongs to its thread: carry it over to the one that launched. */
  TVMFFIObjectHandle error = NULL;
  TVMFFIErrorMoveFromRaised(&error);
  launch->failed = true;
  if (error) TVMFFIObjectDecRef(atomic_exchange(&launch->error, error));
}

/* Stands in for TVMBackendParallelLaunch in each library that we load. */
EXPORT int tvm_ep_parallel_launch(TaskBody body, void *closure, int requested_tasks) {
  Run run = current;
  if (run.tasks <= 1) return body(0, &(TaskGroup){.tasks = 1}, closure);

  Launch launch = {body, closure, {.tasks = requested_tasks ? requested_tasks : run.tasks}};
  threads_leave(); /* so that a launch inside a task runs in place */
  OrtStatus *status =
      KernelContext_ParallelFor(run.context, run_task, launch.group.tasks, 0, &launch);
  current = run;
  if (!status && !launch.failed) return 0;

  if (status) ReleaseStatus(status);
  if (launch.error) {
    TVMFFIErrorSetRaised(launch.error);
    TVMFFIObjectDecRef(launch.error);
  } else {
    TVMFFIErrorSetRaisedFromCStr("RuntimeError", "a parallel task failed");
  }
  return -1;
}
