// A C program that uses all of NVTX's core, and knows nothing of gputrail.
#define _GNU_SOURCE
#include <nvtx3/nvToolsExt.h>
#include <pthread.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

#define EXPECT(value, expected) \
  if ((value) != (expected)) exit(__LINE__)

static nvtxRangeId_t request;

static nvtxEventAttributes_t event(const char* text) {
  nvtxEventAttributes_t attributes = {0};
  attributes.version = NVTX_VERSION;
  attributes.size = NVTX_EVENT_ATTRIB_STRUCT_SIZE;
  attributes.messageType = NVTX_MESSAGE_TYPE_ASCII;
  attributes.message.ascii = text;
  return attributes;
}

static void* work(void* first) {
  nvtxNameOsThreadA(first ? (uint32_t)gettid() : (uint32_t)pthread_self(), "worker");
  for (int i = 0; i < 10000; ++i) {
    nvtxRangePushA("item");
    nvtxMarkA("half");
    nvtxRangePop();
  }
  if (first) nvtxRangeEnd(request);
  return NULL;
}

static void use_a_domain(void) {
  nvtxDomainHandle_t domain = nvtxDomainCreateW(L"solver");
  nvtxDomainNameCategoryA(domain, 3, "physics");
  nvtxEventAttributes_t attributes = event(NULL);
  attributes.messageType = NVTX_MESSAGE_TYPE_REGISTERED;
  attributes.message.registered = nvtxDomainRegisterStringA(domain, "registered");
  attributes.category = 3;
  attributes.colorType = NVTX_COLOR_ARGB;
  attributes.color = 0xff102030;
  attributes.payloadType = NVTX_PAYLOAD_TYPE_INT32;
  attributes.payload.iValue = -5;

  // Each domain has a stack of its own, so these two may cross.
  EXPECT(nvtxDomainRangePushEx(domain, &attributes), 0);
  EXPECT(nvtxRangePushW(L"wide \u00e9\u20ac\U0001f600"), 1);
  EXPECT(nvtxDomainRangePop(domain), 0);
  EXPECT(nvtxDomainRangePop(domain) < 0, 1);
  nvtxMarkA("after the cross");
  EXPECT(nvtxRangePop(), 1);

  attributes = event("payload");
  attributes.category = 3;
  attributes.payloadType = NVTX_PAYLOAD_TYPE_DOUBLE;
  attributes.payload.dValue = 0.25;
  nvtxMarkEx(&attributes);
  nvtxDomainDestroy(domain);
}

int main(void) {
  EXPECT(nvtxRangePop() < 0, 1);
  request = nvtxRangeStartA("request");
  pthread_t threads[3];
  for (int i = 0; i < 3; ++i) pthread_create(&threads[i], NULL, work, i == 0 ? threads : NULL);
  for (int i = 0; i < 3; ++i) pthread_join(threads[i], NULL);

  EXPECT(nvtxRangePushA("main"), 0);
  use_a_domain();
  nvtxMarkA(NULL), nvtxMarkEx(NULL), nvtxMarkA("caf\xe9"), nvtxRangeEnd(0), nvtxRangeEnd(~0ULL);
  nvtxMarkA("aten::add, seq = 7, op_id = 12");
  for (int i = 0; i < 100; ++i) nvtxRangePushA("deep");
  for (int i = 100; i > 0; --i) EXPECT(nvtxRangePop(), i);

  if (fork() == 0) {
    nvtxRangePop();
    nvtxRangePushA("in the child"), nvtxRangePop();
    exit(0);
  }
  wait(NULL);
  nvtxRangePop();
  nvtxRangePushA("never popped");
}
