package crilog

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"time"
)

// rotationLayout is the kubelet's suffix, with nanoseconds so that names stay unique.
const rotationLayout = "20060102-150405.000000000"

// rotations lists the log's rotated files, oldest first.
func rotations(path string) ([]string, error) {
	entries, err := os.ReadDir(filepath.Dir(path))
	if err != nil {
		return nil, ignoreMissing(err)
	}
	var found []string
	for _, entry := range entries {
		if _, ok := rotatedAt(path, entry.Name()); ok {
			found = append(found, filepath.Join(filepath.Dir(path), entry.Name()))
		}
	}
	return found, nil
}

func rotatedAt(path, name string) (time.Time, bool) {
	suffix, ok := strings.CutPrefix(filepath.Base(name), filepath.Base(path)+".")
	if !ok {
		return time.Time{}, false
	}
	at, err := time.Parse(rotationLayout, suffix)
	return at, err == nil
}

// nextRotation names a file that sorts after all of older, even if the clock went back.
func nextRotation(path string, older []string) string {
	at := time.Now().UTC()
	if len(older) > 0 {
		if last, _ := rotatedAt(path, older[len(older)-1]); !at.After(last) {
			at = last.Add(time.Nanosecond)
		}
	}
	return path + "." + at.Format(rotationLayout)
}

// Remove deletes the log and its rotations. A log that is gone already is no error.
func Remove(path string) error {
	names, err := rotations(path)
	if err != nil {
		return err
	}
	return removeInOrder(append(names, path))
}

// removeInOrder stops at the first failure: readers rely on older files going first.
func removeInOrder(names []string) error {
	for _, name := range names {
		if err := ignoreMissing(os.Remove(name)); err != nil {
			return err
		}
	}
	return nil
}

// Size is the length in bytes of the log and its rotations; zero if there is none.
func Size(path string) (int64, error) {
	names, err := rotations(path)
	if err != nil {
		return 0, err
	}
	var total int64
	for _, name := range append(names, path) {
		info, err := os.Stat(name)
		if err == nil {
			total += info.Size()
		} else if !errors.Is(err, fs.ErrNotExist) {
			return 0, err
		}
	}
	return total, nil
}

func ignoreMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}
