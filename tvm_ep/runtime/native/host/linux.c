/* Linux's memory, clock and lock, and its way to run generated code. */
#define _GNU_SOURCE
#include <errno.h>
#include <malloc.h>
#include <pthread.h>
#include <sched.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <time.h>
#include <unistd.h>

#include "host/host.h"

void host_pause(void) {
#ifdef __aarch64__
  __asm__ volatile("isb"); /* on most cores `yield` takes no time at all */
#else
  __builtin_ia32_pause();
#endif
}

void host_yield(void) { sched_yield(); }

void host_read_clock(int64_t now[2]) {
  struct timespec time;
  clock_gettime(CLOCK_MONOTONIC, &time);
  now[0] = time.tv_sec;
  now[1] = time.tv_nsec;
}

/* ---- Memory ---- */

char *tvm_ep_allocate_pages(size_t bytes) {
  char *pages = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  return pages == MAP_FAILED ? NULL : pages;
}

void tvm_ep_free_pages(char *pages, size_t bytes) { munmap(pages, bytes); }

void tvm_ep_prefer_huge_pages(char *start, size_t bytes) { madvise(start, bytes, MADV_HUGEPAGE); }

void tvm_ep_discard_pages(char *start, size_t bytes) {
  uintptr_t page = sysconf(_SC_PAGESIZE);
  uintptr_t first = ((uintptr_t)start + page - 1) / page * page;
  uintptr_t end = ((uintptr_t)start + bytes) / page * page;
  if (first < end) madvise((void *)first, end - first, MADV_DONTNEED);
}

void host_trim_heap(void) {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

/* ---- Generated code ---- */

static bool write_all(int file, const char *data, size_t bytes) {
  struct rlimit limit; /* past `ulimit -f`, a write would end the process */
  if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < bytes) return errno = EFBIG, false;
  for (size_t done = 0; done < bytes;) {
    ssize_t count = write(file, data + done, bytes - done);
    if (count < 0 && errno != EINTR) return false;
    if (count > 0) done += count;
  }
  return true;
}

/* Under MemoryDenyWriteExecute no memory becomes executable later, but a file may be mapped so
 * from the start. This one is in memory too. */
static bool map_as_file(char *pages, size_t bytes) {
  int file = memfd_create("tvm_ep code", MFD_CLOEXEC);
  if (file < 0) return false;
  int access = PROT_READ | PROT_EXEC, flags = MAP_PRIVATE | MAP_FIXED;
  bool is_mapped =
      write_all(file, pages, bytes) && mmap(pages, bytes, access, flags, file, 0) == pages;
  close(file);
  return is_mapped;
}

bool host_seal_code(char *pages, size_t bytes, Problem *problem) {
  if (mprotect(pages, bytes, PROT_READ | PROT_EXEC) != 0) {
    int error = errno;
    if (!map_as_file(pages, bytes))
      return complain(problem, "the system does not let this process make memory executable (%s), "
                               "as under MemoryDenyWriteExecute or SELinux", strerror(error));
  }
  __builtin___clear_cache(pages, pages + bytes);
  return true;
}

int host_call(const void *function, intptr_t a, intptr_t b, intptr_t c, intptr_t d) {
#ifdef __aarch64__
  /* Another core may have written the code, and Arm has each core that runs it synchronise. */
  __asm__ volatile("isb" ::: "memory");
#endif
  return ((int (*)(intptr_t, intptr_t, intptr_t, intptr_t))function)(a, b, c, d);
}

const size_t BRIDGE_BYTES = 0;

void *host_bridge(char *room, void *function, Signature signature) { return function; }

/* ---- The lock ---- */

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

void host_lock(void) { pthread_mutex_lock(&lock); }
void host_unlock(void) { pthread_mutex_unlock(&lock); }

__attribute__((constructor)) static void hold_forks_off(void) {
  pthread_atfork(host_lock, host_unlock, host_unlock);
}
