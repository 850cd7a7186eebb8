//go:build !linux

package main

import (
	"errors"
	"os"
)

func dropFromCache(*os.File) error { return errors.ErrUnsupported }
