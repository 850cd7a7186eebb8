//go:build !linux

package soak

import "errors"

func mountBootID() error         { return errors.ErrUnsupported }
func resetKernel() error         { return errors.ErrUnsupported }
func unmountBelow(string) error  { return errors.ErrUnsupported }
func removeCgroups(string) error { return errors.ErrUnsupported }
