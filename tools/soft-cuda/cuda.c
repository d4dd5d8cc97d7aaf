/* A stand-in for libcuda with two GPUs. README.md says how it behaves. */
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "soft.h"

enum { GPUS = 2, MOST = 4096, MAX_DEPTH = 8 };

/* No process can map these addresses, so the host crashes if it touches one. */
static const Address FIRST_ADDRESS = 0xd0ull << 56;

typedef struct Range {
    Address start;
    size_t len;
    char *bytes;
    int gpu;
} Range;

typedef struct Stream Stream;

typedef struct Event {
    Stream *stream;
    size_t position;
    int gpu;
} Event;

/* A copy, or a wait for a point in another stream. */
typedef struct Work {
    char *to;
    const char *from;
    size_t len;
    Event after;
    bool fails;
} Work;

struct Stream {
    Work *work;
    size_t queued, done;
    int gpu;
};

static pthread_mutex_t mutex = PTHREAD_RECURSIVE_MUTEX_INITIALIZER_NP;
static Range allocations[MOST], pinned[MOST];
static Stream default_streams[GPUS] = {{.gpu = 0}, {.gpu = 1}};
static int contexts[GPUS] = {0, 1};
static long pinned_bytes, copies_in_flight, most_bytes_in_flight, bytes_in_flight;
static _Thread_local int *stack[MAX_DEPTH], depth;
static struct Tally {
    char function[64];
    long calls, fails_at;
} tallies[64];

static void unlock(int *unused) {
    (void)unused;
    pthread_mutex_unlock(&mutex);
}

#define LOCK __attribute__((cleanup(unlock))) int locked = pthread_mutex_lock(&mutex)
#define CALL LOCK; if (soft_cuda_is_failing(__func__)) return ILLEGAL_ADDRESS
#define CALL_IN_CONTEXT CALL; if (!depth) return INVALID_CONTEXT
#define GPU (*stack[depth - 1])

static struct Tally *tally(const char *function) {
    struct Tally *found = tallies;
    while (found->function[0] && strcmp(found->function, function)) found++;
    if (!found->function[0]) snprintf(found->function, sizeof found->function, "%s", function);
    return found;
}

bool soft_cuda_is_failing(const char *function) {
    LOCK;
    struct Tally *found = tally(function);
    return ++found->calls == found->fails_at;
}

void soft_cuda_fail(const char *function, long nth) {
    LOCK;
    tally(function)->fails_at = nth ? tally(function)->calls + nth : 0;
}

long soft_cuda_count(const char *what) {
    LOCK;
    if (!strcmp(what, "pinned bytes")) return pinned_bytes;
    if (!strcmp(what, "copies in flight")) return copies_in_flight;
    if (!strcmp(what, "contexts pushed")) return depth;
    if (strcmp(what, "most bytes in flight")) return tally(what)->calls;
    long most = most_bytes_in_flight;
    most_bytes_in_flight = 0;
    return most;
}

static Range *find(Range *ranges, Address start, size_t len) {
    for (Range *range = ranges; range < ranges + MOST; range++)
        if (range->len && start >= range->start && start + len <= range->start + range->len)
            return range;
    return NULL;
}

static Range *unused(Range *ranges) {
    while (ranges->len) ranges++;
    return ranges;
}

char *soft_cuda_bytes(Address address, size_t len) {
    LOCK;
    Range *range = find(allocations, address, len);
    return range && depth && range->gpu == GPU ? range->bytes + (address - range->start) : NULL;
}

static void enqueue(Stream *stream, Work work) {
    stream->work = realloc(stream->work, (stream->queued + 1) * sizeof work);
    stream->work[stream->queued++] = work;
}

static int run(Stream *stream, size_t position) {
    int result = SUCCESS;
    while (stream && stream->done < position) {
        Work work = stream->work[stream->done++];
        if (work.fails || run(work.after.stream, work.after.position)) result = ILLEGAL_ADDRESS;
        else if (work.len) memcpy(work.to, work.from, work.len);
        copies_in_flight -= work.len > 0;
        bytes_in_flight -= work.len;
    }
    return result;
}

/* The handle 2 is each thread's own default stream. It is never freed, since events refer to it. */
static Stream *resolve(Stream *stream) {
    static _Thread_local Stream *own[GPUS];
    if (stream != (Stream *)2) return stream ? stream : &default_streams[GPU];
    if (!own[GPU]) (own[GPU] = calloc(1, sizeof(Stream)))->gpu = GPU;
    return own[GPU];
}

static int copy(char *to, const char *from, const void *host, size_t len, Stream *stream) {
    if (!to || !from || !find(pinned, (Address)host, len)) return INVALID_VALUE;
    if (resolve(stream)->gpu != GPU) return INVALID_HANDLE;
    enqueue(resolve(stream), (Work){to, from, len, .fails = soft_cuda_is_failing("copy")});
    copies_in_flight++;
    if ((bytes_in_flight += len) > most_bytes_in_flight) most_bytes_in_flight = bytes_in_flight;
    return SUCCESS;
}

