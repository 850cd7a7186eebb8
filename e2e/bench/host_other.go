//go:build !linux

package main

import (
	"errors"
	"os"
)

func shieldHost() error { return errors.ErrUnsupported }

func dropFromCache(*os.File) error { return errors.ErrUnsupported }
