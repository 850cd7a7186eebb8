//go:build !linux

package cli

// forbidCoreDumps has nothing to do: only Linux has core handlers.
func forbidCoreDumps() error { return nil }
