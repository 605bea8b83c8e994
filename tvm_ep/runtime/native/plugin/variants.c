/* A fused node's variants and runners: making, evicting and freeing them. Runs go on meanwhile,
 * and take no lock. */
#include <limits.h>
#include <stdlib.h>
#include <string.h>

#include "plugin/plugin.h"

enum { BEING_REPLACED = INT_MIN / 2 };

/* ---- Runners ---- */

static void free_runner(Runner *runner) {
  free(runner->arguments);
  free(runner->table);
  free(runner);
}

static Runner *new_runner(const Entry *entry, int tasks) {
  size_t ports = entry->input_count + entry->output_count;
  Runner *runner = calloc(1, sizeof *runner + ports * sizeof *runner->spans);
  if (!runner) return NULL;
  runner->busy = true;
  runner->table = calloc(entry->table_size, sizeof *runner->table);
  runner->arguments = calloc(FIRST_INPUT + ports + entry->weight_count, sizeof(Argument));
  if (!runner->table || !runner->arguments) return free_runner(runner), NULL;

  runner->table[TASKS] = tasks;
  runner->arguments[TABLE].data = runner->table;
  for (size_t i = 0; i < entry->weight_count; i++)
    runner->arguments[FIRST_INPUT + entry->input_count + i].data = (void *)entry->weights[i];
  return runner;
}

OrtStatus *variant_acquire_runner(Node *node, Variant *variant, OrtKernelContext *context,
                                  Runner **acquired) {
  for (*acquired = variant->runners; *acquired; *acquired = (*acquired)->next)
    if (!atomic_exchange(&(*acquired)->busy, true)) return NULL;

  Runner *runner = new_runner(variant->entry, node->provider->tasks);
  if (!runner) return out_of_memory(variant->entry->table_size * sizeof *runner->table);
  if (variant->needs_python) {
    Argument *weights = runner->arguments + FIRST_INPUT + node->input_count;
    OrtStatus *status = CALL_PYTHON(node->provider, EQUIP_RUNNER, node->number, variant->number,
                                    (intptr_t)context, (intptr_t)weights, (intptr_t)&runner->vm);
    if (status) return free_runner(runner), status;
  }
  while (!atomic_compare_exchange_weak(&variant->runners, &runner->next, runner)) continue;
  *acquired = runner;
  return NULL;
}

/* ---- Variants ---- */

void variant_empty(Variant *variant) {
  for (Runner *runner = variant->runners, *next; runner; runner = next) {
    next = runner->next;
    free_runner(runner);
  }
  variant->runners = NULL;
  variant->latest = NULL;
  entry_free(variant->entry);
}

/* The idle variant that ran longest ago, closed to runs. The first is general, so it stays. */
static Variant *close_oldest(Node *node) {
  for (;;) {
    Variant *oldest = NULL;
    for (Variant *each = node->variants + 1; each < node->variants + MOST_VARIANTS; each++)
      if (each->users == 0 && (!oldest || each->last_run < oldest->last_run)) oldest = each;
    if (!oldest || atomic_compare_exchange_strong(&oldest->users, &(int){0}, BEING_REPLACED))
      return oldest;
  }
}

bool variant_add(Node *node, Entry *entry, bool needs_python, int64_t *evicted) {
  bool evicts = node->added >= MOST_VARIANTS;
  bool fits = entry->input_count == node->input_count && entry->output_count == node->output_count;
  Variant *variant = !fits ? NULL : evicts ? close_oldest(node) : node->variants + node->added;
  if (!variant) return entry_free(entry), false;

  if (evicts) *evicted = variant->number;
  variant_empty(variant);
  variant->number = node->added;
  variant->entry = entry;
  variant->needs_python = needs_python;
  variant->last_run = node->runs;
  if (evicts) variant->users -= BEING_REPLACED;
  node->added++;
  return true;
}

/* The description, the image and the weights must outlive the variant. Late weights are NULL. */
EXPORT bool tvm_ep_add_variant(Node *node, const char *description, size_t size, const Image *image,
                               void **weights, bool needs_python, int64_t *evicted) {
  Entry *entry = entry_read((Bytes){description, size}, image);
  if (!entry) return false;
  if (weights) memcpy(entry->weights, weights, entry->weight_count * sizeof *weights);
  return variant_add(node, entry, needs_python, evicted);
}

EXPORT int64_t tvm_ep_variants_added(Node *node) { return node->added; }

/* The arguments of the latest run, and the number of its variant. NULL before any run. */
EXPORT Argument *tvm_ep_latest_run(Node *node, int64_t *number) {
  Variant *newest = NULL;
  for (Variant *each = node->variants; each < node->variants + MOST_VARIANTS; each++)
    if (each->latest && (!newest || each->last_run > newest->last_run)) newest = each;
  if (!newest) return NULL;
  *number = newest->number;
  return atomic_load(&newest->latest)->arguments;
}
