//go:build !linux

package soak

import "errors"

func mountDisk(string) error                { return errors.ErrUnsupported }
func unmountDisk(string) error              { return errors.ErrUnsupported }
func restoreDisk(string) error              { return errors.ErrUnsupported }
func shrinkDisk(string, bool, uint64) error { return errors.ErrUnsupported }
