/* How many tasks to launch when ORT does not say how many threads it has. In a container, more
 * than the CPU quota would only be throttled. */
#define _GNU_SOURCE
#include <limits.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "host/host.h"

/* A missing file leaves the numbers as they are. "max" reads as 0. */
static void scan(const char *folder, const char *name, long numbers[2]) {
  char path[PATH_MAX + 32], line[64];
  snprintf(path, sizeof path, "%s/%s", folder, name);
  FILE *file = fopen(path, "re");
  if (!file) return;
  if (fgets(line, sizeof line, file)) {
    char *rest;
    numbers[0] = strtol(line, &rest, 10);
    numbers[1] = strtol(rest, NULL, 10);
  }
  fclose(file);
}

static long within_quota(const char *folder, long cores) {
  long share[3] = {0}; /* the quota and its period */
  scan(folder, "cpu.max", share);
  scan(folder, "cpu.cfs_quota_us", share);
  scan(folder, "cpu.cfs_period_us", share + 1);
  if (share[0] <= 0 || share[1] <= 0) return cores;
  long allowed = (share[0] - 1) / share[1] + 1;
  return allowed < cores ? allowed : cores;
}

/* A line reads "0::/group" in version 2, and "4:cpu,cpuacct:/group" in version 1. */
static long within_group(const char *root, char *line, long cores) {
  strsep(&line, ":");
  char *controllers = strsep(&line, ":"), *group = strsep(&line, "\n"), folder[PATH_MAX];
  if (!group) return cores;
  bool is_version_2 = !*controllers, has_cpu = is_version_2;
  while (controllers) has_cpu |= strcmp(strsep(&controllers, ","), "cpu") == 0;

  /* Any ancestor may set a quota, and a container may see its own group as the root. */
  for (char *end = group + strlen(group); has_cpu && end; end = strrchr(group, '/')) {
    *end = '\0';
    snprintf(folder, sizeof folder, "%s/sys/fs/cgroup%s%s", root, is_version_2 ? "" : "/cpu",
             group);
    cores = within_quota(folder, cores);
  }
  return cores;
}

int host_allowed_cores(void) {
  cpu_set_t set;
  return sched_getaffinity(0, sizeof set, &set) == 0 ? CPU_COUNT(&set)
                                                     : sysconf(_SC_NPROCESSORS_ONLN);
}

int tvm_ep_usable_cores(const char *root) {
  long cores = host_allowed_cores();
  char text[PATH_MAX];
  snprintf(text, sizeof text, "%s/proc/self/cgroup", root);
  FILE *file = fopen(text, "re");
  while (file && fgets(text, sizeof text, file)) cores = within_group(root, text, cores);
  if (file) fclose(file);
  return cores > 1 ? cores : 1;
}
