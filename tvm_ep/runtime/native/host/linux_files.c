/* Linux's paths and mapped files. Nothing keeps another program from writing to a file that we map,
 * so we can only notice that, and survive it. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <time.h>
#include <unistd.h>

#include "host/host.h"

enum { SETTLING_SECONDS = 2 };

/* ---- Surviving a file that is cut short ----
 * To read a mapping past its file's end raises SIGBUS. For a watched file our handler puts zeros in
 * the mapping's place, so that the reader goes on, and whoever asks later learns of it. */

/* The handler may walk the list at any time, so a watch is used again and never freed. */
typedef struct Watch {
  struct Watch *next;
  atomic_bool is_taken, has_lost_pages;
  _Atomic(uintptr_t) start, size; /* the start is set last, and is 0 while the watch is idle */
} Watch;

static _Atomic(Watch *) watches;
static struct sigaction earlier_handler;

static void pass_on(int number, siginfo_t *info, void *context) {
  bool was_sent = info->si_code <= 0;
  if (earlier_handler.sa_handler == SIG_IGN && was_sent) return;
  if (earlier_handler.sa_handler == SIG_DFL || earlier_handler.sa_handler == SIG_IGN) {
    signal(number, SIG_DFL);
    raise(number);
  } else if (earlier_handler.sa_flags & SA_SIGINFO) {
    earlier_handler.sa_sigaction(number, info, context);
  } else {
    earlier_handler.sa_handler(number);
  }
}

static void on_bus_error(int number, siginfo_t *info, void *context) {
  for (Watch *watch = watches; watch && info->si_code > 0; watch = watch->next) {
    uintptr_t start = watch->start, size = watch->size;
    if (!start || (uintptr_t)info->si_addr - start >= size) continue;
    watch->has_lost_pages = true;
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
    if (mmap((void *)start, size, PROT_READ, flags, -1, 0) != MAP_FAILED) return;
  }
  pass_on(number, info, context);
}

static void install_handler(void) {
  struct sigaction action = {.sa_sigaction = on_bus_error, .sa_flags = SA_SIGINFO | SA_ONSTACK};
  sigaction(SIGBUS, &action, &earlier_handler);
}

static Watch *start_watching(Bytes bytes) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, install_handler);
  Watch *watch = watches;
  while (watch && atomic_exchange(&watch->is_taken, true)) watch = watch->next;
  if (!watch) {
    if (!(watch = calloc(1, sizeof *watch))) return NULL;
    watch->is_taken = true;
    while (!atomic_compare_exchange_weak(&watches, &watch->next, watch)) continue;
  }
  watch->has_lost_pages = false;
  watch->size = bytes.size;
  watch->start = (uintptr_t)bytes.data;
  return watch;
}

/* ---- Mapping ---- */

static bool map_open_file(MappedFile *file, bool is_watched) {
  struct stat status;
  if (fstat(file->handle, &status) != 0) return false;
  file->identity[0] = status.st_dev;
  file->identity[1] = status.st_ino;
  if (status.st_size == 0) return true;
  char *data = mmap(NULL, status.st_size, PROT_READ, MAP_PRIVATE, file->handle, 0);
  if (data == MAP_FAILED) return false;
  file->bytes = (Bytes){data, status.st_size};
  return !is_watched || (file->watch = start_watching(file->bytes));
}

bool tvm_ep_map_file(const char *path, bool is_watched, MappedFile *file, Problem *problem) {
  int flags = O_RDONLY | O_CLOEXEC | O_NONBLOCK; /* a pipe must not make us wait */
  *file = (MappedFile){.bytes = {""}, .handle = open(path, flags)};
  if (file->handle < 0 || !map_open_file(file, is_watched)) {
    complain(problem, "%s", errno == ENOENT ? "it is missing" : strerror(errno));
    tvm_ep_unmap_file(file);
    return false;
  }
  if (!is_watched) {
    close(file->handle);
    file->handle = -1;
  }
  return true;
}

void tvm_ep_unmap_file(MappedFile *file) {
  if (file->watch) {
    file->watch->start = 0;
    file->watch->is_taken = false;
  }
  if (file->bytes.size > 0) munmap((void *)file->bytes.data, file->bytes.size);
  if (file->handle >= 0) close(file->handle);
}

void tvm_ep_drop_file_pages(const char *start, size_t bytes) {
  size_t before = (uintptr_t)start % sysconf(_SC_PAGESIZE);
  madvise((void *)(start - before), before + bytes, MADV_DONTNEED);
}

static uint64_t nanoseconds(struct timespec time) {
  return (uint64_t)time.tv_sec * 1000000000 + time.tv_nsec;
}

FileState host_file_state(const MappedFile *file) {
  FileState state = {file->bytes.size, .is_settled = true};
  struct stat status;
  if (fstat(file->handle, &status) == 0) {
    state = (FileState){status.st_size, nanoseconds(status.st_mtim), nanoseconds(status.st_ctim)};
    state.is_settled = llabs(time(NULL) - status.st_ctim.tv_sec) >= SETTLING_SECONDS;
  }
  state.has_lost_pages = file->watch && file->watch->has_lost_pages;
  return state;
}

/* ---- Paths ---- */

size_t host_folder_length(const char *path) {
  const char *slash = strrchr(path, '/');
  return slash ? slash + 1 - path : 0;
}

bool host_leaves_folder(const char *name) {
  for (const char *part = name; *part; part += strspn(part, "/")) {
    size_t length = strcspn(part, "/");
    if (length == 2 && part[0] == '.' && part[1] == '.') return true;
    part += length;
  }
  return !*name || *name == '/';
}

char *host_path_as_text(const HostChar *path) { return strdup(path); }
