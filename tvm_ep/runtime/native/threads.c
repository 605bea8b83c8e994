/* The kernels' parallel loops, run on the pool of the session that called them. TVM's own pool is
 * never started: two pools that spin would fight over the cores. */
#include "plugin.h"

typedef struct {
  TaskBody body;
  void *closure;
  TaskGroup group;
} Launch;

typedef struct {
  OrtKernelContext *context;
  int tasks;
  bool failed;
} Pool;

static _Thread_local Pool current;

void threads_enter(OrtKernelContext *context, int tasks) { current = (Pool){context, tasks}; }

bool threads_leave(void) {
  bool failed = current.failed;
  current = (Pool){0};
  return !failed;
}

static void run_task(void *argument, size_t task) {
  Launch *launch = argument;
  launch->body((int)task, &launch->group, launch->closure);
}

/* Stands in for TVMBackendParallelLaunch. */
int parallel_launch(TaskBody body, void *closure, int requested_tasks) {
  Pool pool = current;
  if (pool.tasks <= 1) return body(0, &(TaskGroup){.tasks = 1}, closure);

  Launch launch = {body, closure, {.tasks = requested_tasks ? requested_tasks : pool.tasks}};
  threads_leave(); /* so that a launch inside a task runs in place */
  OrtStatus *status =
      KernelContext_ParallelFor(pool.context, run_task, launch.group.tasks, 0, &launch);
  current = pool;
  current.failed |= !succeeded(status);
  return 0;
}
