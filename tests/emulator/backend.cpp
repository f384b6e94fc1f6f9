// The library's one exported symbol: both GPU back ends, running on the emulator.
#include "gpu/planners.h"

namespace attentile {

ATTENTILE_API extern const Planners kEmulatedPlanners;
const Planners kEmulatedPlanners = gpu::kPlanners;

}  // namespace attentile
