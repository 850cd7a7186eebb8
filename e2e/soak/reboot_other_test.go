//go:build !linux

package soak

import "errors"

func mountBootID() error { return errors.ErrUnsupported }
func resetKernel() error { return errors.ErrUnsupported }
