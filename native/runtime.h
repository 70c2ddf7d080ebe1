// Threads and scratch memory. The code is in runtime.cpp, built for the baseline processor, so that the
// linker can never pick a copy of a shared inline function that uses instructions this machine lacks.
#pragma once

#include "api.h"

namespace posttrain {

// The signatures of torch_parallel_for and torch_get_num_threads. A second pool would fight torch's.
using ParallelFor = std::int32_t (*)(std::int64_t, std::int64_t, std::int64_t,
                                     void (*)(std::int64_t, std::int64_t, void*), void*);
using ThreadCount = std::int32_t (*)(std::uint32_t*);
void borrow_thread_pool(ParallelFor, ThreadCount);

void run_tasks(Index count, void (*task)(Index, const void*), const void* context);

// Scratch memory is a per-thread stack of reused blocks, so a decode step allocates nothing.
void* push_scratch(std::size_t bytes);
void pop_scratch();

namespace {

// Runs task(0) to task(count - 1). No result may depend on which thread runs which.
template <class Task>
void in_parallel(Index count, const Task& task) {
    run_tasks(count, [](Index i, const void* context) { (*static_cast<const Task*>(context))(i); }, &task);
}

// Runs task(row) for every row, in batches large enough to be worth handing to a thread.
template <class Task>
void for_each_row(Index rows, Index width, const Task& task) {
    const Index batch = 1 + 8192 / (width + 1);
    in_parallel((rows + batch - 1) / batch, [&](Index i) {
        for (Index row = i * batch; row < rows && row < (i + 1) * batch; ++row) task(row);
    });
}

template <class T>
class Scratch {
   public:
    explicit Scratch(Index count) : data_(static_cast<T*>(push_scratch(count * sizeof(T)))) {}
    Scratch(const Scratch&) = delete;
    ~Scratch() { pop_scratch(); }
    operator T*() const { return data_; }

   private:
    T* data_;
};

}  // namespace
}  // namespace posttrain
