//go:build !linux

package child

import "syscall"

// Only Linux can tie a process to its parent; elsewhere a child outlives a parent
// that is killed.
func dieWithParent(*syscall.SysProcAttr) {}
