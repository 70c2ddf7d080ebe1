#include "runtime.h"

#include <algorithm>
#include <atomic>
#include <memory>
#include <new>
#include <stdexcept>
#include <vector>

namespace posttrain {
namespace {

ParallelFor parallel_for = nullptr;
ThreadCount thread_count = nullptr;

constexpr std::size_t kCacheLine = 64;
constexpr Index kMaxThreads = 256;

struct alignas(kCacheLine) Share {
    std::atomic<Index> next;
    Index end;
};

struct Job {
    void (*task)(Index, const void*);
    const void* context;
    Share* shares;
    Index threads;
};

// A thread streams through its own contiguous share, which keeps prefetching useful, then helps the others.
void work(std::int64_t thread, std::int64_t, void* argument) {
    const Job& job = *static_cast<Job*>(argument);
    for (Index turn = 0; turn < job.threads; ++turn) {
        Share& share = job.shares[(thread + turn) % job.threads];
        for (Index i; (i = share.next.fetch_add(1, std::memory_order_relaxed)) < share.end;) job.task(i, job.context);
    }
}

struct Release {
    void operator()(void* memory) const { ::operator delete(memory, std::align_val_t(kCacheLine)); }
};

struct Block {
    std::unique_ptr<void, Release> memory;
    std::size_t bytes = 0;
};

thread_local std::vector<Block> blocks;
thread_local std::size_t blocks_in_use = 0;

#ifdef __SANITIZE_ADDRESS__
constexpr bool kReuseScratch = false;  // a larger block left from before would hide an overrun
#else
constexpr bool kReuseScratch = true;
#endif

}  // namespace

void borrow_thread_pool(ParallelFor run, ThreadCount count) {
    parallel_for = run;
    thread_count = count;
}

void run_tasks(Index count, void (*task)(Index, const void*), const void* context) {
    std::uint32_t available = 1;
    if (thread_count && count > 1) thread_count(&available);
    const Index threads = std::min({Index(available), count, kMaxThreads});
    if (threads <= 1) {
        for (Index i = 0; i < count; ++i) task(i, context);
        return;
    }
    Share shares[kMaxThreads];
    for (Index thread = 0; thread < threads; ++thread) {
        shares[thread].next.store(count * thread / threads, std::memory_order_relaxed);
        shares[thread].end = count * (thread + 1) / threads;
    }
    Job job{task, context, shares, threads};
    if (parallel_for(0, threads, 1, work, &job) != 0)
        throw std::runtime_error("a kernel's thread failed, most likely for lack of memory");
}

void* push_scratch(std::size_t bytes) {
    if (blocks_in_use == blocks.size()) blocks.emplace_back();
    Block& block = blocks[blocks_in_use];
    if (block.bytes < bytes || !kReuseScratch) {
        block = {};
        block.memory.reset(::operator new(bytes, std::align_val_t(kCacheLine)));
        block.bytes = bytes;
    }
    ++blocks_in_use;
    return block.memory.get();
}

void pop_scratch() { --blocks_in_use; }

}  // namespace posttrain
