#include <attentile/attentile.h>

attentile_status mean_in_c99(const float values[2], float* mean);

int main(void) {
  const float values[2] = {1, 5};
  float mean = 0;
  return mean_in_c99(values, &mean) == ATTENTILE_SUCCESS && mean == 3 ? 0 : 1;
}
