// Answers as RenderDoc does, and counts what would be undefined there.
#include <stdint.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

int has_device = 1, can_write = 1, has_api = 1;
int api_requests, starts, overlaps, capturing, frames_wanted, captures;
char folder[1024] = "/captures";

static uint32_t count(void) { return captures; }

static uint32_t get(uint32_t index, char* path, uint32_t* size, uint64_t* seconds) {
  char text[1100];
  snprintf(text, sizeof text, "%s/%u.rdc", folder, index);
  if (path) strcpy(path, text);
  if (size) *size = strlen(text) + 1;
  if (seconds) *seconds = 0;
  return 1;
}

static void start(void) {
  overlaps += capturing;
  starts++;
  usleep(20000);  // room for another thread
  capturing = has_device;
}

static uint32_t end(void) {
  capturing = 0;
  captures += can_write;
  return 1;
}

static uint32_t is_capturing(void) { return capturing; }
static void trigger(void) { frames_wanted = 1; }
static void trigger_frames(uint32_t frames) { frames_wanted = frames; }

void present(void) {
  if (capturing) end();
  if (frames_wanted > 0) frames_wanted--, start();
}

int RENDERDOC_GetAPI(int version, void** api) {
  static void* table[] = {[13] = count, get, trigger,       [19] = start,
                          is_capturing, end, trigger_frames};
  api_requests++;
  *api = table;
  return has_api && version == 10102;
}
