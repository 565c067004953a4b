// The calls of ROCm's monitor, rocm_smi.h, by which a program finds its card. The real ones would ask a driver.
#pragma once
#include <stdint.h>

enum rsmi_status_t { RSMI_SUCCESS, RSMI_INVALID_ARGS, RSMI_NOT_SUPPORTED };

template <class Value> static rsmi_status_t answer(Value *place, Value value, uint32_t device = 0) {
  if (!place || device != 0) return RSMI_INVALID_ARGS;
  *place = value;
  return RSMI_SUCCESS;
}

extern "C" {

rsmi_status_t rsmi_init(uint64_t) { return RSMI_SUCCESS; }
rsmi_status_t rsmi_shut_down() { return RSMI_SUCCESS; }
rsmi_status_t rsmi_num_monitor_devices(uint32_t *count) { return answer(count, 1u); }

// The bus lies in bits 8 to 15. It is that of PCI_ADDRESS in device.h.
rsmi_status_t rsmi_dev_pci_id_get(uint32_t device, uint64_t *id) { return answer(id, uint64_t{3} << 8, device); }

// The card is linked to no other, which the driver shows as hive 0.
rsmi_status_t rsmi_dev_xgmi_hive_id_get(uint32_t device, uint64_t *id) { return answer(id, uint64_t{0}, device); }

// A card with no table of metrics answers so.
rsmi_status_t rsmi_dev_gpu_metrics_info_get(uint32_t, void *) { return RSMI_NOT_SUPPORTED; }
rsmi_status_t rsmi_dev_metrics_xcd_counter_get(uint32_t, uint16_t *) { return RSMI_NOT_SUPPORTED; }

rsmi_status_t rsmi_status_string(rsmi_status_t status, const char **text) {
  return answer<const char *>(text, status == RSMI_SUCCESS ? "success" : "the emulated card has no such reading");
}

}  // extern "C"
