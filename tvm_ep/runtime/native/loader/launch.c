/* Running a queue of kernels on the caller's pool, in as few launches as possible.
 *
 * Waking the pool costs microseconds, which is all that a small kernel takes. So the workers of one
 * launch go through the whole queue. Each kernel is a turn, or several if it asks for more rounds.
 * The workers claim a turn's tasks, and whoever finishes the last one opens the next turn.
 *
 * A worker waits only when every task of the turn has been claimed, and so only for a worker that is
 * running. Nothing counts the workers, so the pool may start them late, or one after another.
 *
 * Each task's writes are released by its increment of `finished`. The last increment acquires them
 * all, and the store to `turn` hands them on to every worker that loads it. */
#include <stdatomic.h>

#include "loader/loader.h"

/* Work is in multiply-adds, of which a core does about 2^16 in a microsecond. A kernel's work may be
 * overestimated four times, and so are these two costs: it is better to leave a core idle than to
 * get slower with more of them. */
enum {
  COST_OF_A_WORKER = 1 << 16, /* what each adds to the time that a launch takes to start and end */
  COST_OF_A_TASK = 1 << 13,   /* what each adds to the time that a turn takes to hand over */
  WORK_OF_A_LAUNCH = 1 << 19, /* less is over before another thread has woken up */
  WORK_OF_A_PIECE = 1 << 20,  /* beside which taking one from a counter costs nothing */
  MOST_PIECES = 8,
};

enum {
  SPINS_BEFORE_HELPING = 32, /* by when a worker that is present has claimed its own task */
  /* In nanoseconds. On a busy machine a yield may cost a whole time slice, so the usual wait for
   * the slowest task must end before it. */
  LONGEST_SPIN = 60000,
  LONGEST_WAIT = 300000, /* after which a thread is of more use to the pool */
};

enum { TASK_BITS = 16 };

typedef struct {
  _Alignas(COUNTER_BYTES) int64_t pieces_taken; /* the kernel's counter: see tir/sharing.py */
  _Atomic(uint64_t) claimed_in;                 /* the latest turn in which somebody took it */
} Task;

typedef struct {
  /* The number of the open turn, above the count of its tasks. With none, the launch is over. */
  _Alignas(COUNTER_BYTES) _Atomic(uint64_t) turn;
  /* These hold still while a task of the turn is unfinished. */
  Call *call;
  int64_t round, call_started;
  Queue *queue;
  size_t workers;

  _Alignas(COUNTER_BYTES) _Atomic(int64_t) finished;
  _Atomic(bool) has_lost_a_worker;
  Task tasks[MOST_TASKS];
} Launch;

static int64_t at_most(int64_t a, int64_t b) { return a < b ? a : b; }
static int64_t at_least_one(int64_t count) { return count > 1 ? count : 1; }

static int64_t nanoseconds(void) {
  int64_t now[2];
  host_read_clock(now);
  return now[0] * 1000000000 + now[1];
}

/* ---- Tracing, for a benchmark that simulates more cores than there are ---- */

typedef struct {
  int64_t workers; /* in the first row of a launch, and otherwise 0 */
  int64_t task, start, end;
} TraceRow;

static THREAD_LOCAL struct Trace {
  TraceRow *rows;
  size_t count, room, cores;
} trace;

/* While there are rows, this thread's launches run their tasks in turn, and each task leaves a row.
 * They have no more tasks than with that many cores. Returns how many rows were left since the last call. */
EXPORT size_t tvm_ep_trace_tasks(TraceRow *rows, size_t room, size_t cores) {
  size_t count = trace.count;
  trace = (struct Trace){rows, 0, room, cores};
  return count;
}

/* ---- Turns ---- */

/* The tasks of the next turn, or 0 after the last. */
static int64_t tasks_to_come(const Launch *launch) {
  const Call *call = launch->call;
  return !call ? 0 : launch->round == 0 ? call->tasks : at_least_one(call->later_tasks);
}

