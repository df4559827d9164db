#pragma once

// Moves rows between the caller's tensors and the drivers' buffers.

#include "cpu/kernels/elements.h"

namespace onnxrnn::cpu::ONNXRNN_ISA {

// Calls move(the caller's elements, the buffer's vector, columns left) for each vector.
template <class Stored, class T, class Move>
ONNXRNN_INLINE void for_each_vector(const Transfer<T> job, const Move& move) {
  for (int64_t r = 0; r < job.count; ++r) {
    const Row row = job.rows[r];
    const int64_t time = job.reverse ? row.length - 1 - job.step : job.step;
    auto* const line =
        static_cast<Stored*>(job.view.data) + time * job.view.time + row.index * job.view.row;
    T* vector = job.buffer + r * job.buffer_row;
    for (int64_t column = 0; column < job.columns; column += kLanes<T>) {
      move(line + column * job.view.column, vector, job.columns - column);
      vector += job.buffer_vector;
    }
  }
}

template <class T>
void load_rows(const Transfer<T>& job) {
  const int64_t stride = job.view.column;
  with_element<T>(job.view.type, [&]<class Element>(Element) {
    for_each_vector<typename Element::Stored>(job, [&](auto* elements, T* vector, int64_t count) {
      store(vector, read_some<Element>(elements, stride, count));
    });
  });
}

// Outputs are contiguous in their columns.
template <class T>
void store_rows(const Transfer<T>& job) {
  with_element<T>(job.view.type, [&]<class Element>(Element) {
    for_each_vector<typename Element::Stored>(job, [](auto* elements, T* vector, int64_t count) {
      write_some<Element>(elements, load(vector), count);
    });
  });
}

template <class T>
ONNXRNN_INLINE void add_some(T* target, Vec<T> value, int64_t count) {
  write_some<Native<T>>(target, read_some<Native<T>>(target, 1, count) + value, count);
}

template <class T>
void add_rows(const Transfer<T>& job) {
  for_each_vector<T>(
      job, [](T* elements, T* vector, int64_t count) { add_some(elements, load(vector), count); });
}

template <class T>
void add_column_sums(const T* source, int64_t stride, int64_t rows, int64_t columns, T* sums) {
  for (int64_t column = 0; column < columns; column += kLanes<T>) {
    Vec<T> sum{};
    for (int64_t r = 0; r < rows; ++r) sum += load(source + r * stride + column);
    add_some(sums + column, sum, columns - column);
  }
}

}  // namespace onnxrnn::cpu::ONNXRNN_ISA
