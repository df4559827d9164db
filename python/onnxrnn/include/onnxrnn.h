/* Runs a model that onnxrnn.fuse has saved, without torch or Python. */

#ifndef ONNXRNN_H
#define ONNXRNN_H

/* NOLINTBEGIN: this is C */
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define ONNXRNN_API __attribute__((visibility("default")))

/* A handle serves one thread at a time. */
typedef struct onnxrnn_model onnxrnn_model;

typedef enum onnxrnn_type {
  ONNXRNN_FLOAT32,
  ONNXRNN_FLOAT64,
  ONNXRNN_BOOL, /* one byte, 0 or 1 */
  ONNXRNN_UINT8,
  ONNXRNN_INT8,
  ONNXRNN_INT16,
  ONNXRNN_INT32,
  ONNXRNN_INT64
} onnxrnn_type;

/* An input or an output, as one stream has it. It lasts as long as its handle. */
typedef struct onnxrnn_port {
  const char* name;
  onnxrnn_type type;
  int rank;
  const int64_t* sizes;
  size_t bytes;
} onnxrnn_port;

/* Verifies and copies a file's bytes, and takes all the memory that up to `max_streams` need.
   Returns NULL on failure. */
ONNXRNN_API onnxrnn_model* onnxrnn_open(const void* bytes, size_t size, int64_t max_streams);

/* Another handle on the same weights, for another thread. Any thread may ask, also while `model`
   is running, and the two may be closed in any order. Returns NULL on failure. */
ONNXRNN_API onnxrnn_model* onnxrnn_share(const onnxrnn_model* model, int64_t max_streams);

/* Runs one call for each stream. It allocates nothing and takes no lock.

   There is a buffer for each port, in order. Each is contiguous, with the streams as a leading
   axis. An output may be an input's buffer too, as suits a state. Returns 0 on success. After a
   failure the outputs' values are unspecified. */
ONNXRNN_API int onnxrnn_run(onnxrnn_model* model, const void* const* inputs, void* const* outputs,
                            int64_t streams);

/* `model` may be NULL. */
ONNXRNN_API void onnxrnn_close(onnxrnn_model* model);

/* Why this thread's last failed call failed. */
ONNXRNN_API const char* onnxrnn_error(void);

ONNXRNN_API size_t onnxrnn_input_count(const onnxrnn_model* model);
ONNXRNN_API size_t onnxrnn_output_count(const onnxrnn_model* model);
/* These return NULL if there is no such port. */
ONNXRNN_API const onnxrnn_port* onnxrnn_input(const onnxrnn_model* model, size_t index);
ONNXRNN_API const onnxrnn_port* onnxrnn_output(const onnxrnn_model* model, size_t index);

/* Makes a model that samples repeat its numbers. Otherwise each handle draws its own. */
ONNXRNN_API void onnxrnn_seed(onnxrnn_model* model, uint64_t seed);

#ifdef __cplusplus
}
#endif
/* NOLINTEND */

#endif
