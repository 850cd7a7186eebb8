package spool

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// Check says whether Open would accept sharedDir, an absolute path, and changes nothing.
// It returns the nearest folder on that path that exists.
func Check(sharedDir string) (nearest string, err error) {
	nearest = sharedDir
	info, err := os.Stat(nearest)
	for errors.Is(err, fs.ErrNotExist) && nearest != "/" {
		nearest = filepath.Dir(nearest)
		info, err = os.Stat(nearest)
	}
	if err != nil {
		return "", err
	}
	if !info.IsDir() {
		return "", fmt.Errorf("%s is not a folder", nearest)
	}
	if err := unix.Access(nearest, unix.W_OK|unix.X_OK); err != nil {
		return "", fmt.Errorf("this user cannot write to %s: %w", nearest, err)
	}
	return nearest, nil
}
