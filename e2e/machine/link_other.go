//go:build !linux

package machine

import "errors"

func addLink() error { return errors.ErrUnsupported }
