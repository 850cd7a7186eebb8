//go:build linux && !amd64

package apptainer

import "golang.org/x/sys/unix"

func chownCalls() []int { return []int{unix.SYS_FCHOWN, unix.SYS_FCHOWNAT} }
