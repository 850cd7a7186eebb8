//go:build !linux

package isolate

import (
	"errors"
	"testing"
)

// Possible says why this process cannot be isolated.
func Possible() error { return errors.New("containers need Linux") }

// Hybrid reports that there is no hybrid cgroup layout to show.
func Hybrid(testing.TB) bool { return false }

func run() (int, error) { return 0, Possible() }
