//go:build !linux

package main

import "errors"

func shieldHost() error { return errors.ErrUnsupported }
