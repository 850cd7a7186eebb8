package keeper

import "syscall"

// ForbidDumps has nothing to do: macOS has no core handlers.
func ForbidDumps() error { return nil }

// macOS has no signal for a parent's death.
func setParentDeathSignal(syscall.Signal) error { return nil }