int cuInit(unsigned flags) { CALL; return flags ? INVALID_VALUE : SUCCESS; }
int cuDeviceGet(int *device, int ordinal) { CALL; *device = ordinal; return SUCCESS; }
int cuDevicePrimaryCtxRetain(int **context, int gpu) { CALL; *context = &contexts[gpu]; return SUCCESS; }
int cuCtxPushCurrent_v2(int *context) { CALL; stack[depth++] = context; return SUCCESS; }
int cuCtxPopCurrent_v2(int **context) { CALL_IN_CONTEXT; *context = stack[--depth]; return SUCCESS; }

int cuGetErrorString(int error, const char **text) {
    *text = error == ILLEGAL_ADDRESS ? "an injected fault" : NULL;
    return *text ? SUCCESS : INVALID_VALUE;
}

int cuMemAlloc_v2(Address *address, size_t len) {
    CALL_IN_CONTEXT;
    Range *range = unused(allocations);
    *address = FIRST_ADDRESS + ((Address)(range - allocations) << 36);
    *range = (Range){*address, len, calloc(len, 1), GPU};
    return SUCCESS;
}

int cuMemFree_v2(Address address) {
    CALL;
    Range *range = find(allocations, address, 1);
    if (!range) return INVALID_VALUE;
    free(range->bytes);
    range->len = 0;
    return SUCCESS;
}

int cuPointerGetAttributes(unsigned count, int *attributes, void **answers, Address address) {
    enum { MEMORY_TYPE = 2, DEVICE_ORDINAL = 9, ON_DEVICE = 2 };
    CALL;
    Range *range = find(allocations, address, 1);
    for (unsigned i = 0; i < count; i++) {
        if (attributes[i] == MEMORY_TYPE) *(unsigned *)answers[i] = range ? ON_DEVICE : 0;
        else if (attributes[i] == DEVICE_ORDINAL) *(int *)answers[i] = range ? range->gpu : -2;
        else return INVALID_VALUE;
    }
    return SUCCESS;
}

int cuMemHostRegister_v2(void *start, size_t len, unsigned flags) {
    CALL_IN_CONTEXT;
    if (flags > 1) return INVALID_VALUE;
    *unused(pinned) = (Range){(Address)start, len, start, GPU};
    pinned_bytes += len;
    return SUCCESS;
}

int cuMemHostUnregister(void *start) {
    CALL_IN_CONTEXT;
    Range *range = find(pinned, (Address)start, 1);
    if (!range) return INVALID_VALUE;
    pinned_bytes -= range->len;
    range->len = 0;
    return SUCCESS;
}

int cuMemcpyHtoDAsync_v2(Address to, const void *from, size_t len, Stream *stream) {
    CALL_IN_CONTEXT;
    return copy(soft_cuda_bytes(to, len), from, from, len, stream);
}

int cuMemcpyDtoHAsync_v2(void *to, Address from, size_t len, Stream *stream) {
    CALL_IN_CONTEXT;
    return copy(to, soft_cuda_bytes(from, len), to, len, stream);
}

/* It waits for the default stream alone, as the real one does with non-blocking streams. */
int cuMemcpyDtoH_v2(void *to, Address from, size_t len) {
    CALL_IN_CONTEXT;
    if (!soft_cuda_bytes(from, len)) return INVALID_VALUE;
    run(resolve(NULL), resolve(NULL)->queued);
    memcpy(to, soft_cuda_bytes(from, len), len);
    return SUCCESS;
}

int cuStreamCreate(Stream **stream, unsigned flags) {
    CALL_IN_CONTEXT;
    *stream = calloc(1, sizeof **stream);
    (*stream)->gpu = GPU;
    return flags == 1 ? SUCCESS : INVALID_VALUE;
}

int cuStreamSynchronize(Stream *stream) {
    CALL_IN_CONTEXT;
    return run(resolve(stream), resolve(stream)->queued);
}

/* It is not freed, since other streams may still wait for it. */
int cuStreamDestroy_v2(Stream *stream) { CALL; return run(stream, stream->queued); }

int cuStreamWaitEvent(Stream *stream, Event *event, unsigned flags) {
    CALL_IN_CONTEXT;
    enqueue(resolve(stream), (Work){.after = *event});
    return flags ? INVALID_VALUE : SUCCESS;
}

int cuEventCreate(Event **event, unsigned flags) {
    CALL_IN_CONTEXT;
    *event = calloc(1, sizeof **event);
    (*event)->gpu = GPU;
    return flags <= 3 ? SUCCESS : INVALID_VALUE;
}

int cuEventRecord(Event *event, Stream *stream) {
    CALL_IN_CONTEXT;
    if (event->gpu != resolve(stream)->gpu) return INVALID_HANDLE;
    *event = (Event){resolve(stream), resolve(stream)->queued, event->gpu};
    return SUCCESS;
}

int cuEventSynchronize(Event *event) { CALL; return run(event->stream, event->position); }
int cuEventDestroy_v2(Event *event) { CALL; free(event); return SUCCESS; }
