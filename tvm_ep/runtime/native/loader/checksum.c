/* XXH64, with a seed of 0. */
#include <string.h>

#include "loader/loader.h"

enum { STRETCH = 8 << 20 }; /* bytes, and a multiple of any page's size */

static const uint64_t P1 = 0x9E3779B185EBCA87, P2 = 0xC2B2AE3D27D4EB4F, P3 = 0x165667B19E3779F9,
                      P4 = 0x85EBCA77C2B2AE63, P5 = 0x27D4EB2F165667C5;

static uint64_t load(const char *data, size_t size) {
  uint64_t value = 0;
  memcpy(&value, data, size);
  return value;
}

static uint64_t rotate(uint64_t value, int bits) { return value << bits | value >> (64 - bits); }
static uint64_t mix(uint64_t lane, uint64_t word) { return rotate(lane + word * P2, 31) * P1; }

/* A large blob is often a table of which few rows are used, so its pages are let go once read. */
uint64_t checksum(Bytes bytes, bool is_mapped) {
  const char *at = bytes.data, *end = at + bytes.size;
  uint64_t hash = P5;
  if (bytes.size >= 32) {
    uint64_t a = P1 + P2, b = P2, c = 0, d = 0 - P1;
    for (; end - at >= 32; at += 32) {
      a = mix(a, load(at, 8)), b = mix(b, load(at + 8, 8));
      c = mix(c, load(at + 16, 8)), d = mix(d, load(at + 24, 8));
      if ((uintptr_t)at % STRETCH == 0 && is_mapped && at - bytes.data >= STRETCH)
        tvm_ep_drop_file_pages(at - STRETCH, STRETCH);
    }
    hash = rotate(a, 1) + rotate(b, 7) + rotate(c, 12) + rotate(d, 18);
    uint64_t lanes[] = {a, b, c, d};
    for (size_t i = 0; i < COUNT(lanes); i++) hash = (hash ^ mix(0, lanes[i])) * P1 + P4;
  }
  hash += bytes.size;
  for (; end - at >= 8; at += 8) hash = rotate(hash ^ mix(0, load(at, 8)), 27) * P1 + P4;
  for (; end - at >= 4; at += 4) hash = rotate(hash ^ load(at, 4) * P1, 23) * P2 + P3;
  for (; at < end; at++) hash = rotate(hash ^ load(at, 1) * P5, 11) * P1;
  hash = (hash ^ hash >> 33) * P2;
  hash = (hash ^ hash >> 29) * P3;
  return hash ^ hash >> 32;
}
