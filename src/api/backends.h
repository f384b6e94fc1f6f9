// Which back end serves a call. One that is asked for by name serves it or refuses; none stands in.
#pragma once

#include <cstdint>

#include "core/planners.h"
#include "core/status.h"

namespace attentile {

struct Backend {
  attentile_backend id;
  bool takes_host_memory;
  const Planners* planners;  // null if this build lacks the back end

  const char* name() const { return backend_name(id); }
};

Status select_backend(attentile_backend requested, int32_t device, const Backend*& selected);

const char* built_backend_names();
const char* built_architecture_names();

}  // namespace attentile
