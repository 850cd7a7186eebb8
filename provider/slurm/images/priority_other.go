//go:build !linux

package images

// goAtLowPriority keeps the priority, which here is the whole process's.
func goAtLowPriority(work func()) { go work() }
