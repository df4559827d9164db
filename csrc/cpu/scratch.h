#pragma once

#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <memory>
#include <vector>

namespace onnxrnn::cpu {

// The most that a calling thread keeps between calls.
inline constexpr size_t kMaxKeptScratch = size_t{64} << 20;

struct Slab;

// Working memory that its owner keeps from call to call. It grows to what the calls have needed and
// no further, and from then on they allocate nothing. One thread uses it at a time.
class Workspace {
 public:
  explicit Workspace(size_t most_kept = SIZE_MAX) : most_kept_(most_kept) {}

  size_t kept_bytes() const { return size_; }

 private:
  friend class Scratch;
  struct Release {
    void operator()(std::byte* bytes) const;
  };
  using Block = std::unique_ptr<std::byte, Release>;

  static Block allocate(size_t bytes);
  void grow();
  void* take(size_t bytes);

  size_t most_kept_;
  Block block_;
  size_t size_ = 0;
  size_t used_ = 0;
  size_t most_used_ = 0;
  std::vector<Block> extras_;  // for what did not fit
};

// One call's uninitialised working memory. Its pages, never its contents, serve the thread's next
// call, because a fresh page costs a fault. One that is made while another lives, as by a signal
// handler, starts with no pages.
class Scratch {
 public:
  // With a workspace, the memory comes from there instead.
  explicit Scratch(Workspace* workspace = nullptr);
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
  Workspace* workspace_;
  size_t used_before_ = 0;
  size_t extras_before_ = 0;
};

// For a large allocation that is about to be filled: a fault for each small page can cost more than
// the filling. A smaller one is left alone, as malloc will reuse its pages for others.
void prefer_huge_pages(void* data, size_t bytes);

}  // namespace onnxrnn::cpu
