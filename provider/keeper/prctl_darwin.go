package keeper

import "syscall"

// macOS has no core handlers, and no signal for a parent's death.
func forbidDumps() error                        { return nil }
func setParentDeathSignal(syscall.Signal) error { return nil }
