//go:build !linux

package agent

// clearKernel has nothing to do where no container runs.
func (a *Agent) clearKernel() error { return nil }
