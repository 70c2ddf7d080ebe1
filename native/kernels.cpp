// The kernels are written once, over the 16-lane vector of simd/vector.h, and this file is compiled once
// for each instruction set, with POSTTRAIN_ISA naming it and POSTTRAIN_HEADER its file in simd/.
#include "kernels/adamw.h"
#include "kernels/attention.h"
#include "kernels/attention_backward.h"
#include "kernels/keep.h"
#include "kernels/linear.h"
#include "kernels/linear_backward.h"
#include "kernels/pack.h"
#include "kernels/recurrence.h"
#include "kernels/rowwise.h"
#include "kernels/softmax.h"
#ifdef POSTTRAIN_AMX
#include "kernels/linear_amx.h"
#endif

#define POSTTRAIN_JOIN(isa) isa##_kernels
#define POSTTRAIN_TABLE(isa) POSTTRAIN_JOIN(isa)

namespace posttrain {

constexpr Kernels kKernels = {
    .name = POSTTRAIN_STRING(POSTTRAIN_ISA),
    .pack = pack,
    .unpack = unpack,
    .linear = linear<>,
    .input_gradient = input_gradient<>,
    .add_weight_gradient = add_weight_gradient<>,
    .attend = attend,
    .attend_backward = attend_backward,
    .recur = recur,
    .recur_backward = recur_backward,
    .rotate = rotate,
    .normalize = normalize,
    .normalize_backward = normalize_backward,
    .activate = activate,
    .activate_backward = activate_backward,
    .softmax = softmax,
    .pick = pick,
    .pick_backward = pick_backward,
    .keep = keep,
    .recall = recall,
    .sum_of_squares = sum_of_squares,
    .adamw = adamw,
};
extern const Kernels POSTTRAIN_TABLE(POSTTRAIN_ISA) = kKernels;

#ifdef POSTTRAIN_AMX
// AMX replaces only the products. This is constinit, as no code of this file may run before dispatch.cpp allows it.
extern constinit const Kernels amx_kernels = [] {
    Kernels kernels = kKernels;
    kernels.name = "amx";
    kernels.linear = linear<tile_product<8>, tile_product<4>>;
    kernels.input_gradient = input_gradient<TileSpans>;
    kernels.add_weight_gradient = add_weight_gradient<TileSpans>;
    return kernels;
}();
#endif

}  // namespace posttrain
