/* In a multi-tensor launch, one kernel serves a table of jobs, in which each block looks up its own. A short table is a
 * kernel argument, and a longer one is uploaded first. */
#pragma once

#include "kernels/cuda/packs.cuh"

/* A Job has the member `first_block`. A kernel takes the table as a const __grid_constant__ argument, since it is read
 * through a pointer. */
template <class Job> struct job_table {
    static constexpr int MOST_LISTED = 3584 / sizeof(Job); /* A kernel's arguments may have 4 KiB together. */

    const Job *uploaded;
    int count;
    int64_t blocks; /* All jobs together have this many blocks. */
    Job listed[MOST_LISTED];

    __device__ __forceinline__ const Job *begin() const {
        const Job *jobs = listed;
#if defined(__CUDA_ARCH__) && CUDART_VERSION < 12020
        /* CUDA 12.0's compiler aborts on a choice between a kernel argument's address and another, so this hides it. */
        asm("" : "+l"(jobs));
#endif
        return uploaded ? uploaded : jobs;
    }

    __device__ __forceinline__ const uint64_t *payload() const {
        return reinterpret_cast<const uint64_t *>(begin() + count);
    }

    /* This returns the last job whose `first` is at most `block`, which skips the jobs that have no blocks. */
    __device__ __forceinline__ const Job &job_of(int64_t block, int64_t Job::*first = &Job::first_block) const {
        const Job *jobs = begin();
        int low = 0;
        for (int high = count; high - low > 1;) {
            int middle = (low + high) / 2;
            if (jobs[middle].*first <= block)
                low = middle;
            else
                high = middle;
        }
        return jobs[low];
    }
};

/* A job_list gathers jobs on the host. Only one list may exist at a time, since all use the same memory. */
template <class Job> class job_list {
  public:
    explicit job_list(lm_device *owner) : device(owner), jobs(static_cast<Job *>(lm_cuda_of(owner)->host_jobs)) {}

    bool is_full() const {
        return count == LM_CUDA_JOB_BYTES / sizeof(Job);
    }

    /* This returns the new job, for the caller to fill in all but its first block. */
    Job &add(int64_t job_blocks) {
        assert(!is_full() && payload_words == 0);
        jobs[count].first_block = blocks;
        blocks += job_blocks;
        return jobs[count++];
    }

    /* After the last job, this adds data of varying length to the table's payload, and gives its first word there. */
    int add_payload(const void *data, int words) {
        assert(count * sizeof(Job) + (payload_words + words) * sizeof(uint64_t) <= LM_CUDA_JOB_BYTES);
        memcpy(reinterpret_cast<uint64_t *>(jobs + count) + payload_words, data, words * sizeof(uint64_t));
        payload_words += words;
        return payload_words - words;
    }

    Job &operator[](int64_t index) {
        return jobs[index];
    }

    /* This empties the list. The table is valid for launches until the next one is taken. */
    job_table<Job> take_table() {
        job_table<Job> table = {nullptr, count, blocks, {}};
        int64_t bytes = count * (int64_t)sizeof(Job) + payload_words * (int64_t)sizeof(uint64_t);
        if (bytes <= (int64_t)sizeof table.listed) {
            memcpy(static_cast<void *>(table.listed), jobs, bytes);
        } else {
            device->upload(device, {lm_cuda_job_memory(device), LM_U8, 1, bytes, bytes}, jobs);
            table.uploaded = static_cast<const Job *>(lm_cuda_job_memory(device));
        }
        count = 0, payload_words = 0, blocks = 0;
        return table;
    }

  private:
    lm_device *device;
    Job *jobs;
    int count = 0, payload_words = 0;
    int64_t blocks = 0;
};

/* This calls add(list, i) for each i below `count`, and start(table) for each full list and for the rest. */
template <class Job, class Add, class Start>
static void launch_jobs(lm_device *device, int64_t count, Add add, Start start) {
    job_list<Job> list(device);
    for (int64_t i = 0; i < count && !device->failure; i++) {
        add(list, i);
        if (list.is_full() || i + 1 == count) start(list.take_table());
    }
}

static __device__ __forceinline__ void copy_words(void *shared, const void *from, unsigned words) {
    for (unsigned i = threadIdx.x; i < words; i += blockDim.x)
        static_cast<uint64_t *>(shared)[i] = static_cast<const uint64_t *>(from)[i];
}

/* The whole block copies a job, and meets at a barrier before it uses the copy. */
template <class Job> static __device__ __forceinline__ void copy_to_shared(Job *shared, const Job &job) {
    static_assert(sizeof job % sizeof(uint64_t) == 0);
    copy_words(shared, &job, sizeof job / sizeof(uint64_t));
    __syncthreads();
}
