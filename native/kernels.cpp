// The kernels are written once, over the 16-lane vector of simd/vector.h, and this file is compiled once
// for each instruction set, with POSTTRAIN_ISA naming it.
#include "kernels/adamw.h"
#include "kernels/attention.h"
#include "kernels/attention_backward.h"
#include "kernels/keep.h"
#include "kernels/linear.h"
#include "kernels/linear_backward.h"
#include "kernels/pack.h"
#include "kernels/rowwise.h"
#include "kernels/softmax.h"

#define POSTTRAIN_JOIN(isa) isa##_kernels
#define POSTTRAIN_TABLE(isa) POSTTRAIN_JOIN(isa)

namespace posttrain {

extern const Kernels POSTTRAIN_TABLE(POSTTRAIN_ISA) = {
    .name = POSTTRAIN_STRING(POSTTRAIN_ISA),
    .pack = pack,
    .unpack = unpack,
    .linear = linear,
    .input_gradient = input_gradient,
    .add_weight_gradient = add_weight_gradient,
    .attend = attend,
    .attend_backward = attend_backward,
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

}  // namespace posttrain
