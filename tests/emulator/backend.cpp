// The library's one exported symbol: the Hopper back end, running on the emulator.
#include "api/backends.h"
#include "hopper/attention.h"

namespace attentile {

ATTENTILE_API extern const Planners kEmulatedHopperPlanners;
const Planners kEmulatedHopperPlanners{hopper::plan_attention, hopper::plan_backward};

}  // namespace attentile
