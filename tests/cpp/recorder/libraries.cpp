// cuBLAS and NCCL, as PyTorch calls them. Their headers need the CUDA toolkit, so the functions are
// declared here, with integers for their enums and without the last arguments where those are not
// read. Each returns 0 for success.

#include <array>
#include <cstdint>

#include "recorder/first_exchange.h"
#include "recorder/recording.h"

using namespace longtune::recorder;

namespace {

struct Blas {
  void* stream = nullptr;
  int math_mode = 0;
};

constexpr int compute_32f = 68;

// Whether cuBLAS may round partial sums to bfloat16, or factors to TF32.
std::string_view precision_of(const Blas& blas, int compute_type) {
  constexpr int disallow_reduced_precision_reduction = 16;
  const bool exact =
      compute_type == compute_32f && blas.math_mode == disallow_reduced_precision_reduction;
  return exact ? "float32" : "reduced";
}

// Of cuBLASLt, which PyTorch uses to add to a single row. It serves as the chosen algorithm too.
struct Preference {
  static constexpr uint32_t in_place_or_in_output_type = 1 | 4;
  uint32_t reduction_schemes = UINT32_MAX;
};

struct UniqueId {
  std::array<char, 128> bytes;
};

int transfer(std::string_view kind, size_t count, int type, int peer) {
  constexpr int uint8 = 1;
  constexpr int invalid_argument = 4;
  if (type != uint8) return invalid_argument;
  record(kind, peer, count);
  return 0;
}

}  // namespace

extern "C" {

int cublasCreate_v2(Blas** blas) {
  *blas = new Blas;
  return 0;
}

int cublasSetWorkspace_v2(Blas*, void*, size_t) { return 0; }

int cublasSetStream_v2(Blas* blas, void* stream) {
  blas->stream = stream;
  return 0;
}

int cublasSetMathMode(Blas* blas, int mode) {
  blas->math_mode = mode;
  return 0;
}

int cublasGetMathMode(Blas* blas, int* mode) {
  *mode = blas->math_mode;
  return 0;
}

int cublasGemmEx(Blas* blas, int /*transposes_a*/, int /*transposes_b*/, int /*m*/, int /*n*/,
                 int /*k*/, const void* /*alpha*/, const void* /*a*/, int /*a_type*/,
                 int /*a_stride*/, const void* /*b*/, int /*b_type*/, int /*b_stride*/,
                 const void* /*beta*/, void* /*c*/, int /*c_type*/, int /*c_stride*/,
                 int compute_type) {
  record("matmul", stream_name(blas->stream), precision_of(*blas, compute_type));
  return 0;
}

// PyTorch sets no math mode for a batch, so cuBLAS may keep partial sums in the output's type.
int cublasGemmStridedBatchedEx(Blas* blas, int /*transposes_a*/, int /*transposes_b*/, int /*m*/,
                               int /*n*/, int /*k*/, const void* /*alpha*/, const void* /*a*/,
                               int /*a_type*/, int /*a_stride*/, int64_t /*a_step*/,
                               const void* /*b*/, int /*b_type*/, int /*b_stride*/,
                               int64_t /*b_step*/, const void* /*beta*/, void* /*c*/, int c_type,
                               int /*c_stride*/, int64_t /*c_step*/, int /*count*/,
                               int compute_type) {
  constexpr int real_32f = 0;
  const bool exact = compute_type == compute_32f && c_type == real_32f;
  record("matmul", stream_name(blas->stream), exact ? "float32" : "reduced");
  return 0;
}

// The matmuls of float32 factors: the plain kernels' and the delta rule's.
int cublasSgemm_v2(Blas* blas) {
  constexpr int allow_tf32 = 3;
  record("matmul", stream_name(blas->stream), blas->math_mode == allow_tf32 ? "tf32" : "float32");
  return 0;
}

int cublasSgemmStridedBatched(Blas* blas) { return cublasSgemm_v2(blas); }

int cublasLtMatmulPreferenceCreate(Preference** preference) {
  *preference = new Preference;
  return 0;
}

int cublasLtMatmulPreferenceDestroy(Preference* preference) {
  delete preference;
  return 0;
}

int cublasLtMatmulPreferenceSetAttribute(Preference* preference, int attribute,
                                         const uint32_t* value) {
  constexpr int reduction_scheme_mask = 3;
  if (attribute == reduction_scheme_mask) preference->reduction_schemes = *value;
  return 0;
}

int cublasLtMatmulAlgoGetHeuristic(void* /*handle*/, void* /*operation*/, void* /*a*/, void* /*b*/,
                                   void* /*c*/, void* /*d*/, const Preference* preference,
                                   int /*room*/, Preference* algorithm, int* count) {
  *algorithm = *preference;
  *count = 1;
  return 0;
}

int cublasLtMatmul(void* /*handle*/, void* /*operation*/, const void* /*alpha*/, const void* /*a*/,
                   void* /*a_layout*/, const void* /*b*/, void* /*b_layout*/, const void* /*beta*/,
                   const void* /*c*/, void* /*c_layout*/, void* /*d*/, void* /*d_layout*/,
                   const Preference* algorithm, void* /*workspace*/, size_t /*workspace_bytes*/,
                   void* stream) {
  const bool rounds = (algorithm->reduction_schemes & Preference::in_place_or_in_output_type) != 0;
  record("matmul", stream_name(stream), rounds ? "reduced" : "float32");
  return 0;
}

int ncclGetUniqueId(UniqueId* id) {
  id->bytes.fill(1);
  return 0;
}

int ncclCommInitRankConfig(void** communicator, int /*ranks*/, UniqueId, int /*rank*/) {
  *communicator = new_handle<void*>();
  record("communicator", current_card());
  return 0;
}

int ncclCommGetAsyncError(void*, int* error) {
  *error = 0;
  return 0;
}

int ncclCommFinalize(void*) { return 0; }
int ncclCommDestroy(void*) { return 0; }
int ncclCommAbort(void*) { return 0; }

int ncclGroupStart() {
  record("group_start");
  return 0;
}

int ncclGroupEnd() {
  record("group_end");
  return 0;
}

int ncclSend(const void* address, size_t count, int type, int peer) {
  first_exchange().note_send(address, count);
  return transfer("send", count, type, peer);
}

int ncclRecv(void* address, size_t count, int type, int peer) {
  first_exchange().note_receive(address);
  return transfer("receive", count, type, peer);
}
}
