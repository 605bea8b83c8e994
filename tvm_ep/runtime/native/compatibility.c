/* Judging a context model by its compatibility information, before it is loaded. That reads
 * "tvm_ep;abi=2;executor=graph;x86_64,avx,avx2;aarch64,neon", with one field for each target. */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "plugin.h"

enum { NOT_APPLICABLE, OPTIMAL, PREFER_RECOMPILATION, UNSUPPORTED };

static bool next_is(char **fields, const char *expected) {
  return *fields && strcmp(strsep(fields, ";"), expected) == 0;
}

static bool can_run(char *target) {
  if (strcmp(strsep(&target, ","), ARCHITECTURE) != 0) return false;
  while (target)
    if (!tvm_ep_has_feature(strsep(&target, ","))) return false;
  return true;
}

static int judge(char *fields) {
  char abi[16];
  snprintf(abi, sizeof abi, "abi=%d", ABI);
  if (!next_is(&fields, "tvm_ep")) return NOT_APPLICABLE;
  if (next_is(&fields, abi) && (next_is(&fields, "executor=graph") || python_is_attached()))
    while (fields)
      if (can_run(strsep(&fields, ";"))) return OPTIMAL;
  /* ORT refuses an unsupported model, and with Python we can compile its stored graph. */
  return python_is_attached() ? PREFER_RECOMPILATION : UNSUPPORTED;
}

OrtStatus *validate_compatibility(OrtEpFactory *factory, void **hardware, size_t count,
                                  const char *info, int *verdict) {
  char *copy = strdup(info ? info : "");
  if (!copy) return out_of_memory(strlen(info));
  *verdict = judge(copy);
  free(copy);
  return NULL;
}
