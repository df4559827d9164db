// Prints how often opening a model, and then running it on 1 to 50 streams, allocates and locks.
// Its own definitions take the place of glibc's.

// NOLINTBEGIN(bugprone-reserved-identifier, bugprone-macro-parentheses, misc-use-internal-linkage)
#define _GNU_SOURCE
#include <dlfcn.h>
#include <onnxrnn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>

enum { kStreams = 50, kMostPorts = 16, kMostBytes = 1 << 25 };
static long allocations, locks;

#define COUNTED(counter, result, name, parameters, arguments)        \
  result name parameters {                                           \
    ++(counter);                                                     \
    return ((result(*) parameters)dlsym(RTLD_NEXT, #name))arguments; \
  }
COUNTED(allocations, void*, malloc, (size_t size), (size))
COUNTED(allocations, void*, realloc, (void* old, size_t size), (old, size))
COUNTED(allocations, void*, aligned_alloc, (size_t grain, size_t size), (grain, size))
COUNTED(allocations, int, posix_memalign, (void** p, size_t grain, size_t size), (p, grain, size))
COUNTED(allocations, void*, mmap, (void* a, size_t b, int c, int d, int e, long f),
        (a, b, c, d, e, f))
COUNTED(locks, int, pthread_mutex_lock, (pthread_mutex_t * lock), (lock))
COUNTED(locks, int, pthread_rwlock_rdlock, (pthread_rwlock_t * lock), (lock))
COUNTED(locks, int, pthread_rwlock_wrlock, (pthread_rwlock_t * lock), (lock))
COUNTED(locks, int, pthread_once, (pthread_once_t * once, void (*call)(void)), (once, call))
COUNTED(locks, int, __cxa_guard_acquire, (void* guard), (guard))
// NOLINTEND(bugprone-reserved-identifier, bugprone-macro-parentheses, misc-use-internal-linkage)

int main(int argc, char** argv) {
  static char bytes[kMostBytes];
  FILE* file = fopen(argv[argc - 1], "rb");
  onnxrnn_model* model = onnxrnn_open(bytes, fread(bytes, 1, sizeof bytes, file), kStreams);
  if (model == NULL) return 1;
  const void* inputs[kMostPorts];
  void* outputs[kMostPorts];
  for (size_t i = 0; i < onnxrnn_input_count(model); ++i) {
    const onnxrnn_port* port = onnxrnn_input(model, i);
    int32_t* values = calloc(kStreams, port->bytes);
    for (size_t k = 0; port->type == ONNXRNN_INT32 && k < kStreams * port->bytes / 4; ++k) {
      values[k] = 4;
    }
    inputs[i] = values;
  }
  for (size_t i = 0; i < onnxrnn_output_count(model); ++i) {
    outputs[i] = calloc(kStreams, onnxrnn_output(model, i)->bytes);
  }
  const long in_open = allocations;
  allocations = locks = 0;
  int failures = 0;
  for (int streams = 1; streams <= kStreams + 1; ++streams) {
    failures += onnxrnn_run(model, inputs, outputs, streams) != 0;
  }
  printf("%ld %ld %ld %d\n", in_open, allocations, locks, failures);
  return 0;
}
