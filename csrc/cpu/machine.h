#pragma once

// What a call runs on. The host provides it, so that this folder needs no threads of its own.

#include <functional>

#include "core/interruption.h"
#include "cpu/kernels/kernels.h"

namespace onnxrnn::cpu {

class Workspace;

struct Machine {
  const KernelSet* kernels;
  int threads;
  // Calls work(0) to work(count - 1), each once, on as many or as few threads as it likes.
  void (*run)(int count, const std::function<void(int)>& work);
  InterruptCheck check = nullptr;
  Workspace* workspace = nullptr;  // in place of the calling thread's pages
};

}  // namespace onnxrnn::cpu
