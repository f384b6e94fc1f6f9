// Which build of the kernel this processor runs.
#pragma once

#include "core/status.h"
#include "cpu/backward_kernel.h"
#include "cpu/fp8_kernel.h"
#include "cpu/indexer_kernel.h"
#include "cpu/indexer_loss.h"
#include "cpu/kernel.h"
#include "cpu/nsa.h"
#include "cpu/sparse.h"
#include "cpu/sparse_backward.h"
#include "cpu/two_segment.h"

namespace attentile::cpu {

struct InstructionSet {
  const char* name;
  Kernel* kernel;
  const BackwardKernels* backward;
  Fp8Kernel* fp8;
  IndexerKernel* indexer;
  const LossKernels* loss;
  SparseKernel* sparse;
  SparseBackwardKernel* sparse_backward;
  TwoSegmentKernel* two_segment;
  const NsaKernels* nsa;
};

// The newest that the processor has, but none newer than the ATTENTILE_CPU_ISA variable names.
Status select_instruction_set(InstructionSet& selected);

}  // namespace attentile::cpu
