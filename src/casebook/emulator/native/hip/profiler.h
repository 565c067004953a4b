// The one call of rocprofiler-sdk that programs make whether or not they profile, as XLA does when it starts.
#pragma once

extern "C" {

// It registers a tool. That tool is never started, and each call by which a program would profile is lacking.
int rocprofiler_force_configure(void *) { return 0; }

}  // extern "C"
