/* The archives of the process's context models. Each is in memory once, and is checked once. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "plugin.h"

struct Payload {
  Payload *next;
  size_t users;
  Bytes bytes;
  bool is_mapped;
  struct stat file;
  Archive archive;
};

static Payload *payloads;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

void payloads_lock(void) { pthread_mutex_lock(&lock); }
void payloads_unlock(void) { pthread_mutex_unlock(&lock); }

__attribute__((constructor)) static void hold_forks_off(void) {
  pthread_atfork(payloads_lock, payloads_unlock, payloads_unlock);
}

static void drop_memory(Payload *payload) {
  if (!payload->is_mapped)
    free((void *)payload->bytes.data);
  else if (payload->bytes.size > 0)
    munmap((void *)payload->bytes.data, payload->bytes.size);
}

static bool are_same(const Payload *a, const Payload *b) {
  if (a->is_mapped != b->is_mapped || a->bytes.size != b->bytes.size) return false;
  if (!a->is_mapped) return memcmp(a->bytes.data, b->bytes.data, a->bytes.size) == 0;
  return a->file.st_dev == b->file.st_dev && a->file.st_ino == b->file.st_ino &&
         memcmp(&a->file.st_ctim, &b->file.st_ctim, sizeof a->file.st_ctim) == 0;
}

static Payload *share(Payload fresh, Problem *problem) {
  for (Payload *known = payloads; known; known = known->next) {
    if (!are_same(known, &fresh)) continue;
    drop_memory(&fresh);
    known->users++;
    return known;
  }
  Payload *payload = malloc(sizeof *payload);
  if (payload && archive_open(fresh.bytes, &fresh.archive, problem)) {
    fresh.next = payloads;
    fresh.users = 1;
    fresh.archive.is_mapped = fresh.is_mapped;
    *payload = fresh;
    return payloads = payload;
  }
  if (!payload) complain(problem, "there is no memory for it");
  drop_memory(&fresh);
  free(payload);
  return NULL;
}

Payload *payload_map(const char *path, Problem *problem) {
  Payload fresh = {.bytes = {""}, .is_mapped = true};
  int file = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK); /* a pipe must not make us wait */
  bool is_open = file >= 0 && fstat(file, &fresh.file) == 0;
  if (is_open && (fresh.bytes.size = fresh.file.st_size) > 0)
    fresh.bytes.data = mmap(NULL, fresh.bytes.size, PROT_READ, MAP_PRIVATE, file, 0);
  int error = errno;
  if (file >= 0) close(file);
  if (is_open && fresh.bytes.data != MAP_FAILED) return share(fresh, problem);
  complain(problem, "%s",
           error == ENOENT ? "it is missing; it belongs beside the model" : strerror(error));
  return NULL;
}

Payload *payload_adopt(char *data, size_t size, Problem *problem) {
  return share((Payload){.bytes = {data, size}}, problem);
}

Archive *payload_archive(Payload *payload) { return &payload->archive; }

void payload_release(Payload *payload) {
  if (--payload->users > 0) return;
  Payload **link = &payloads;
  while (*link != payload) link = &(*link)->next;
  *link = payload->next;
  archive_close(&payload->archive);
  drop_memory(payload);
  free(payload);
}