static void run_task(Launch *launch, int64_t task) {
  host_call(launch->queue->entry->task, (intptr_t)launch->call, task, (intptr_t)launch->tasks,
            launch->round);
}

static void start_call(Launch *launch, Call *call) {
  const Services *services = launch->queue->services;
  if (call && services->should_stop(services->run)) {
    launch->queue->outcome = STOPPED;
    call = NULL;
  }
  launch->call = call;
  launch->round = 0;
  if (call && call->timing) launch->call_started = nanoseconds();
  for (int64_t task = 0; call && call->pieces > 1 && task < call->tasks; task++)
    launch->tasks[task].pieces_taken = 0;
}

static void end_round(Launch *launch) {
  Call *call = launch->call;
  const Services *services = launch->queue->services;
  if (++launch->round < call->rounds && !services->should_stop(services->run)) return;
  if (call->timing) *call->timing += nanoseconds() - launch->call_started;
  if (launch->round < call->rounds) launch->queue->outcome = STOPPED;
  start_call(launch, launch->queue->outcome == STOPPED ? NULL : call->next);
}

/* A kernel with one task needs no turn. It runs where its inputs were last written. */
static void run_lone_tasks(Launch *launch) {
  while (tasks_to_come(launch) == 1) {
    run_task(launch, 0);
    end_round(launch);
  }
}

static void open_turn(Launch *launch, int64_t tasks) {
  uint64_t number = (atomic_load_explicit(&launch->turn, memory_order_relaxed) >> TASK_BITS) + 1;
  atomic_store_explicit(&launch->finished, 0, memory_order_relaxed);
  atomic_store_explicit(&launch->turn, number << TASK_BITS | tasks, memory_order_release);
}

static int64_t tasks_of(uint64_t turn) { return turn & ((1 << TASK_BITS) - 1); }

/* Runs a task unless somebody else has claimed it, as they have if the turn is over. */
static bool try_task(Launch *launch, uint64_t turn, int64_t task) {
  _Atomic(uint64_t) *claim = &launch->tasks[task].claimed_in;
  uint64_t earlier = atomic_load_explicit(claim, memory_order_relaxed);
  if (earlier >= turn || !atomic_compare_exchange_strong(claim, &earlier, turn)) return false;

  run_task(launch, task);
  if (atomic_fetch_add_explicit(&launch->finished, 1, memory_order_acq_rel) + 1 == tasks_of(turn)) {
    end_round(launch);
    run_lone_tasks(launch);
    open_turn(launch, launch->has_lost_a_worker ? 0 : tasks_to_come(launch));
  }
  return true;
}

static bool is_open(Launch *launch, uint64_t turn) {
  return atomic_load_explicit(&launch->turn, memory_order_relaxed) == turn;
}

/* Whether the turn has ended within that many spins. */
static bool spin(Launch *launch, uint64_t turn, int spins) {
  for (; spins > 0 && is_open(launch, turn); spins--) host_pause();
  return !is_open(launch, turn);
}

/* Whether the turn has ended before the wait grew too long. */
static bool wait_for_end(Launch *launch, uint64_t turn) {
  for (int64_t since = nanoseconds(); !spin(launch, turn, SPINS_BEFORE_HELPING);) {
    int64_t waited = nanoseconds() - since;
    if (waited > LONGEST_WAIT) return false;
    if (waited > LONGEST_SPIN) host_yield();
  }
  return true;
}

/* Each worker starts with the same part of every kernel, whose data its cache is likely to hold.
 * To look at another's task takes that line from its cache. So a worker first gives the others a
 * moment, unless it had to stand in for one in the turn before. */
