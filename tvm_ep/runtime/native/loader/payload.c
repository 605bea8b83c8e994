/* The archives of the process's context models. Each is in memory once, and is checked once. */
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#include "loader/loader.h"

struct Payload {
  Payload *next;
  size_t users;
  Bytes bytes;
  bool is_mapped; /* from `file`; otherwise it is in allocated pages */
  MappedFile file;
  uint64_t written;        /* the file's time, when it was last found intact */
  _Atomic(uint64_t) stamp; /* of the file's whole state then */
  Archive archive;
};

static Payload *payloads;

static uint64_t stamp_of(FileState state) {
  uint64_t fields[] = {state.size, state.written, state.changed, state.has_lost_pages};
  return checksum((Bytes){(const char *)fields, sizeof fields}, false);
}

static void drop(Payload *payload) {
  archive_close(&payload->archive);
  if (payload->is_mapped)
    tvm_ep_unmap_file(&payload->file);
  else
    tvm_ep_free_pages((char *)payload->bytes.data, payload->bytes.size + 1);
  free(payload);
}

static bool are_same(const Payload *known, const Payload *fresh) {
  if (known->is_mapped != fresh->is_mapped || known->bytes.size != fresh->bytes.size) return false;
  if (!known->is_mapped) return !memcmp(known->bytes.data, fresh->bytes.data, fresh->bytes.size);
  return !memcmp(known->file.identity, fresh->file.identity, sizeof fresh->file.identity) &&
         known->stamp == fresh->stamp && !host_file_state(&known->file).has_lost_pages;
}

static Payload *share(Payload *fresh, Problem *problem) {
  for (Payload *known = payloads; known; known = known->next) {
    if (!are_same(known, fresh)) continue;
    drop(fresh);
    known->users++;
    return known;
  }
  if (!archive_open(fresh->bytes, fresh->is_mapped, &fresh->archive, problem))
    return drop(fresh), NULL;
  fresh->next = payloads;
  fresh->users = 1;
  return payloads = fresh;
}

Payload *payload_map(const char *path, Problem *problem) {
  Payload *fresh = calloc(1, sizeof *fresh);
  if (!fresh) return complain(problem, "there is no memory for it"), NULL;
  if (!tvm_ep_map_file(path, true, &fresh->file, problem)) return free(fresh), NULL;
  FileState state = host_file_state(&fresh->file);
  fresh->bytes = fresh->file.bytes;
  fresh->is_mapped = true;
  fresh->written = state.written;
  fresh->stamp = stamp_of(state);
  return share(fresh, problem);
}

Payload *payload_adopt(char *pages, size_t size, Problem *problem) {
  Payload *fresh = calloc(1, sizeof *fresh);
  if (!fresh) {
    tvm_ep_free_pages(pages, size + 1);
    return complain(problem, "there is no memory for it"), NULL;
  }
  fresh->bytes = (Bytes){pages, size};
  return share(fresh, problem);
}

Archive *payload_archive(Payload *payload) { return &payload->archive; }

void payload_release(Payload *payload) {
  if (--payload->users > 0) return;
  Payload **link = &payloads;
  while (*link != payload) link = &(*link)->next;
  *link = payload->next;
  drop(payload);
}

/* A file's times also change when it is renamed over, touched or given another mode, so only its
 * content can tell. A write sets the time before it sets the bytes, so while one may be under way
 * the new state is not yet taken for good. */
static bool verify(Payload *payload) {
  FileState state = host_file_state(&payload->file);
  if (stamp_of(state) == payload->stamp) return true; /* another thread was here first */
  if (state.size != payload->bytes.size || !archive_is_intact(&payload->archive)) return false;
  if (host_file_state(&payload->file).has_lost_pages) return false;
  if (state.written == payload->written || state.is_settled) {
    payload->written = state.written;
    payload->stamp = stamp_of(state);
  }
  return true;
}

bool payload_is_intact(Payload *payload) {
  if (!payload->is_mapped || stamp_of(host_file_state(&payload->file)) == payload->stamp)
    return true;
  host_lock();
  bool is_intact = verify(payload);
  host_unlock();
  return is_intact;
}
