//go:build !linux

package stock

import "errors"

func shieldHost() error { return errors.ErrUnsupported }
