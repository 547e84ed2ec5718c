// Stands in for NVIDIA's driver, with the calls that tensorduct makes.
//
// A device address is a host address with DEVICE_BIT set, so reading it from the host crashes. Copies
// happen only when their stream is asked about, and not while a test holds that stream.

#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define DEVICE_BIT (1ULL << 55)
#define HOST(address) ((void *)((address) ^ DEVICE_BIT))
#define IN_CONTEXT if (depth == 0) return INVALID_CONTEXT

enum { OK = 0, OUT_OF_MEMORY = 2, NO_DEVICE = 100, INVALID_CONTEXT = 201, NOT_READY = 600, UNKNOWN = 999 };

struct copy { void *to; const void *from; size_t len; struct copy *next; };
struct stream { struct copy *first, *last; long given, done; int is_held; };
struct event { struct stream *stream; long given; };

static pthread_mutex_t mutex = PTHREAD_MUTEX_INITIALIZER;
static __thread int depth, capture_mode;

static int give(struct stream *stream, void *to, const void *from, size_t len) {
    IN_CONTEXT;
    struct copy *copy = malloc(sizeof *copy);
    *copy = (struct copy){to, from, len, NULL};
    pthread_mutex_lock(&mutex);
    *(stream->first ? &stream->last->next : &stream->first) = copy;
    stream->last = copy;
    stream->given++;
    pthread_mutex_unlock(&mutex);
    return OK;
}

void test_hold(struct stream *stream, int is_held) {
    pthread_mutex_lock(&mutex);
    stream->is_held = is_held;
    pthread_mutex_unlock(&mutex);
}

int cuInit(unsigned flags) { return getenv("TEST_NO_DEVICE") ? NO_DEVICE : getenv("TEST_BROKEN") ? UNKNOWN : OK; }
int cuGetErrorName(int error, const char **name) { *name = error == UNKNOWN ? "CUDA_ERROR_UNKNOWN" : "?"; return OK; }
int cuThreadExchangeStreamCaptureMode(int *mode) {
    int old = capture_mode;
    capture_mode = *mode;
    *mode = old;
    return OK;
}
int cuDeviceGetCount(int *count) { *count = 1; return OK; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return OK; }
int cuDevicePrimaryCtxRetain(void **context, int device) { *context = &mutex; return OK; }
int cuCtxPushCurrent_v2(void *context) { depth++; return context == &mutex ? OK : INVALID_CONTEXT; }
int cuCtxPopCurrent_v2(void **context) { IN_CONTEXT; depth--; *context = &mutex; return OK; }

int cuMemAlloc_v2(uint64_t *address, size_t len) {
    IN_CONTEXT;
    if (getenv("TEST_FULL")) return OUT_OF_MEMORY;
    *address = (uint64_t)memset(malloc(len), 0xAB, len) | DEVICE_BIT;
    return OK;
}
int cuMemFree_v2(uint64_t address) { IN_CONTEXT; free(HOST(address)); return OK; }
int cuMemHostAlloc(void **block, size_t len, unsigned flags) { IN_CONTEXT; *block = malloc(len); return OK; }
int cuMemsetD8Async(uint64_t address, unsigned char value, size_t len, struct stream *stream) {
    IN_CONTEXT;
    memset(HOST(address), value, len);
    return OK;
}
int cuMemcpyDtoHAsync_v2(void *to, uint64_t from, size_t len, struct stream *stream) {
    return give(stream, to, HOST(from), len);
}
int cuMemcpyHtoDAsync_v2(uint64_t to, const void *from, size_t len, struct stream *stream) {
    return give(stream, HOST(to), from, len);
}

// A stream is never freed, since its events outlive it.
int cuStreamCreate(struct stream **stream, unsigned flags) { IN_CONTEXT; *stream = calloc(1, sizeof **stream); return OK; }
int cuStreamDestroy_v2(struct stream *stream) { IN_CONTEXT; return OK; }
int cuStreamSynchronize(struct stream *stream) { IN_CONTEXT; return stream->first ? NOT_READY : OK; }

int cuEventCreate(struct event **event, unsigned flags) { IN_CONTEXT; *event = calloc(1, sizeof **event); return OK; }
int cuEventDestroy_v2(struct event *event) { IN_CONTEXT; free(event); return OK; }
int cuEventRecord(struct event *event, struct stream *stream) {
    IN_CONTEXT;
    pthread_mutex_lock(&mutex);
    *event = (struct event){stream, stream->given};
    pthread_mutex_unlock(&mutex);
    return OK;
}

// Each question that is answered with "not ready" lets one copy happen.
int cuEventQuery(struct event *event) {
    IN_CONTEXT;
    // As if another thread were always capturing a graph, which only the relaxed mode allows this in.
    if (capture_mode != 2) return UNKNOWN;
    pthread_mutex_lock(&mutex);
    struct stream *stream = event->stream;
    int is_ready = !stream->is_held && stream->done >= event->given;
    if (!is_ready && !stream->is_held) {
        struct copy *copy = stream->first;
        memcpy(copy->to, copy->from, copy->len);
        stream->first = copy->next;
        stream->done++;
        free(copy);
    }
    pthread_mutex_unlock(&mutex);
    return is_ready ? OK : NOT_READY;
}
