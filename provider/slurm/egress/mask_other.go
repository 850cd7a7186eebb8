//go:build !linux

package egress

import "errors"

func withoutSIGTERM(func() error) error { return errors.ErrUnsupported }
