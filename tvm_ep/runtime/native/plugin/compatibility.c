/* Judging a context model by its compatibility information, before it is loaded. That reads
 * "tvm_ep;abi=2;executor=graph;x86_64,avx,avx2;aarch64,neon", with one field for each target. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "plugin/plugin.h"

enum { NOT_APPLICABLE, OPTIMAL, PREFER_RECOMPILATION, UNSUPPORTED };

/* Cuts the first field off a list, which is NULL once its last field has been taken. */
static char *take(char **fields, char separator) {
  char *field = *fields, *end = strchr(field, separator);
  if (end) *end = '\0';
  *fields = end ? end + 1 : NULL;
  return field;
}

static bool next_is(char **fields, const char *expected) {
  return *fields && strcmp(take(fields, ';'), expected) == 0;
}

static bool can_run(char *target) {
  if (strcmp(take(&target, ','), tvm_ep_architecture()) != 0) return false;
  while (target)
    if (!tvm_ep_has_feature(take(&target, ','))) return false;
  return true;
}

static int judge(char *fields) {
  char abi[16];
  snprintf(abi, sizeof abi, "abi=%d", ABI);
  if (!next_is(&fields, "tvm_ep")) return NOT_APPLICABLE;
  if (next_is(&fields, abi) && (next_is(&fields, "executor=graph") || python_is_attached()))
    while (fields)
      if (can_run(take(&fields, ';'))) return OPTIMAL;
  /* ORT refuses an unsupported model, and with Python we can compile its stored graph. */
  return python_is_attached() ? PREFER_RECOMPILATION : UNSUPPORTED;
}

OrtStatus *judge_compatibility(const char *info, int *verdict) {
  char *copy = malloc(strlen(info) + 1);
  if (!copy) return out_of_memory(strlen(info));
  strcpy(copy, info);
  *verdict = judge(copy);
  free(copy);
  return NULL;
}