static void work(void *argument, size_t worker) {
  Launch *launch = argument;
  int64_t workers = launch->workers;
  for (bool has_helped = false;;) {
    uint64_t turn = atomic_load_explicit(&launch->turn, memory_order_acquire);
    int64_t tasks = tasks_of(turn), span = tasks > workers ? tasks : workers;
    if (tasks == 0) return;
    int64_t first = worker * span / workers, end = (worker + 1) * span / workers;
    for (int64_t task = first; task < at_most(end, tasks); task++) try_task(launch, turn, task);
    if (spin(launch, turn, has_helped ? 0 : SPINS_BEFORE_HELPING)) continue;

    has_helped = false;
    for (int64_t i = 1; i <= tasks && is_open(launch, turn); i++)
      has_helped |= try_task(launch, turn, (first + tasks - i) % tasks);
    if (!wait_for_end(launch, turn)) {
      launch->has_lost_a_worker = true; /* so the rest of the queue gets a launch of its own */
      return;
    }
  }
}

static void trace_turns(Launch *launch, int64_t workers) {
  for (; launch->call; run_lone_tasks(launch)) {
    for (int64_t task = 0, start = nanoseconds(), end; task < tasks_to_come(launch); task++) {
      run_task(launch, task);
      end = nanoseconds();
      if (trace.count < trace.room) trace.rows[trace.count++] = (TraceRow){workers, task, start, end};
      start = end, workers = 0;
    }
    end_round(launch);
  }
}

/* ---- Launches ---- */

/* With n in place of n - 1 to share it, some work takes about `work / n^2` less time. */
static bool pays(double work, int64_t n, double cost) { return work >= cost * n * n; }

/* Leaves each call only as many tasks as pay. Returns the most that any has. */
static int64_t deal_tasks(Call *first) {
  double work_by_tasks[MOST_TASKS + 1] = {0};
  int64_t most = 1;
  for (Call *call = first; call; call = call->next) {
    if (trace.rows) call->tasks = at_most(call->tasks, trace.cores);
    while (call->tasks > 1 && !pays(call->work, call->tasks, COST_OF_A_TASK)) call->tasks--;
    work_by_tasks[call->tasks] += call->work;
    if (call->tasks > most) most = call->tasks;
  }
  /* The last worker helps only with the calls that have a task for it. */
  for (double work = 0; most > 1; most--) {
    work += work_by_tasks[most];
    if (work >= WORK_OF_A_LAUNCH && pays(work, most, COST_OF_A_WORKER)) break;
  }
  for (Call *call = first; call; call = call->next) {
    call->tasks = at_most(call->tasks, most);
    if (call->tasks > 1 && !trace.rows) /* in turn, the first task would take the others' pieces */
      call->pieces = at_least_one(at_most(call->work / WORK_OF_A_PIECE / call->tasks, MOST_PIECES));
  }
  return most;
}

void queue_add(Queue *queue, Call *call) {
  call->rounds = call->pieces = 1;
  call->next = NULL;
  *(queue->first ? &queue->last->next : &queue->first) = call;
  queue->last = call;
  if (queue->first->tasks == 1) queue_run(queue); /* there is nothing to gain by waiting */
}

void queue_run(Queue *queue) {
  Call *first = queue->first;
  queue->first = NULL;
  if (!first || queue->outcome != FINISHED) return;

  const Services *services = queue->services;
  int64_t tasks = first->tasks > 1 ? deal_tasks(first) : 1;
  Launch launch; /* most of it is tasks that nobody will touch */
  launch.queue = queue;
  launch.workers = at_most(tasks, services->cores);
  atomic_init(&launch.turn, 0);
  for (int64_t task = 0; task < tasks; task++) atomic_init(&launch.tasks[task].claimed_in, 0);

  start_call(&launch, first);
  run_lone_tasks(&launch);
  if (launch.call && trace.rows) trace_turns(&launch, tasks);
  while (launch.call && queue->outcome == FINISHED) {
    launch.has_lost_a_worker = false;
    open_turn(&launch, tasks_to_come(&launch));
    if (!services->run_workers(services->run, work, launch.workers, &launch))
      queue->outcome = NOT_LAUNCHED;
  }
}
