/* Runs a queue of made-up kernels through loader/launch.c, on a pool that behaves as its argument
 * says. Each task reads what all the tasks of the turn before wrote, with no atomics of its own, so
 * a sanitizer of threads sees any ordering that the launch fails to give. */
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "loader/loader.h"

enum { CALLS = 300, WORKERS = 8, ROUNDS = 3, LATER_TASKS = 2, SLOW_CALL = 100, LAST_CALL = 200 };

static const char *pool;
static Call calls[CALLS];
static int64_t written[2][MOST_TASKS], turns_before[CALLS + 1];
static atomic_int launches, mistakes, latest_call;

static bool is(const char *name) { return strcmp(pool, name) == 0; }
static bool has_rounds(int64_t number) { return number % 7 == 3; }

static int64_t tasks_in(int64_t number, int64_t round) {
  return round == 0 ? calls[number].tasks : LATER_TASKS;
}

static int task(Call *call, int64_t task, void *counters, int64_t round) {
  int64_t number = call->kernel, turn = turns_before[number] + round;
  if (has_rounds(number) && task + round == 0) call->rounds = ROUNDS, call->later_tasks = LATER_TASKS;
  int64_t earlier = round   ? tasks_in(number, round - 1)
                    : number ? tasks_in(number - 1, has_rounds(number - 1))
                             : 0;
  for (int64_t other = 0; other < earlier; other++) mistakes += written[turn % 2][other] != turn;
  mistakes += written[(turn + 1) % 2][task] == turn + 1; /* it has been run twice */
  written[(turn + 1) % 2][task] = turn + 1;
  atomic_store_explicit(&latest_call, number, memory_order_relaxed);
  if (is("slow") && number == SLOW_CALL) usleep(200000);
  return 0;
}

typedef struct {
  void (*work)(void *, size_t);
  void *argument;
  size_t number;
} Worker;

static void *start(void *argument) {
  Worker *worker = argument;
  if (is("late")) usleep(500 * worker->number);
  worker->work(worker->argument, worker->number);
  return NULL;
}

static bool run_workers(void *run, void (*work)(void *, size_t), size_t count, void *argument) {
  pthread_t threads[WORKERS];
  Worker workers[WORKERS];
  launches++;
  for (size_t i = 0; i < count; i++) {
    workers[i] = (Worker){work, argument, count - 1 - i};
    pthread_create(threads + i, NULL, start, workers + i);
    if (is("in turn")) pthread_join(threads[i], NULL);
  }
  for (size_t i = 0; i < count && !is("in turn"); i++) pthread_join(threads[i], NULL);
  return true;
}

static bool should_stop(void *run) {
  return is("stopped") && atomic_load_explicit(&latest_call, memory_order_relaxed) >= LAST_CALL;
}

int main(int count, char **arguments) {
  pool = arguments[1];
  Entry entry = {.task = task};
  Queue queue = {&entry, &(Services){NULL, run_workers, should_stop, WORKERS}, FINISHED};
  for (int64_t i = 0; i < CALLS; i++) {
    int64_t tasks = i % 5 == 4 && !has_rounds(i) ? 1 : LATER_TASKS + i * i % 19;
    calls[i] = (Call){.kernel = i, .tasks = tasks, .work = 1 << 24};
    turns_before[i + 1] = turns_before[i] + (has_rounds(i) ? ROUNDS : 1);
    queue_add(&queue, calls + i);
  }
  queue_run(&queue);
  printf("%d %d %d %d\n", mistakes, latest_call, queue.outcome == STOPPED, launches);
}
