#include "cpu/scratch.h"

#include <algorithm>
#include <memory>
#include <new>
#include <vector>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace onnxrnn::cpu {
namespace {

constexpr size_t kLine = 64;
constexpr size_t kHugePage = size_t{2} << 20;

// Under AddressSanitizer each array is an allocation of its exact size, so that overruns show.
#ifdef ONNXRNN_EXACT_SCRATCH
constexpr bool kPooled = false;
#else
constexpr bool kPooled = true;
#endif
// Slabs are whole huge pages, which spread packed weights evenly over the L2's sets.
constexpr size_t kSlabAlignment = kPooled ? kHugePage : kLine;

}  // namespace

struct Slab {
  struct Release {
    void operator()(std::byte* bytes) const {
      ::operator delete(bytes, std::align_val_t{kSlabAlignment});
    }
  };
  std::unique_ptr<std::byte, Release> bytes;
  size_t size;
  size_t used = 0;

  explicit Slab(size_t capacity)
      : bytes(static_cast<std::byte*>(::operator new(capacity, std::align_val_t{kSlabAlignment}))),
        size(capacity) {
    if (kPooled) prefer_huge_pages(bytes.get(), size);
  }
};

namespace {

std::vector<Slab>& thread_slabs() {
  thread_local std::vector<Slab> slabs;
  return slabs;
}

size_t total_size(const std::vector<Slab>& slabs) {
  size_t total = 0;
  for (const Slab& slab : slabs) total += slab.size;
  return total;
}

size_t round_up(size_t size, size_t multiple) {
  return (size + multiple - 1) / multiple * multiple;
}

}  // namespace

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef __linux__
  // It is only advice: a refusal is harmless.
  if (std::align(kHugePage, kHugePage, data, bytes) != nullptr) {
    madvise(data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
#endif
}

Scratch::Scratch() : slabs_(std::move(thread_slabs())) {}

Scratch::~Scratch() {
  if (!kPooled || total_size(slabs_) > kMaxKeptScratch) return;
  for (Slab& slab : slabs_) slab.used = 0;
  thread_slabs() = std::move(slabs_);
}

size_t Scratch::kept_bytes() {
  return total_size(thread_slabs());
}

void* Scratch::take_bytes(size_t bytes, std::initializer_list<int64_t> extents) {
  for (const int64_t extent : extents) {
    if (__builtin_mul_overflow(bytes, extent, &bytes) || bytes > SIZE_MAX / 4) {
      throw std::bad_alloc();
    }
  }
  if (!kPooled) return slabs_.emplace_back(bytes).bytes.get();

  bytes = round_up(std::max(bytes, size_t{1}), kLine);
  const auto roomy = std::ranges::find_if(
      slabs_, [&](const Slab& slab) { return slab.size - slab.used >= bytes; });
  Slab& slab =
      roomy != slabs_.end() ? *roomy : slabs_.emplace_back(round_up(bytes, kSlabAlignment));
  slab.used += bytes;
  return slab.bytes.get() + slab.used - bytes;
}

}  // namespace onnxrnn::cpu
