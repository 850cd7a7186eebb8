//go:build !linux

package batch

import "os/exec"

func confine(*exec.Cmd) {}
