#include "cpu/scratch.h"

#include <sys/mman.h>

#include <algorithm>
#include <memory>
#include <new>
#include <vector>

#include "cpu/range.h"

namespace onnxrnn::cpu {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;

// Under AddressSanitizer each array is an allocation of its exact size, so that overruns show.
#ifdef ONNXRNN_EXACT_SCRATCH
constexpr bool kPooled = false;
#else
constexpr bool kPooled = true;
#endif

void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef __linux__
  // It is only advice: a refusal is harmless.
  if (std::align(kHugePage, kHugePage, data, bytes) != nullptr) {
    madvise(data, bytes / kHugePage * kHugePage, MADV_HUGEPAGE);
  }
#endif
}

}  // namespace

// Pooled slabs are whole huge pages, which spread packed weights evenly over the L2's sets. Each is
// a mapping of its own: in malloc's heap, the advice would outlast it and apply to others' memory.
struct Slab {
  struct Release {
    size_t mapped;

    void operator()(void* bytes) const {
      kPooled ? static_cast<void>(munmap(bytes, mapped))
              : ::operator delete(bytes, std::align_val_t{kCacheLine});
    }
  };
  std::unique_ptr<void, Release> memory;
  void* start;
  size_t size;
  size_t used = 0;

  explicit Slab(size_t capacity) : memory(allocate(capacity)), start(memory.get()), size(capacity) {
    if (!kPooled) return;
    size_t mapped = memory.get_deleter().mapped;
    advise_huge_pages(std::align(kHugePage, size, start, mapped), size);
  }

  static std::unique_ptr<void, Release> allocate(size_t size) {
    if (!kPooled) return {::operator new(size, std::align_val_t{kCacheLine}), Release{}};
    const size_t mapped = size + kHugePage;  // with room to begin on a huge page
    void* const bytes =
        mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
    if (bytes == MAP_FAILED) throw std::bad_alloc();
    return {bytes, Release{mapped}};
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

}  // namespace

void prefer_huge_pages(void* data, size_t bytes) {
  // From this size on, glibc maps new memory for one allocation alone, and unmaps it afterwards.
  constexpr size_t kMappedAlone = size_t{32} << 20;
  if (bytes >= kMappedAlone) advise_huge_pages(data, bytes);
}

void Workspace::Release::operator()(std::byte* bytes) const {
  ::operator delete(bytes, std::align_val_t{kCacheLine});
}

Workspace::Block Workspace::allocate(size_t bytes) {
  return Block(static_cast<std::byte*>(::operator new(bytes, std::align_val_t{kCacheLine})));
}

void Workspace::grow() {
  if (!kPooled || used_ > 0 || most_used_ <= size_) return;
  block_ = allocate(most_used_);
  size_ = most_used_;
}

void* Workspace::take(size_t bytes) {
  const size_t start = used_;
  used_ += round_up(std::max<int64_t>(static_cast<int64_t>(bytes), 1), kCacheLine);
  if (used_ <= size_) return block_.get() + start;
  void* const extra = extras_.emplace_back(allocate(bytes)).get();
  if (used_ <= most_kept_) most_used_ = std::max(most_used_, used_);
  return extra;
}

Scratch::Scratch(Workspace* workspace) : workspace_(workspace) {
  if (workspace == nullptr) {
    slabs_ = std::move(thread_slabs());
    return;
  }
  workspace->grow();
  used_before_ = workspace->used_;
  extras_before_ = workspace->extras_.size();
}

Scratch::~Scratch() {
  if (workspace_ != nullptr) {
    workspace_->used_ = used_before_;
    while (workspace_->extras_.size() > extras_before_) workspace_->extras_.pop_back();
    return;
  }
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
  if (workspace_ != nullptr) return workspace_->take(bytes);
  if (!kPooled) return slabs_.emplace_back(bytes).start;

  bytes = round_up(std::max<int64_t>(static_cast<int64_t>(bytes), 1), kCacheLine);
  const auto roomy = std::ranges::find_if(
      slabs_, [&](const Slab& slab) { return slab.size - slab.used >= bytes; });
  Slab& slab = roomy != slabs_.end()
                   ? *roomy
                   : slabs_.emplace_back(round_up(static_cast<int64_t>(bytes), kHugePage));
  slab.used += bytes;
  return static_cast<std::byte*>(slab.start) + slab.used - bytes;
}

}  // namespace onnxrnn::cpu
