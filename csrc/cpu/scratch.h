#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <vector>

namespace onnxrnn::cpu {

// The most that a calling thread keeps between calls.
inline constexpr size_t kMaxKeptScratch = size_t{64} << 20;

struct Slab;

// One call's uninitialised working memory. Its pages, never its contents, serve the thread's next
// call, because a fresh page costs a fault. One that is made while another lives, as by a signal
// handler, starts with no pages.
class Scratch {
 public:
  Scratch();
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  // An array whose size is the product of `extents`, on a cache line. Throws std::bad_alloc.
  template <class Item>
  Item* take(std::initializer_list<int64_t> extents) {
    return static_cast<Item*>(take_bytes(sizeof(Item), extents));
  }

  static size_t kept_bytes();

 private:
  void* take_bytes(size_t bytes, std::initializer_list<int64_t> extents);

  std::vector<Slab> slabs_;
};

// For a large allocation that is about to be filled: a fault for each small page can cost more than
// the filling. A smaller one is left alone, as malloc will reuse its pages for others.
void prefer_huge_pages(void* data, size_t bytes);

}  // namespace onnxrnn::cpu
