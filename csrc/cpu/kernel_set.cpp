// The table of all kernels and cells, compiled once for each instruction set. Nothing here runs
// before the table is chosen.

#include "cpu/cells/gru.h"
#include "cpu/cells/lstm.h"
#include "cpu/cells/rnn.h"
#include "cpu/cells/sru.h"
#include "cpu/cells/tiny.h"
#include "cpu/kernels/dot.h"
#include "cpu/kernels/kernels.h"
#include "cpu/kernels/multiply.h"
#include "cpu/kernels/pack.h"
#include "cpu/kernels/transfer.h"

namespace onnxrnn::cpu::ONNXRNN_ISA {
namespace {

template <class T>
constexpr decltype(Kernels<T>::multiply_stored) stored_products() noexcept {
  if constexpr (std::is_same_v<T, float>) {
    // In ElementType's order.
    return {multiply<Native<T>, kStoredWidth>, nullptr, multiply<Float16, kStoredWidth>,
            multiply<BFloat16, kStoredWidth>};
  } else {
    return {nullptr, multiply<Native<T>, kStoredWidth>};
  }
}

template <class T>
constexpr Kernels<T> kernels() noexcept {
  return {
      .lanes = kLanes<T>,
      .tile_vectors = kFullTileVectors,
      .multiply = multiply<Native<T>, kLanes<T>>,
      .multiply_stored = stored_products<T>(),
      .dot = dot<T>,
      .pack = pack<T>,
      .load = load_rows<T>,
      .store = store_rows<T>,
      .add = add_rows<T>,
      .add_column_sums = add_column_sums<T>,
      // In CellKind's order.
      .cells = {cell_kernels<RnnCell, T>(), cell_kernels<GruCell, T>(),
                cell_kernels<GruLinearBeforeResetCell, T>(), cell_kernels<LstmCell<false>, T>(),
                cell_kernels<LstmCell<true>, T>(), cell_kernels<SruCell, T>()},
  };
}

}  // namespace

#if defined(__x86_64__) && ONNXRNN_VECTOR_BYTES == 16
void multiply_by_f16c(const Product<float>& product) {
  multiply<Float16ByF16c, kStoredWidth>(product);
}
#endif

extern const WindowKernels kWindows;
extern const Int8Kernels kInt8;
extern const ArrayKernels kArrays;

extern constinit const KernelSet kKernels{
    ONNXRNN_ISA_NAME,
    kernels<float>(),
    kernels<double>(),
    {tiny_kernels<RnnCell>(), tiny_kernels<GruCell>(), tiny_kernels<GruLinearBeforeResetCell>(),
     tiny_kernels<LstmCell<false>>()},
    &kWindows,
    &kInt8,
    &kArrays};

}  // namespace onnxrnn::cpu::ONNXRNN_ISA
