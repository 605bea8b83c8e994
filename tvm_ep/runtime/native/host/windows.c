/* Windows' memory, clock, cores and lock. */
#include <malloc.h>

#include "host/windows_api.h"

enum { PAGE = 4096 };

Problem last_error(void) {
  Problem problem = {"an unknown error"};
  wchar_t words[256];
  DWORD flags = FORMAT_MESSAGE_FROM_SYSTEM | FORMAT_MESSAGE_IGNORE_INSERTS;
  DWORD length = FormatMessageW(flags, NULL, GetLastError(), 0, words, COUNT(words), NULL);
  while (length > 0 && wcschr(L". \r\n", words[length - 1])) words[--length] = L'\0';
  if (length > 0)
    WideCharToMultiByte(CP_UTF8, 0, words, -1, problem.text, sizeof problem.text, NULL, NULL);
  return problem;
}

void host_pause(void) { YieldProcessor(); }
void host_yield(void) { SwitchToThread(); }

void host_read_clock(int64_t now[2]) {
  LARGE_INTEGER ticks, rate;
  QueryPerformanceCounter(&ticks);
  QueryPerformanceFrequency(&rate);
  now[0] = ticks.QuadPart / rate.QuadPart;
  now[1] = ticks.QuadPart % rate.QuadPart * 1000000000 / rate.QuadPart;
}

/* A container is a job, which may have a share of the machine, in parts of ten thousand. */
static int within_quota(int cores) {
  enum { CPU_RATE_CONTROL = 15, ENABLED = 1, HARD_CAP = 4, WHOLE = 10000 };
  struct {
    DWORD flags, share;
  } rate;
  if (!QueryInformationJobObject(NULL, CPU_RATE_CONTROL, &rate, sizeof rate, NULL)) return cores;
  if ((rate.flags & (ENABLED | HARD_CAP)) != (ENABLED | HARD_CAP)) return cores;
  int allowed = (rate.share * GetActiveProcessorCount(ALL_PROCESSOR_GROUPS) + WHOLE - 1) / WHOLE;
  return allowed < cores ? allowed : cores;
}

int host_allowed_cores(void) {
  int cores = GetActiveProcessorCount(ALL_PROCESSOR_GROUPS);
  DWORD_PTR ours, all;
  if (GetProcessAffinityMask(GetCurrentProcess(), &ours, &all) && ours != all)
    for (cores = 0; ours; ours >>= 1) cores += ours & 1;
  return cores;
}

int tvm_ep_usable_cores(const char *root) {
  int cores = within_quota(host_allowed_cores());
  return cores > 1 ? cores : 1;
}

/* ---- Memory ---- */

char *tvm_ep_allocate_pages(size_t bytes) {
  return VirtualAlloc(NULL, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
}

void tvm_ep_free_pages(char *pages, size_t bytes) { VirtualFree(pages, 0, MEM_RELEASE); }

/* Windows gives large pages only to a process with the privilege to lock memory. */
void tvm_ep_prefer_huge_pages(char *start, size_t bytes) {}

void tvm_ep_discard_pages(char *start, size_t bytes) {
  uintptr_t first = ((uintptr_t)start + PAGE - 1) / PAGE * PAGE;
  uintptr_t end = ((uintptr_t)start + bytes) / PAGE * PAGE;
  if (first >= end) return;
  VirtualAlloc((void *)first, end - first, MEM_RESET, PAGE_READWRITE);
  VirtualUnlock((void *)first, end - first); /* unlocked pages leave the working set */
}

void host_trim_heap(void) { _heapmin(); }

/* ---- The lock ---- */

static SRWLOCK lock = SRWLOCK_INIT;

void host_lock(void) { AcquireSRWLockExclusive(&lock); }
void host_unlock(void) { ReleaseSRWLockExclusive(&lock); }
