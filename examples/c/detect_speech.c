// Streams a WAV file through Silero VAD, and prints each frame's time and probability of speech.
//
//   detect_speech vad.onnxrnn speech.wav
//
// docs/cpp.md shows how to write the model. The recording must be mono, in 16 bits, at 16 kHz.

#include <onnxrnn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { kRate = 16000, kFrame = 512, kContext = 64, kState = 2 * 128 };

static void stop(const char* subject, const char* problem) {
  (void)fprintf(stderr, "%s: %s\n", subject, problem);
  exit(1);
}

static FILE* open_file(const char* path) {
  FILE* file = fopen(path, "rb");
  if (file == NULL) {
    perror(path);
    exit(1);
  }
  return file;
}

static onnxrnn_model* open_model(const char* path) {
  FILE* file = open_file(path);
  const long size = fseek(file, 0, SEEK_END) == 0 ? ftell(file) : -1;
  void* bytes = size > 0 && fseek(file, 0, SEEK_SET) == 0 ? malloc(size) : NULL;
  if (bytes == NULL || fread(bytes, size, 1, file) != 1) stop(path, "cannot read it");
  (void)fclose(file);
  onnxrnn_model* model = onnxrnn_open(bytes, size, /*max_streams=*/1);
  free(bytes);
  if (model == NULL) stop(path, onnxrnn_error());
  return model;
}

static int holds_floats(const onnxrnn_port* port, size_t count) {
  return port->type == ONNXRNN_FLOAT32 && port->bytes == count * sizeof(float);
}

static int is_silero(const onnxrnn_model* model) {
  return onnxrnn_input_count(model) == 2 && onnxrnn_output_count(model) == 2 &&
         holds_floats(onnxrnn_input(model, 0), kContext + kFrame) &&
         holds_floats(onnxrnn_input(model, 1), kState) &&
         holds_floats(onnxrnn_output(model, 0), 1) &&
         holds_floats(onnxrnn_output(model, 1), kState);
}

// A WAV file is a list of named chunks. Leaves the file at its samples, and returns their number.
// Like the runtime, this needs a little-endian processor.
static size_t find_samples(FILE* file, const char* path) {
  char riff[12];
  if (fread(riff, sizeof riff, 1, file) != 1 || memcmp(riff, "RIFF", 4) != 0 ||
      memcmp(riff + 8, "WAVE", 4) != 0) {
    stop(path, "expected a WAV file");
  }
  struct {
    uint16_t encoding, channels;
    uint32_t rate, bytes_a_second;
    uint16_t bytes_a_frame, bits;
  } format = {0};
  struct {
    char name[4];
    uint32_t size;
  } chunk;
  while (fread(&chunk, sizeof chunk, 1, file) == 1) {
    if (memcmp(chunk.name, "data", 4) == 0) {
      if (format.channels != 1 || format.rate != kRate || format.bits != 16) {
        stop(path, "expected one channel of 16-bit samples at 16 kHz");
      }
      // A recorder that writes to a pipe may leave the size 0.
      return chunk.size == 0 ? SIZE_MAX : chunk.size / sizeof(int16_t);
    }
    const size_t read =
        memcmp(chunk.name, "fmt ", 4) == 0 ? fread(&format, 1, sizeof format, file) : 0;
    if (fseek(file, (long)chunk.size + chunk.size % 2 - (long)read, SEEK_CUR) != 0) break;
  }
  stop(path, "found no samples");
  return 0;
}

int main(int argc, char** argv) {
  if (argc != 3) stop("usage", "detect_speech MODEL.onnxrnn RECORDING.wav");
  onnxrnn_model* model = open_model(argv[1]);
  if (!is_silero(model)) stop(argv[1], "expected Silero VAD, fused for one frame at 16 kHz");
  FILE* wav = open_file(argv[2]);
  size_t left = find_samples(wav, argv[2]);

  float audio[kContext + kFrame] = {0};
  float state[kState] = {0};
  float probability = 0;
  const void* inputs[] = {audio, state};
  void* outputs[] = {&probability, state};  // the new state replaces the old one
  for (long frame = 0; left > 0; ++frame) {
    int16_t samples[kFrame] = {0};
    const size_t count = fread(samples, sizeof *samples, left < kFrame ? left : kFrame, wav);
    if (count == 0) break;
    left = count < kFrame ? 0 : left - count;
    for (int i = 0; i < kContext; ++i) audio[i] = audio[kFrame + i];
    for (int i = 0; i < kFrame; ++i) audio[kContext + i] = (float)samples[i] / 32768;

    if (onnxrnn_run(model, inputs, outputs, /*streams=*/1) != 0) stop(argv[1], onnxrnn_error());
    printf("%.3f %.6f\n", (double)frame * kFrame / kRate, probability);
  }
  (void)fclose(wav);
  onnxrnn_close(model);
  return 0;
}
